"""A packed linear layer's kernels: its product with the weights as they lie, and the widening of its matrix."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.kernels.tiles import (
    load_groups,
    load_words,
    matrix_arguments,
    packed_product,
    scaled,
    unscaled_tile,
)
from gpuplan.launcher.engine.packed.matrix import PackedMatrix

WIDEN_ROWS = 32
WIDEN_COLUMNS = 128
SUM_ELEMENTS = 512
# What differs between a model's matrices. A multiple of 16 gains nothing here, and would be another binary.
UNSPECIALIZED = ["num_tokens", "row_groups", "block_rows"]


class Tile(NamedTuple):
    """One program's share of a product. Each is a binary of its own."""

    tokens: int
    rows: int
    columns: int  # of one pass of its loop
    warps: int = 4
    stages: int = 3


@triton.jit(do_not_specialize=["row_groups", "block_rows"], do_not_specialize_on_alignment=["scales", "zeros"])
def _widen_kernel(
    output: tl.tensor,
    num_rows: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    row_words: tl.tensor,
    row_groups: tl.tensor,
    block_rows: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_K
    rows = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    read_rows = tl.minimum(rows, num_rows - 1)
    first_groups = read_rows.to(tl.int32) // block_rows * row_groups
    tile = load_words(words + read_rows * row_words, first, row_words, BITS, BLOCK_K, False)
    if zeros is not None:
        zeros = load_groups(zeros + first_groups, first, columns, GROUP_SIZE, BLOCK_K)
    tile = unscaled_tile(tile, zeros, values, ENCODING, BITS, tl.float16).to(tl.float32)
    tile = scaled(tile, load_groups(scales + first_groups, first, columns, GROUP_SIZE, BLOCK_K))
    places = first + tl.arange(0, BLOCK_K)
    mask = (rows < num_rows)[:, None] & (places < columns)[None, :]
    if order is not None:
        places = tl.load(order + places, places < columns, other=0)
    tl.store(output + rows[:, None] * columns + places[None, :], tile, mask)


def fused_widen(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """A linear layer's matrix, in one pass."""
    _, rows, columns = matrix.shape
    output = matrix.words.new_empty((rows, columns), dtype=dtype)
    grid = (math.ceil(columns / WIDEN_COLUMNS), math.ceil(rows / WIDEN_ROWS))
    _widen_kernel[grid](output, rows, columns, **matrix_arguments(matrix), BLOCK_N=WIDEN_ROWS, BLOCK_K=WIDEN_COLUMNS)
    return output


@triton.jit
def store_product(
    product: tl.tensor,  # [rows, tokens]
    rows: tl.tensor,
    tokens: tl.tensor,
    output: tl.tensor,  # [tokens, rows]
    partial_sums: tl.tensor,  # float32 [splits, tokens, rows], in its place where the columns are split
    bias: tl.tensor,  # or None
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
) -> None:
    split = tl.program_id(2)
    if bias is not None:
        product += tl.load(bias + rows, (rows < num_rows) & (split == 0), other=0.0).to(tl.float32)[:, None]
    offsets = (split * num_tokens + tokens).to(tl.int64)[None, :] * num_rows + rows[:, None]
    mask = (tokens < num_tokens)[None, :] & (rows < num_rows)[:, None]
    if tl.num_programs(2) == 1:
        tl.store(output + offsets, product, mask)
    else:
        tl.store(partial_sums + offsets, product, mask)


@triton.jit
def split_columns(columns: tl.tensor, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The start and the end of this program's share of the columns."""
    blocks = tl.cdiv(columns, BLOCK_K)
    start = tl.program_id(2) * blocks // tl.num_programs(2)
    stop = (tl.program_id(2) + 1) * blocks // tl.num_programs(2)
    return start * BLOCK_K, stop * BLOCK_K


@triton.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=["scales", "zeros", "bias"])
def _product_kernel(
    inputs: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    bias: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    row_words: tl.tensor,
    row_groups: tl.tensor,
    block_rows: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, stop = split_columns(columns, BLOCK_K)
    product = packed_product(
        inputs + tokens.to(tl.int64) * columns, tokens < num_tokens, tl.minimum(rows, num_rows - 1),
        start, stop, columns, words, scales, zeros, order, values, row_words, row_groups, block_rows,
        ENCODING, BITS, GROUP_SIZE, BLOCK_K, IS_EVEN,
    )  # fmt: skip
    store_product(product, rows, tokens, output, partial_sums, bias, num_tokens, num_rows)


@triton.jit(do_not_specialize=["num_splits"])
def _sum_splits_kernel(
    partial_sums: tl.tensor, output: tl.tensor, numel: tl.tensor, num_splits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, num_splits, 8):
        splits = first + tl.arange(0, 8)[:, None]
        mask = (splits < num_splits) & (offsets < numel)[None, :]
        total += tl.sum(tl.load(partial_sums + splits * numel + offsets[None, :], mask, other=0.0), 0)
    tl.store(output + offsets, total, offsets < numel)


class SplitProduct:
    """The tensors and the grid of one product.

    Few tokens and rows would leave most of the card idle, so the columns may be split over programs too. Their sums
    are added in a fixed order, which atomic additions would not keep.
    """

    def __init__(self, like: Tensor, num_rows: int, tile: Tile, splits: int) -> None:
        """`like` is [tokens, anything], in the result's dtype."""
        num_tokens = len(like)
        self.grid = (math.ceil(num_tokens / tile.tokens), math.ceil(num_rows / tile.rows), splits)
        self.output = like.new_empty((num_tokens, num_rows))
        self.partial_sums = like.new_empty((splits if splits > 1 else 0, num_tokens, num_rows), dtype=torch.float32)

    def result(self) -> Tensor:
        if len(self.partial_sums):
            numel = self.output.numel()
            grid = (math.ceil(numel / SUM_ELEMENTS),)
            _sum_splits_kernel[grid](self.partial_sums, self.output, numel, len(self.partial_sums), SUM_ELEMENTS)
        return self.output


def fused_product(inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, tile: Tile, splits: int) -> Tensor:
    """A linear layer's result for contiguous inputs of [tokens, columns]."""
    _, rows, columns = matrix.shape
    product = SplitProduct(inputs, rows, tile, splits)
    _product_kernel[product.grid](
        inputs,
        product.output,
        product.partial_sums,
        bias,
        len(inputs),
        rows,
        columns,
        **matrix_arguments(matrix),
        BLOCK_M=tile.tokens,
        BLOCK_N=tile.rows,
        BLOCK_K=tile.columns,
        IS_EVEN=columns % tile.columns == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return product.result()
