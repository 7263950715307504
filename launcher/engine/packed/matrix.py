"""The one layout into which every packed format is read."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.planner.cost.sizing import WIDEN_ELEMENTS
from gpuplan.planner.model.spec import NF4, Quantization

Encoding = Literal["integer", "e4m3", "e2m1", "nf4"]
FLOAT32_MANTISSA_BITS = 23


@dataclass(frozen=True, kw_only=True)
class PackedMatrix:
    """A stack of matrices of [rows, columns], in which a weight is `(decoded code - zero point) * scale`.

    Every tensor is contiguous, and its first dimension is the stack's: the experts, or 1 for a linear layer.
    """

    encoding: Encoding
    bits: int  # 8, or 4 with two codes to a byte and the first in its low half
    columns: int
    codes: Tensor  # uint8 [stack, rows, bytes]
    scales: Tensor  # [stack, row blocks, groups]; uint8 means a biased power of two
    block_rows: int = 1  # that share a scale
    group_size: int  # columns that share a scale
    zeros: Tensor | None = None  # uint8, shaped as `scales`; without it, integers are centred
    group_index: Tensor | None = None  # int32 [stack, columns], where a group's columns are not together

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.codes.shape[0], self.codes.shape[1], self.columns

    @property
    def tensors(self) -> dict[str, Tensor]:
        members = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: member for name, member in members.items() if isinstance(member, Tensor)}

    @property
    def layout(self) -> Hashable:
        """All but the values. Matrices of one layout take the same compiled kernels."""
        tensors = tuple((name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items())
        return self.encoding, self.bits, self.columns, self.block_rows, self.group_size, tensors

    def empty_stack(self, size: int) -> "PackedMatrix":
        """Room for this many matrices like these."""
        tensors = {name: tensor.new_empty((size, *tensor.shape[1:])) for name, tensor in self.tensors.items()}
        return replace(self, **tensors)  # type: ignore[arg-type]


def widen(matrix: PackedMatrix, dtype: torch.dtype, index: int = 0) -> Tensor:
    """One matrix of the stack, as [rows, columns]."""
    output = torch.empty(matrix.shape[1:], dtype=dtype, device=matrix.codes.device)
    for rows, piece in widened_pieces(matrix, index):
        output[rows] = piece
    return output


def widened_pieces(matrix: PackedMatrix, index: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Give one matrix of the stack in float32, a few rows at a time."""
    _, num_rows, columns = matrix.shape
    device = matrix.codes.device
    groups = torch.arange(columns, device=device) // matrix.group_size
    if matrix.group_index is not None:
        groups = matrix.group_index[index]
    row_blocks = torch.arange(num_rows, device=device) // matrix.block_rows
    piece_rows = max(1, WIDEN_ELEMENTS[device.type] // columns)
    for start in range(0, num_rows, piece_rows):
        rows = slice(start, start + piece_rows)
        weights = _decoded(matrix, matrix.codes[index, rows])[:, :columns]
        if matrix.zeros is not None:
            weights -= matrix.zeros[index][row_blocks[rows]].index_select(1, groups)
        elif matrix.encoding == "integer":
            weights -= 2 ** (matrix.bits - 1)
        scales = matrix.scales[index][row_blocks[rows]]
        if scales.dtype == torch.uint8:
            scales = (scales.int() << FLOAT32_MANTISSA_BITS).view(torch.float32)  # `exp2` would start a compiler
        yield rows, weights.mul_(scales.float().index_select(1, groups))


def _decoded(matrix: PackedMatrix, codes: Tensor) -> Tensor:
    if matrix.encoding == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if matrix.bits == 4:
        codes = split_nibbles(codes)
    if matrix.encoding == "integer":
        return codes.float()
    return codebook(matrix.encoding, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@functools.cache
def codebook(encoding: Encoding, device: torch.device) -> Tensor:
    """The value of each of a 4-bit float's codes."""
    if encoding == "nf4":
        from bitsandbytes.functional import get_4bit_type

        return get_4bit_type("nf4", device=device)
    magnitudes = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0], device=device)
    return torch.cat((magnitudes, -magnitudes))


def split_nibbles(codes: Tensor) -> Tensor:
    """A byte for each 4-bit code, along the last dimension."""
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def quantize(weights: Tensor, quantization: Quantization) -> PackedMatrix:
    """Pack a stack of [stack, rows, columns] as bitsandbytes would: nf4 in blocks, or int8 by the row."""
    columns = weights.shape[-1]
    group_size = quantization.group_size or columns
    groups = F.pad(weights.float(), (0, -columns % group_size)).unflatten(-1, (-1, group_size))
    largest = groups.abs().amax(-1)
    unit = (groups / largest.clamp(min=torch.finfo(torch.float32).tiny)[..., None]).flatten(-2)[..., :columns]
    if quantization.method != NF4.method:
        codes = (unit * 127).round_().add_(128).to(torch.uint8).contiguous()
        return PackedMatrix(
            encoding="integer", bits=8, columns=columns, codes=codes, scales=largest / 127, group_size=group_size
        )
    values = codebook("nf4", weights.device)
    nearest = torch.bucketize(unit.contiguous(), (values[1:] + values[:-1]) / 2, out_int32=True)
    codes = join_nibbles(nearest.to(torch.uint8))
    return PackedMatrix(encoding="nf4", bits=4, columns=columns, codes=codes, scales=largest, group_size=group_size)
