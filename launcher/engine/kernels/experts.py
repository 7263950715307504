"""A mixture of experts with no host sync: which tokens each expert takes is found, and read, on the device.

A pair is one token with one of its top-k experts. Pairs are sorted by expert, and each expert's run of them is cut
into tiles. The grid has as many tiles as any routing could need, and the programs that are left over return at once.
Packed weights are widened in registers, so a step reads only their codes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.experts import Experts, Stack
from gpuplan.launcher.engine.kernels.packed import Tile
from gpuplan.launcher.engine.kernels.tiles import load_inputs, matrix_arguments, packed_product
from gpuplan.launcher.engine.packed.matrix import PackedMatrix

SORT_PAIRS = 2048  # that a program looks at in one pass


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def _sort_pairs_kernel(
    top_k_index: tl.tensor,  # each pair's expert
    sorted_pairs: tl.tensor,
    expert_bounds: tl.tensor,  # [2, experts]: where in `sorted_pairs` each one's start, and stop
    num_pairs: tl.tensor,
    first_expert: tl.tensor,  # of this rank
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert."""
    expert = first_expert + tl.program_id(0)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        earlier += tl.load(top_k_index + pairs, pairs < num_pairs, other=expert) < expert
    place = tl.sum(earlier, 0)
    tl.store(expert_bounds + tl.program_id(0), place)
    for first in range(0, num_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        is_own = tl.load(top_k_index + pairs, pairs < num_pairs, other=-1) == expert
        tl.store(sorted_pairs + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)
    tl.store(expert_bounds + tl.num_programs(0) + tl.program_id(0), place)


@triton.jit
def _expert_matmul_kernel(
    inputs: tl.tensor,  # [pairs / PAIRS_PER_INPUT, COLUMNS]
    output: tl.tensor,  # [pairs, ROWS], or such columns of a wider one
    sorted_pairs: tl.tensor,
    expert_bounds: tl.tensor,
    pair_scales: tl.tensor,  # or None, as is the bias
    bias: tl.tensor,  # [experts, ROWS], with the output's stride
    OUTPUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    weights: tl.tensor = None,  # [experts, ROWS, COLUMNS], with these two strides
    ROW_STRIDE: tl.constexpr = 0,
    COLUMN_STRIDE: tl.constexpr = 0,
    words: tl.tensor = None,  # or else the rest, for a packed stack
    scales: tl.tensor = None,
    zeros: tl.tensor = None,
    order: tl.tensor = None,
    values: tl.tensor = None,
    row_words: tl.constexpr = 0,
    row_groups: tl.constexpr = 0,
    block_rows: tl.constexpr = 0,
    ENCODING: tl.constexpr = None,
    BITS: tl.constexpr = 0,
    GROUP_SIZE: tl.constexpr = 0,
    SCALES_PER_EXPERT: tl.constexpr = 0,
) -> None:
    tile = tl.program_id(1)
    experts = tl.arange(0, BLOCK_E)
    starts = tl.load(expert_bounds + experts, experts < EXPERTS, other=0)
    stops = tl.load(expert_bounds + EXPERTS + experts, experts < EXPERTS, other=0)
    tile_counts = tl.cdiv(stops - starts, BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    tile_of_expert = tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
    places = tl.load(expert_bounds + expert) + tile_of_expert * BLOCK_M + tl.arange(0, BLOCK_M)
    is_pair = places < tl.load(expert_bounds + EXPERTS + expert)
    pairs = tl.load(sorted_pairs + places, is_pair, other=0).to(tl.int64)

    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_row = rows < ROWS
    input_rows = inputs + pairs // PAIRS_PER_INPUT * COLUMNS
    matrix = expert.to(tl.int64)
    IS_EVEN: tl.constexpr = COLUMNS % BLOCK_K == 0
    if words is None:
        product = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        weight_rows = weights + matrix * (ROWS * COLUMNS) + rows[:, None] * ROW_STRIDE
        for first in range(0, COLUMNS, BLOCK_K):
            columns = first + tl.arange(0, BLOCK_K)[None, :]
            w = tl.load(weight_rows + columns * COLUMN_STRIDE, is_row[:, None] & (columns < COLUMNS), other=0.0)
            x = load_inputs(input_rows, is_pair, None, first, COLUMNS, BLOCK_K, IS_EVEN)
            product = tl.dot(w, x, product, input_precision="ieee")
    else:
        if zeros is not None:
            zeros += matrix * SCALES_PER_EXPERT
        if order is not None:
            order += matrix * COLUMNS
        product = packed_product(
            input_rows, is_pair, tl.minimum(rows, ROWS - 1), 0, COLUMNS, COLUMNS,
            words + matrix * (ROWS * row_words), scales + matrix * SCALES_PER_EXPERT, zeros, order, values,
            row_words, row_groups, block_rows, ENCODING, BITS, GROUP_SIZE, BLOCK_K, IS_EVEN,
        )  # fmt: skip
    if bias is not None:
        product += tl.load(bias + matrix * OUTPUT_STRIDE + rows, is_row, other=0.0).to(tl.float32)[:, None]
    if pair_scales is not None:
        product *= tl.load(pair_scales + pairs, is_pair, other=0.0).to(tl.float32)[None, :]
    tl.store(output + pairs[None, :] * OUTPUT_STRIDE + rows[:, None], product, is_pair[None, :] & is_row[:, None])


def mixture(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, experts: Experts, tile: Tile) -> Tensor:
    """The weighted sum of each token's experts. `hidden` is [tokens, size], and the two after it [tokens, k]."""
    num_tokens, top_k = top_k_index.shape
    num_experts = experts.down.shape[0]
    num_pairs = num_tokens * top_k
    sorted_pairs = hidden.new_empty((num_pairs,), dtype=torch.int32)
    expert_bounds = sorted_pairs.new_empty((2, num_experts))
    _sort_pairs_kernel[(num_experts,)](
        top_k_index.contiguous(), sorted_pairs, expert_bounds, num_pairs, experts.first or 0, SORT_PAIRS, num_warps=8
    )
    max_tiles = num_pairs // tile.tokens + min(num_experts, num_pairs)

    def matmul(inputs: Tensor, stacks: Sequence[Stack], bias: Tensor | None, pair_scales: Tensor | None) -> Tensor:
        width = sum(stack.shape[1] for stack in stacks)
        output = inputs.new_empty((num_pairs, width))
        if experts.first is not None and pair_scales is not None:  # no program writes another rank's pairs
            output.zero_()
        first_row = 0
        for stack in stacks:
            _, rows, columns = stack.shape
            _expert_matmul_kernel[math.ceil(rows / tile.rows), max_tiles](
                inputs.contiguous(),
                output[:, first_row:],
                sorted_pairs,
                expert_bounds,
                pair_scales,
                None if bias is None else bias[:, first_row:],
                OUTPUT_STRIDE=width,
                EXPERTS=num_experts,
                ROWS=rows,
                COLUMNS=columns,
                PAIRS_PER_INPUT=num_pairs // len(inputs),
                BLOCK_E=triton.next_power_of_2(num_experts),
                BLOCK_M=tile.tokens,
                BLOCK_N=tile.rows,
                BLOCK_K=tile.columns,
                **_weight_arguments(stack),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            first_row += rows
        return output

    inner = experts.activate(matmul(hidden, experts.up, experts.up_bias, None))
    outputs = matmul(inner, [experts.down], experts.down_bias, top_k_weights.contiguous())
    return outputs.view(num_tokens, top_k, -1).sum(1)


def _weight_arguments(stack: Stack) -> dict[str, Any]:
    if isinstance(stack, PackedMatrix):
        return matrix_arguments(stack) | {"SCALES_PER_EXPERT": stack.scales.stride(0)}
    return {"weights": stack, "ROW_STRIDE": stack.stride(1), "COLUMN_STRIDE": stack.stride(2)}
