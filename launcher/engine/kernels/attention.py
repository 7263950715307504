"""Causal attention over the KV cache where it lies, for prefill and decode, and the kernel that writes that cache.

The cache is [slots, key or value, KV heads, head_dim]. A program takes one KV head and one tile: a run of one
sequence's queries, each with all the heads that share that KV head. It looks its keys up in the slot table.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.forward_batch import StepInputs

MIN_DOT = 16  # tensor cores take nothing smaller
# The sizes of blocks are the largest that spill no register on any of sm80 to sm90. They have not been timed.
PREFILL_ROWS = 64
NO_WINDOW = 2**30
# A few decoding sequences would leave most of the card idle, so their keys are split over more programs.
MIN_PROGRAMS = 512
MAX_SPLITS = 32


@triton.jit(do_not_specialize=["new_slots"])
def _store_kernel(
    key: tl.tensor,
    value: tl.tensor,
    cache: tl.tensor,
    new_slots: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < KV_HEADS * HEAD_DIM
    heads = offsets // HEAD_DIM
    dims = offsets % HEAD_DIM
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, mask)
    values = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, mask)
    target = cache + tl.load(new_slots + token) * (2 * KV_HEADS * HEAD_DIM) + offsets
    tl.store(target, keys, mask)
    tl.store(target + KV_HEADS * HEAD_DIM, values, mask)


@triton.jit(do_not_specialize=["rows", "positions", "tiles", "table_stride", "window"])
def _attention_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,  # [tokens, heads, head_dim]; with `split_lse`, [tiles, heads, splits, head_dim]
    split_lse: tl.tensor,  # [tiles, heads, splits], or None
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    first_token = tl.load(tiles + 2 * tile).to(tl.int64)
    num_tokens = tl.load(tiles + 2 * tile + 1)
    first_position = tl.load(positions + first_token).to(tl.int32)
    slots_of_row = table + tl.load(rows + first_token) * table_stride

    # Each of the block's rows is one head of one token.
    token_offsets = tl.arange(0, BLOCK_M) // GROUP
    heads = kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    is_query = token_offsets < num_tokens
    query_positions = first_position + token_offsets
    dims = tl.arange(0, BLOCK_D)
    query_mask = is_query[:, None] & (dims < HEAD_DIM)[None, :]
    query_offsets = (first_token + token_offsets) * query_token_stride + heads * query_head_stride
    queries = tl.load(query + query_offsets[:, None] + dims[None, :], query_mask, other=0.0)

    first_key = tl.maximum(first_position - window + 1, 0)
    end_key = first_position + num_tokens
    keys_per_split = tl.cdiv(tl.cdiv(end_key - first_key, num_splits), BLOCK_N) * BLOCK_N
    start = first_key + split * keys_per_split
    stop = tl.minimum(start + keys_per_split, end_key)

    # The online softmax. Its maximum starts finite, so that a block with no visible key gives 0 and not NaN.
    max_score = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks is not None:
        max_score = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), max_score)
        total = tl.where(split == 0, total + 1, total)
    if slopes is not None:
        head_slopes = tl.load(slopes + heads).to(tl.float32)

    for block_start in range(start, stop, BLOCK_N):
        key_positions = block_start + tl.arange(0, BLOCK_N)
        is_key = key_positions < stop
        slots = tl.load(slots_of_row + key_positions, is_key, other=0).to(tl.int64)
        key_pointers = cache + ((slots * 2 * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims[None, :]
        key_mask = is_key[:, None] & (dims < HEAD_DIM)[None, :]
        keys = tl.load(key_pointers, key_mask, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = query_positions[:, None] - key_positions[None, :]
        if slopes is not None:
            scores -= head_slopes[:, None] * distances
        scores = tl.where(is_key[None, :] & (distances >= 0) & (distances < window), scores, float("-inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(max_score - new_max)
        values = tl.load(key_pointers + KV_HEADS * HEAD_DIM, key_mask, other=0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        max_score = new_max

    total = tl.where(total == 0, 1.0, total)  # a split with no keys; its maximum gives it no weight
    if split_lse is None:
        output_rows = (first_token + token_offsets) * (KV_HEADS * GROUP) + heads
    else:
        output_rows = (tile * (KV_HEADS * GROUP) + heads) * num_splits + split
        tl.store(split_lse + output_rows, max_score + tl.log(total), is_query)
    tl.store(output + output_rows[:, None] * HEAD_DIM + dims[None, :], weighted / total[:, None], query_mask)


@triton.jit(do_not_specialize=["tiles", "num_splits"])
def _merge_splits_kernel(
    split_output: tl.tensor,
    split_lse: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    splits = tl.arange(0, BLOCK_S)
    dims = tl.arange(0, BLOCK_D)
    split_rows = (tile * num_heads + head) * num_splits + splits
    lse = tl.load(split_lse + split_rows, splits < num_splits, other=float("-inf"))
    weights = tl.exp(lse - tl.max(lse, 0))
    mask = (splits < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    parts = tl.load(split_output + split_rows[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    token = tl.load(tiles + 2 * tile).to(tl.int64)
    tl.store(output + (token * num_heads + head) * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def store(cache: Tensor, key: Tensor, value: Tensor, new_slots: Tensor) -> None:
    """Write keys and values of [tokens, KV heads, head_dim], whose last dimension is contiguous, to their slots."""
    num_tokens, kv_heads, head_dim = key.shape
    block = min(1024, triton.next_power_of_2(kv_heads * head_dim))
    grid = (num_tokens, math.ceil(kv_heads * head_dim / block))
    _store_kernel[grid](key, value, cache, new_slots, *key.stride()[:2], *value.stride()[:2], kv_heads, head_dim, block)


def prefill_tile_tokens(group: int) -> int:
    """The most tokens of a prefill tile, for `group` heads to a KV head."""
    return max(1, PREFILL_ROWS // group)


def attend(
    query: Tensor,
    cache: Tensor,
    output: Tensor,
    table: Tensor,
    inputs: StepInputs,
    tiles: Tensor,
    params: AttentionParams,
    *,
    is_decode: bool,
) -> None:
    """Attend for these tiles, and write their tokens' rows of `output`.

    `tiles` is int32 [tiles, 2]: each one's first token in the step, and its number of tokens, which in decode is 1.
    """
    _, heads, head_dim = query.shape
    kv_heads = cache.shape[2]
    group = heads // kv_heads
    num_tiles = len(tiles)
    block_rows = max(MIN_DOT if is_decode else PREFILL_ROWS, triton.next_power_of_2(group))
    block_dims = max(MIN_DOT, triton.next_power_of_2(head_dim))
    num_splits = min(MAX_SPLITS, math.ceil(MIN_PROGRAMS / (num_tiles * kv_heads))) if is_decode else 1
    target = output
    split_lse = None
    if num_splits > 1:
        target = query.new_empty((num_tiles, heads, num_splits, head_dim), dtype=torch.float32)
        split_lse = target.new_empty(target.shape[:-1])
    _attention_kernel[num_tiles, kv_heads, num_splits](
        query,
        cache,
        target,
        split_lse,
        table,
        inputs.rows,
        inputs.positions,
        tiles,
        params.slopes,
        params.sinks,
        query.stride(0),
        query.stride(1),
        table.stride(0),
        float(params.scale),
        None if params.softcap is None else float(params.softcap),
        params.window or NO_WINDOW,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        BLOCK_M=block_rows,
        BLOCK_N=64 if block_rows * block_dims < 64 * 128 and block_dims <= 128 else 32,
        BLOCK_D=block_dims,
        num_warps=8 if block_rows * block_dims > 64 * 128 else 4,
        num_stages=2,
        maxnreg=255,  # or else ptxas spills a few registers to fit one more program
    )
    if split_lse is not None:
        _merge_splits_kernel[num_tiles, heads](
            target, split_lse, output, tiles, num_splits, head_dim, MAX_SPLITS, block_dims
        )
