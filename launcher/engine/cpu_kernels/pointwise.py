"""Call the kernels of pointwise.c. Their arguments are those of a card's, in `kernels/pointwise.py`."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gpuplan.launcher.engine.cpu_kernels.build import load_library

# Each function's numbers of pointers, of integers and of doubles.
_SIGNATURES = {"rms_norm": (4, 6, 2), "rope": (5, 11, 0), "gated_activation": (3, 6, 0)}


@functools.cache
def _function(name: str, dtype: torch.dtype) -> Callable[..., None]:
    pointers, integers, doubles = _SIGNATURES[name]
    function = load_library("pointwise", dtype)[name]
    function.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_double] * doubles
    return function


def _readable(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in this dtype, with its last dimension contiguous."""
    return tensor if tensor.dtype == dtype and tensor.stride(-1) == 1 else tensor.to(dtype).contiguous()


def rms_norm(inputs: Tensor, gate: Tensor | None = None, *, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    dtype = inputs.dtype
    grouped = _readable(inputs if inputs.ndim == 3 else inputs.reshape(-1, *inputs.shape[-2:]), dtype)
    gate = None if gate is None else gate.to(dtype).contiguous()
    weight = _readable(weight, dtype)
    output = inputs.new_empty(inputs.shape)
    pointers = (grouped.data_ptr(), None if gate is None else gate.data_ptr(), weight.data_ptr(), output.data_ptr())
    sizes = (*grouped.shape, *grouped.stride()[:2], torch.get_num_threads())
    _function("rms_norm", dtype)(*pointers, *sizes, eps, weight_offset)
    return output


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, shared_angles: bool = False) -> tuple[Tensor, Tensor]:
    dtype = query.dtype if cos.dtype == query.dtype else torch.float32  # some families keep their angles exact
    _, heads, num_tokens, head_dim = query.shape
    kv_heads, angles = key.shape[1], cos.shape[-1]
    inputs = (_readable(query, dtype), _readable(key, dtype), cos.to(dtype).contiguous(), sin.to(dtype).contiguous())
    output = inputs[0].new_empty((1, num_tokens, heads + kv_heads, head_dim))
    sizes = (num_tokens, heads, kv_heads, head_dim, 2 * angles if shared_angles else angles, angles)
    strides = (*inputs[0].stride()[2:0:-1], *inputs[1].stride()[2:0:-1])
    pointers = map(Tensor.data_ptr, (*inputs, output))
    _function("rope", dtype)(*pointers, *sizes, *strides, torch.get_num_threads())
    rotated_query, rotated_key = output.to(query.dtype).transpose(1, 2).split_with_sizes((heads, kv_heads), dim=1)
    return rotated_query, rotated_key


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    dtype, width = gate.dtype, gate.shape[-1]
    output = gate.new_empty(gate.shape)
    gate, up = _readable(gate.reshape(-1, width), dtype), _readable(up.reshape(-1, width), dtype)
    sizes = (*gate.shape, gate.stride(0), up.stride(0), activation == "gelu_tanh", torch.get_num_threads())
    _function("gated_activation", dtype)(gate.data_ptr(), up.data_ptr(), output.data_ptr(), *sizes)
    return output
