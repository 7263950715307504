"""Prepacked weights for a CPU's float32 linear layers.

torch's default packs the weights again for every product, which for a few rows is most of its time.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.planner.cost.sizing import SIZING

TYPICAL_ROWS = 64  # the batch size for which oneDNN lays the weights out
MANY_ROWS = 256  # from here on, torch's default is as fast
FBGEMM_BLOCK = 512  # FBGEMM pads a matrix's inputs to a multiple of this
SPARE_BYTES = SIZING["cpu"].margin_bytes // 2


def can_prepack() -> bool:
    """True on x86 with oneDNN. The operators are private to torch, so their results must be checked too."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def prepack_linears(model: nn.Module, layers: list[nn.Module], may_repack: bool, mostly_decoding: bool) -> None:
    """Give each float32 `nn.Linear` of the model the fastest product that its memory allows.

    `may_repack`: the weights in `layers` are this process's own, not a file's pages that replicas share.
    """
    replaceable = {module for layer in layers for module in layer.modules()} if may_repack else set()
    for module in model.modules():
        if getattr(module, "lora_variant", None):  # DoRA and its like read the matrices themselves
            replaceable -= set(module.modules())
    use_fp16 = bool(replaceable) and mostly_decoding
    spare_bytes = SPARE_BYTES
    for module in model.modules():
        if type(module) is not nn.Linear or "forward" in vars(module):  # accelerate has put its own there
            continue
        if module.weight.dtype != torch.float32 or module.weight.device.type != "cpu":
            continue
        # A layer's matrix is replaced. The head may be the embedding too, so it is copied, into what that has freed.
        added_bytes = 2 * module.out_features * math.ceil(module.in_features / FBGEMM_BLOCK) * FBGEMM_BLOCK
        if module in replaceable:
            added_bytes -= module.weight.nbytes
        fp16_linear = _fp16_linear(module) if use_fp16 and added_bytes <= spare_bytes else None
        if fp16_linear:
            spare_bytes -= added_bytes
            vars(module).update(forward=fp16_linear)
            if module in replaceable:
                module.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        elif module in replaceable:
            weight = torch.ops.mkldnn._reorder_linear_weight(module.weight, TYPICAL_ROWS)
            del module.weight
            vars(module).update(weight=weight, forward=partial(_onednn_linear, weight=weight, bias=module.bias))
        else:
            vars(module).update(forward=partial(_transposed_linear, weight=module.weight, bias=module.bias))


def _fp16_linear(module: nn.Linear) -> Callable[[Tensor], Tensor] | None:
    """FBGEMM's float32 product, which reads 16-bit weights: twice as fast for 8 rows, and 7% slower for 512.

    None where 16 bits would change the weights by more than float32's own rounding.
    """
    error = torch.stack([(piece.half() - piece).norm() for piece in module.weight.split(1024)]).norm()
    if not error <= module.weight.norm() * 2**-24:  # NaN fails too
        return None
    try:
        packed = torch.ops.quantized.linear_prepack_fp16(module.weight, module.bias)
    except (AttributeError, RuntimeError):  # a torch without FBGEMM
        return None
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _transposed_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute (W @ x.T).T, so that oneDNN packs the few input rows and reads the weights where they lie."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not 0 < len(rows) < MANY_ROWS:
        return F.linear(inputs, weight, bias)
    outputs = _onednn_linear(weight, rows).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)
