"""The kernels' one fragment of PTX, for the interpreter and for ttsem, which run none. Only a card checks its text."""

import numpy as np


def bit_field(*operands):
    """As on a card, a register holds two neighbouring elements, and what is shifted out of one enters the other."""
    words, shift, mask, flipped = (np.ascontiguousarray(operand, np.int16).view(np.uint32) for operand in operands)
    doubled = words.astype(np.uint64) * np.uint64(2**32 + 1)
    rotated = (doubled >> (shift & 31).astype(np.uint64)).astype(np.uint32)
    return (rotated & mask ^ flipped).view(np.int16)


def teach_interpreter(monkeypatch):
    from types import SimpleNamespace

    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_inline_asm(_builder, _text, _constraints, handles, *_):
        result = TensorHandle(bit_field(*(handle.data for handle in handles)), tl.int16)
        return SimpleNamespace(get_result=lambda _: result)

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", create_inline_asm)


def teach_ttsem(monkeypatch):
    from ttsem import ops

    from gpuplan.launcher.engine.kernels.tiles import BIT_FIELD

    monkeypatch.setitem(ops.PTX_FRAGMENTS, ops._norm_asm(BIT_FIELD.value), (lambda *x: [bit_field(*x)], None))
