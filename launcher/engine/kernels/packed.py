"""Widen a tile of a `PackedMatrix` in registers, and the kernel that does only that, for a whole matrix."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.packed.matrix import PackedMatrix, codebook

WIDEN_ROWS = 32
MAX_BLOCK_COLUMNS = 64
MIN_BLOCK_COLUMNS = 16


@triton.jit
def widened_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # or None, as are the next two
    group_index: tl.tensor,
    values: tl.tensor,  # of each code
    matrix: tl.tensor,  # which of the stack
    rows: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The float32 weights of [rows, BLOCK_K]. Those beyond the matrix's edges are finite, and mean nothing."""
    is_row = (rows < ROWS)[:, None]
    ROW_BYTES: tl.constexpr = (COLUMNS * BITS + 7) // 8
    places = (first_column * BITS // 8 + tl.arange(0, BLOCK_K * BITS // 8))[None, :]
    row_starts = (matrix * ROWS + rows)[:, None] * ROW_BYTES
    tile = tl.load(codes + row_starts + places, is_row & (places < ROW_BYTES), other=0).to(tl.int32)
    if BITS == 4:
        tile = tl.interleave(tile & 15, tile >> 4)
    if ENCODING == "e4m3":  # its bits, moved into a float16's, give 1/256 of its value. So any card can do this
        weights = ((tile & 127) << 7 | (tile & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    elif ENCODING == "integer":
        weights = tile.to(tl.float32)
    else:
        weights = tl.load(values + tile)

    columns = tl.minimum(first_column + tl.arange(0, BLOCK_K), COLUMNS - 1)[None, :]
    if group_index is not None:
        groups = tl.load(group_index + matrix * COLUMNS + columns)
    elif GROUPS == 1 or GROUP_SIZE % BLOCK_K == 0:  # one scale for each of the tile's rows
        groups = first_column // GROUP_SIZE
    else:
        groups = columns // GROUP_SIZE
    offsets = (matrix * ((ROWS + SCALE_ROWS - 1) // SCALE_ROWS) + rows // SCALE_ROWS)[:, None] * GROUPS + groups
    if zeros is not None:
        weights -= tl.load(zeros + offsets, is_row, other=0).to(tl.float32)
    elif ENCODING == "integer":
        weights -= 1 << (BITS - 1)
    factors = tl.load(scales + offsets, is_row, other=0)
    if scales.dtype.element_ty == tl.uint8:  # a float32's exponent
        return weights * (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return weights * factors.to(tl.float32)


def tile_arguments(matrix: PackedMatrix) -> dict[str, Any]:
    """What a kernel passes on to `widened_tile`."""
    is_tabled = matrix.encoding in ("e2m1", "nf4")
    block_columns = MAX_BLOCK_COLUMNS
    if matrix.group_size in (MIN_BLOCK_COLUMNS, 2 * MIN_BLOCK_COLUMNS):
        block_columns = matrix.group_size
    return {
        "weights": matrix.codes,
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "group_index": matrix.group_index,
        "values": codebook(matrix.encoding, matrix.codes.device) if is_tabled else None,
        "ENCODING": matrix.encoding,
        "BITS": matrix.bits,
        "SCALE_ROWS": matrix.block_rows,
        "GROUP_SIZE": matrix.group_size,
        "GROUPS": matrix.scales.shape[-1],
        "BLOCK_K": block_columns,
    }


@triton.jit
def _widen_kernel(
    output: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_index: tl.tensor,
    values: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first_column = tl.program_id(0) * BLOCK_K
    rows = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = first_column + tl.arange(0, BLOCK_K)
    tile = widened_tile(
        weights, scales, zeros, group_index, values, 0, rows, first_column,
        ROWS, COLUMNS, ENCODING, BITS, SCALE_ROWS, GROUP_SIZE, GROUPS, BLOCK_K,
    )  # fmt: skip
    tl.store(
        output + rows[:, None] * COLUMNS + columns[None, :], tile, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
    )


def fused_widen(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """A linear layer's matrix, in one pass."""
    _, rows, columns = matrix.shape
    output = matrix.codes.new_empty((rows, columns), dtype=dtype)
    arguments = tile_arguments(matrix)
    grid = (math.ceil(columns / arguments["BLOCK_K"]), math.ceil(rows / WIDEN_ROWS))
    _widen_kernel[grid](output, ROWS=rows, COLUMNS=columns, BLOCK_N=WIDEN_ROWS, **arguments)
    return output
