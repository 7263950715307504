"""A mixture of experts with no host sync: which tokens each expert takes is found, and read, on the device.

A pair is one token with one of its top-k experts. Pairs are sorted by expert, and each expert's run of them is cut
into tiles. The grid has as many tiles as any routing could need, and the programs that are left over return at once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.kernels.pointwise import gated_activation

SMALL_TILE = 16  # pairs, while the mean expert gets no more than this
LARGE_TILE = 64
BLOCK_N = 64
BLOCK_K = 64


@triton.jit
def _expert_matmul_kernel(
    inputs: tl.tensor,  # [pairs / PAIRS_PER_INPUT, IN_FEATURES]
    weights: tl.tensor,  # [experts, OUT_FEATURES, IN_FEATURES]
    output: tl.tensor,  # [pairs, OUT_FEATURES]
    sorted_pairs: tl.tensor,
    expert_starts: tl.tensor,  # [experts + 1], into `sorted_pairs`
    pair_scales: tl.tensor,  # or None
    EXPERTS: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
    weight_rows = weights + (expert.to(tl.int64) * OUT_FEATURES + columns) * IN_FEATURES
    product = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first_feature in range(0, IN_FEATURES, BLOCK_K):
        features = first_feature + tl.arange(0, BLOCK_K)
        is_feature = features < IN_FEATURES
        x = tl.load(input_rows[:, None] + features[None, :], is_pair[:, None] & is_feature[None, :], other=0.0)
        w = tl.load(weight_rows[None, :] + features[:, None], is_column[None, :] & is_feature[:, None], other=0.0)
        product = tl.dot(x, w, product, input_precision="ieee")
    if pair_scales is not None:
        product *= tl.load(pair_scales + pairs, is_pair, other=0.0).to(tl.float32)[:, None]
    tl.store(output + pairs[:, None] * OUT_FEATURES + columns[None, :], product, is_pair[:, None] & is_column[None, :])


def mixture(
    hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    """The weighted sum of each token's experts, which are gated MLPs.

    `hidden` is [tokens, size], and the two after it [tokens, k]. The weights are contiguous, [experts, out, in].
    """
    num_tokens, top_k = top_k_index.shape
    num_experts = len(gate_up)
    num_pairs = num_tokens * top_k
    sorted_experts, sorted_pairs = top_k_index.flatten().int().sort()
    every_expert = torch.arange(num_experts + 1, dtype=torch.int32, device=hidden.device)
    expert_starts = torch.searchsorted(sorted_experts, every_expert, out_int32=True)
    tile_pairs = SMALL_TILE if num_pairs <= SMALL_TILE * num_experts else LARGE_TILE
    max_tiles = num_pairs // tile_pairs + min(num_experts, num_pairs)

    def matmul(inputs: Tensor, weights: Tensor, pair_scales: Tensor | None) -> Tensor:
        _, out_features, in_features = weights.shape
        output = inputs.new_empty((num_pairs, out_features))
        _expert_matmul_kernel[math.ceil(out_features / BLOCK_N), max_tiles](
            inputs,
            weights,
            output,
            sorted_pairs,
            expert_starts,
            pair_scales,
            EXPERTS=num_experts,
            IN_FEATURES=in_features,
            OUT_FEATURES=out_features,
            PAIRS_PER_INPUT=num_pairs // len(inputs),
            BLOCK_E=triton.next_power_of_2(num_experts),
            BLOCK_M=tile_pairs,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
        )
        return output

    gate, up = matmul(hidden.contiguous(), gate_up, None).chunk(2, dim=-1)
    outputs = matmul(gated_activation(gate, up, activation), down, top_k_weights.contiguous())
    return outputs.view(num_tokens, top_k, -1).sum(1)
