"""Call the scan of scan.c."""

import ctypes

import torch
from torch import Tensor

from gpuplan.launcher.engine.cpu_kernels.build import load_library
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf.recurrent_ops import Scan

_POINTERS = ("query", "key", "value", "decay", "beta", "output", "states", "segments")
_SIZES = ("num_segments", "heads", "key_heads", "key_dim", "value_dim", "decay_dim")


class Arguments(ctypes.Structure):
    """The struct of the same name in scan.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int64) for name in _SIZES),
        ("threads", ctypes.c_int),
    )


def compiled_scan(op: Scan, states: Tensor, segments: StateSegments) -> Tensor:
    op = op.plain()
    floats = {"query": op.query, "key": op.key, "value": op.value, "decay": op.log_decay.float().exp(), "beta": op.beta}
    tensors = {name: tensor.float().contiguous() for name, tensor in floats.items() if tensor is not None}
    output = torch.empty(op.value.shape, dtype=torch.float32)
    tensors |= {"states": states, "segments": segments.tensor.contiguous(), "output": output}
    heads, key_dim, value_dim = op.state_shape
    arguments = Arguments(
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        num_segments=len(segments.tensor),
        heads=heads,
        key_heads=op.key.shape[1],
        key_dim=key_dim,
        value_dim=value_dim,
        decay_dim=op.log_decay.shape[-1],
        threads=torch.get_num_threads(),
    )
    load_library("scan").scan(ctypes.byref(arguments))
    return output.to(op.value.dtype)
