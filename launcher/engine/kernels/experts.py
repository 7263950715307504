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
from gpuplan.launcher.engine.kernels.packed import tile_arguments, widened_tile
from gpuplan.launcher.engine.packed.matrix import PackedMatrix

SMALL_TILE = 16  # pairs, while the mean expert gets no more than this
LARGE_TILE = 64
BLOCK_N = 64
BLOCK_K = 64


@triton.jit
def _expert_matmul_kernel(
    inputs: tl.tensor,  # [pairs / PAIRS_PER_INPUT, IN_FEATURES]
    output: tl.tensor,  # [pairs, OUT_FEATURES], or such columns of a wider one
    sorted_pairs: tl.tensor,
    expert_starts: tl.tensor,  # [experts + 1], into `sorted_pairs`
    pair_scales: tl.tensor,  # or None, as is the bias
    bias: tl.tensor,  # [experts, OUT_FEATURES], with the output's stride
    weights: tl.tensor,  # [experts, OUT_FEATURES, IN_FEATURES], or else codes, with the rest of `tile_arguments`
    OUTPUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr = BLOCK_K,
    ROW_STRIDE: tl.constexpr = 0,
    COLUMN_STRIDE: tl.constexpr = 0,
    scales: tl.tensor = None,
    zeros: tl.tensor = None,
    group_index: tl.tensor = None,
    values: tl.tensor = None,
    ENCODING: tl.constexpr = None,
    BITS: tl.constexpr = 0,
    SCALE_ROWS: tl.constexpr = 0,
    GROUP_SIZE: tl.constexpr = 0,
    GROUPS: tl.constexpr = 0,
) -> None:
    tile = tl.program_id(1)
    experts = tl.arange(0, BLOCK_E)
    starts = tl.load(expert_starts + experts, experts < EXPERTS, other=0)
    stops = tl.load(expert_starts + experts + 1, experts < EXPERTS, other=0)
    tile_counts = tl.cdiv(stops - starts, BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    tile_of_expert = tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
    places = tl.load(expert_starts + expert) + tile_of_expert * BLOCK_M + tl.arange(0, BLOCK_M)
    is_pair = places < tl.load(expert_starts + expert + 1)
    pairs = tl.load(sorted_pairs + places, is_pair, other=0)

    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_column = columns < OUT_FEATURES
    input_rows = inputs + pairs // PAIRS_PER_INPUT * IN_FEATURES
    matrix = expert.to(tl.int64)
    product = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first_feature in range(0, IN_FEATURES, BLOCK_K):
        features = first_feature + tl.arange(0, BLOCK_K)
        is_feature = features < IN_FEATURES
        x = tl.load(input_rows[:, None] + features[None, :], is_pair[:, None] & is_feature[None, :], other=0.0)
        if scales is None:
            offsets = (
                matrix * (OUT_FEATURES * IN_FEATURES)
                + columns[None, :] * ROW_STRIDE
                + features[:, None] * COLUMN_STRIDE
            )
            w = tl.load(weights + offsets, is_column[None, :] & is_feature[:, None], other=0.0)
        else:
            wide = widened_tile(
                weights, scales, zeros, group_index, values, matrix, columns, first_feature,
                OUT_FEATURES, IN_FEATURES, ENCODING, BITS, SCALE_ROWS, GROUP_SIZE, GROUPS, BLOCK_K,
            )  # fmt: skip
            w = tl.trans(wide.to(x.dtype))
        product = tl.dot(x, w, product, input_precision="ieee")
    if bias is not None:
        product += tl.load(bias + matrix * OUTPUT_STRIDE + columns, is_column, other=0.0).to(tl.float32)[None, :]
    if pair_scales is not None:
        product *= tl.load(pair_scales + pairs, is_pair, other=0.0).to(tl.float32)[:, None]
    tl.store(output + pairs[:, None] * OUTPUT_STRIDE + columns[None, :], product, is_pair[:, None] & is_column[None, :])


def mixture(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, experts: Experts) -> Tensor:
    """The weighted sum of each token's experts. `hidden` is [tokens, size], and the two after it [tokens, k]."""
    num_tokens, top_k = top_k_index.shape
    num_experts = experts.down.shape[0]
    num_pairs = num_tokens * top_k
    sorted_experts, sorted_pairs = experts.local_index(top_k_index).flatten().int().sort()
    every_expert = torch.arange(num_experts + 1, dtype=torch.int32, device=hidden.device)
    expert_starts = torch.searchsorted(sorted_experts, every_expert, out_int32=True)
    tile_pairs = SMALL_TILE if num_pairs <= SMALL_TILE * num_experts else LARGE_TILE
    max_tiles = num_pairs // tile_pairs + min(num_experts, num_pairs)

    def matmul(inputs: Tensor, stacks: Sequence[Stack], bias: Tensor | None, pair_scales: Tensor | None) -> Tensor:
        width = sum(stack.shape[1] for stack in stacks)
        output = inputs.new_empty((num_pairs, width))
        if experts.first is not None and pair_scales is not None:  # no program writes another rank's pairs
            output.zero_()
        first_column = 0
        for stack in stacks:
            _, out_features, in_features = stack.shape
            _expert_matmul_kernel[math.ceil(out_features / BLOCK_N), max_tiles](
                inputs.contiguous(),
                output[:, first_column:],
                sorted_pairs,
                expert_starts,
                pair_scales,
                None if bias is None else bias[:, first_column:],
                OUTPUT_STRIDE=width,
                EXPERTS=num_experts,
                IN_FEATURES=in_features,
                OUT_FEATURES=out_features,
                PAIRS_PER_INPUT=num_pairs // len(inputs),
                BLOCK_E=triton.next_power_of_2(num_experts),
                BLOCK_M=tile_pairs,
                BLOCK_N=BLOCK_N,
                **_weight_arguments(stack),
            )
            first_column += out_features
        return output

    inner = experts.activate(matmul(hidden, experts.up, experts.up_bias, None))
    outputs = matmul(inner, [experts.down], experts.down_bias, top_k_weights.contiguous())
    return outputs.view(num_tokens, top_k, -1).sum(1)


def _weight_arguments(stack: Stack) -> dict[str, Any]:
    if isinstance(stack, PackedMatrix):
        return tile_arguments(stack)
    return {"weights": stack, "ROW_STRIDE": stack.stride(1), "COLUMN_STRIDE": stack.stride(2)}
