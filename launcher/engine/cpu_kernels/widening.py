"""Call the kernel of widening.c."""

import ctypes

import torch
from torch import Tensor

from gpuplan.launcher.engine.cpu_kernels.build import load_library
from gpuplan.launcher.engine.packed.matrix import RUN_WORDS, PackedMatrix


def takes(matrix: PackedMatrix) -> bool:
    has_whole_groups = matrix.group_size % RUN_WORDS == 0 or matrix.group_size == matrix.columns
    return matrix.encoding == "integer" and matrix.block_rows == 1 and matrix.order is None and has_whole_groups


def compiled_widen(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """A linear layer's matrix, in one pass."""
    _, rows, columns = matrix.shape
    output = matrix.words.new_empty((rows, columns), dtype=dtype)
    tensors = (matrix.words, matrix.scales.float(), matrix.zeros, output)
    sizes = (rows, columns, matrix.words.shape[2], matrix.bits, matrix.group_size, torch.get_num_threads())
    pointers = (ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors)
    load_library("widening", dtype).widen(*pointers, *map(ctypes.c_int64, sizes))
    return output
