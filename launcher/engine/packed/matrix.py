"""The one layout into which every packed format is read.

A row's codes lie in runs of 16 words of 16 bits. Word j of a run holds its columns j and j + 16, and with 4-bit codes
j + 32 and j + 48, from the lowest bits up. So one shift and one mask of a register give two neighbouring weights, just
where a tensor core wants them.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.planner.cost.sizing import WIDEN_ELEMENTS
from gpuplan.planner.model.spec import NF4, Quantization
from gpuplan.planner.model.weights import RUN_BYTES

Encoding = Literal["integer", "e4m3", "e2m1", "nf4"]
FLOAT32_MANTISSA_BITS = 23
RUN_WORDS = RUN_BYTES // 2


@dataclass(frozen=True, kw_only=True)
class PackedMatrix:
    """A stack of matrices of [rows, columns], in which a weight is `(decoded code - zero point) * scale`.

    Every tensor is contiguous, and its first dimension is the stack's: the experts, or 1 for a linear layer.
    """

    encoding: Encoding
    bits: int  # 4 or 8
    columns: int
    words: Tensor  # int16 [stack, rows, whole runs]
    scales: Tensor  # [stack, row blocks, groups]; uint8 means a biased power of two
    block_rows: int = 1  # that share a scale
    group_size: int  # neighbouring columns that share a scale
    zeros: Tensor | None = None  # uint8, shaped as `scales`; without it, integers are centred
    order: Tensor | None = None  # int32 [stack, columns]: each column's input, where they were sorted by their group

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.words.shape[0], self.words.shape[1], self.columns

    @property
    def tensors(self) -> dict[str, Tensor]:
        members = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: member for name, member in members.items() if isinstance(member, Tensor)}

    @property
    def format(self) -> Hashable:
        """All but its values and its numbers of matrices and rows."""
        dtypes = tuple((name, tensor.dtype) for name, tensor in self.tensors.items())
        return self.encoding, self.bits, self.columns, self.block_rows, self.group_size, dtypes

    @property
    def layout(self) -> Hashable:
        """All but its values. Matrices of one layout take the same compiled kernels."""
        return self.format, self.shape

    def empty_stack(self, size: int) -> "PackedMatrix":
        """Room for this many matrices like these."""
        tensors = {name: tensor.new_empty((size, *tensor.shape[1:])) for name, tensor in self.tensors.items()}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def rows(self, start: int, stop: int) -> "PackedMatrix":
        """A view of a linear layer's rows. `start` must begin a row block."""
        blocks = slice(start // self.block_rows, math.ceil(stop / self.block_rows))
        zeros = None if self.zeros is None else self.zeros[:, blocks]
        return replace(self, words=self.words[:, start:stop], scales=self.scales[:, blocks], zeros=zeros)


def merge(matrices: Sequence[PackedMatrix]) -> PackedMatrix | None:
    """Copy linear layers' matrices into one, each below the one before. None if they are not packed alike."""
    first = matrices[0]
    for matrix in matrices:
        if matrix.format != first.format or matrix.shape[1] % matrix.block_rows:
            return None
        if matrix.order is not None and not torch.equal(matrix.order, first.tensors["order"]):
            return None
    names = first.tensors.keys() - {"order"}
    joined = {name: torch.cat([matrix.tensors[name] for matrix in matrices], dim=1) for name in names}
    return replace(first, **joined)  # type: ignore[arg-type]


def widen(matrix: PackedMatrix, dtype: torch.dtype, index: int = 0) -> Tensor:
    """One matrix of the stack, as [rows, columns]."""
    output = torch.empty(matrix.shape[1:], dtype=dtype, device=matrix.words.device)
    for rows, piece in widened_pieces(matrix, index):
        output[rows] = piece
    return output


def widened_pieces(matrix: PackedMatrix, index: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Give one matrix of the stack in float32, a few rows at a time."""
    _, num_rows, columns = matrix.shape
    device = matrix.words.device
    groups = torch.arange(columns, device=device) // matrix.group_size
    row_blocks = torch.arange(num_rows, device=device) // matrix.block_rows

    def for_each_weight(by_block: Tensor, rows: slice) -> Tensor:
        by_row = by_block[index][row_blocks[rows]]
        return by_row if by_row.shape[1] == 1 else by_row.index_select(1, groups)

    for rows in row_pieces(num_rows, columns, device):
        weights = _decoded(matrix, matrix.words[index, rows])[:, :columns]
        if matrix.zeros is not None:
            weights -= for_each_weight(matrix.zeros, rows)
        elif matrix.encoding == "integer":
            weights -= 2 ** (matrix.bits - 1)
        scales = for_each_weight(matrix.scales, rows)
        if scales.dtype == torch.uint8:
            scales = scales.int().bitwise_left_shift_(FLOAT32_MANTISSA_BITS).view(torch.float32)  # `exp2` would compile
        weights *= scales
        del scales
        if matrix.order is not None:
            weights = torch.empty_like(weights).index_copy_(1, matrix.order[index].long(), weights)
        yield rows, weights


def row_pieces(num_rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Cut a matrix into pieces whose temporaries the plan has room for."""
    piece_rows = max(1, WIDEN_ELEMENTS[device.type] // columns)
    return (slice(start, start + piece_rows) for start in range(0, num_rows, piece_rows))


def _decoded(matrix: PackedMatrix, words: Tensor) -> Tensor:
    runs = words.unflatten(-1, (-1, RUN_WORDS))
    parts = [(runs >> shift).to(torch.uint8) for shift in range(0, 16, matrix.bits)]
    codes = torch.stack(parts, dim=-2).flatten(-3).bitwise_and_(2**matrix.bits - 1)
    if matrix.encoding == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if matrix.encoding == "integer":
        return codes.float()
    return codebook(matrix.encoding, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def as_words(codes: Tensor, bits: int) -> Tensor:
    """Lay out codes of a byte each, along the last dimension."""
    parts = 16 // bits
    runs = F.pad(codes, (0, -codes.shape[-1] % (parts * RUN_WORDS))).unflatten(-1, (-1, parts, RUN_WORDS))
    if bits == 4:
        runs = runs[..., ::2, :] | runs[..., 1::2, :] << 4
    return runs.mT.flatten(-3).contiguous().view(torch.int16)


@functools.cache
def codebook(encoding: Encoding, device: torch.device) -> Tensor:
    """The value of each of a 4-bit float's codes."""
    if encoding == "nf4":
        from bitsandbytes.functional import get_4bit_type

        return get_4bit_type("nf4", device=device)
    magnitudes = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0], device=device)
    return torch.cat((magnitudes, -magnitudes))


def quantize(weights: Tensor, quantization: Quantization) -> PackedMatrix:
    """Pack one matrix of [rows, columns] as bitsandbytes would: nf4 in blocks, or int8 by the row."""
    num_rows, columns = weights.shape
    pieces = [_quantized(weights[rows], quantization) for rows in row_pieces(num_rows, columns, weights.device)]
    words, scales = zip(*pieces, strict=True)
    return PackedMatrix(
        encoding="nf4" if quantization.method == NF4.method else "integer",
        bits=quantization.bits,
        columns=columns,
        words=torch.cat(words)[None],
        scales=torch.cat(scales)[None],
        group_size=quantization.group_size or columns,
    )


def _quantized(weights: Tensor, quantization: Quantization) -> tuple[Tensor, Tensor]:
    """Some rows' words, and their scales as [rows, groups]."""
    columns = weights.shape[-1]
    group_size = quantization.group_size or columns
    groups = F.pad(weights, (0, -columns % group_size)).unflatten(-1, (-1, group_size))
    largest = groups.abs().amax(-1).float()
    unit = (groups / largest.clamp(min=torch.finfo(torch.float32).tiny)[..., None]).flatten(-2)[..., :columns]
    if quantization.method != NF4.method:
        return as_words(unit.mul_(127).round_().add_(128).to(torch.uint8), 8), largest / 127
    values = codebook("nf4", weights.device)
    nearest = torch.bucketize(unit.contiguous(), (values[1:] + values[:-1]) / 2, out_int32=True)
    return as_words(nearest.to(torch.uint8), 4), largest
