"""Call the bfloat16 products of products.c."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.cpu_kernels.build import load_library

LANES = 16


class Matrix(ctypes.Structure):
    """The struct of the same name in products.c."""

    _fields_ = (("weights", ctypes.c_void_p), ("bias", ctypes.c_void_p), ("rows", ctypes.c_int64))


class CompiledProduct:
    """The outputs of some linear layers that read one input."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        # These keep the memory that `_matrices` points to.
        self._tensors = [(linear.weight.data, None if linear.bias is None else linear.bias.data) for linear in linears]
        matrices = [
            Matrix(weight.data_ptr(), None if bias is None else bias.data_ptr(), len(weight))
            for weight, bias in self._tensors
        ]
        self._matrices = (Matrix * len(matrices))(*matrices)
        self._sizes = [matrix.rows for matrix in matrices]
        self._columns = linears[0].weight.shape[1]
        self._multiply = load_library("products", torch.bfloat16).multiply
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self._multiply.argtypes = (pointer, integer, integer, pointer, integer, pointer, integer, pointer, integer)

    @staticmethod
    def takes(linear: nn.Linear) -> bool:
        tensors = list(linear.parameters())
        is_plain = all(one.dtype == torch.bfloat16 and one.is_cpu and one.is_contiguous() for one in tensors)
        return is_plain and linear.weight.shape[1] % 2 == 0 and linear.weight.numel() > 0

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        *leading, columns = inputs.shape
        if (columns, inputs.dtype) != (self._columns, torch.bfloat16):
            raise ValueError(f"a bfloat16 layer of {self._columns} inputs is given {columns} in {inputs.dtype}")
        inputs = inputs.contiguous()
        num_tokens, width = math.prod(leading), sum(self._sizes)
        output = inputs.new_empty((*leading, width))
        panels = inputs.new_empty((math.ceil(num_tokens / LANES) * LANES, columns))
        self._multiply(
            *(inputs.data_ptr(), num_tokens, columns, self._matrices, len(self._sizes)),
            *(output.data_ptr(), width, panels.data_ptr(), torch.get_num_threads()),
        )
        return output.split_with_sizes(self._sizes, dim=-1) if len(self._sizes) > 1 else (output,)
