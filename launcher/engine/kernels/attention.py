"""Causal attention over the KV cache where it lies, for prefill and decode, and the kernel that writes that cache.

The cache is [slots, key or value, KV heads, head_dim]. A program takes one tile, which is a run of one sequence's
queries, for a group of the heads that share one KV head. It looks its keys up in the slot table.

MLA's cache has no values. The first VALUE_DIM elements of a key are the value, and the rest are its rotary part.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.forward_batch import StepInputs

MIN_DOT = 16  # tensor cores take nothing smaller
# The sizes of blocks are the largest that spill no register on any of sm80 to sm90. They have not been timed.
PREFILL_ROWS = 64
MAX_NARROW_DIM = 256  # a wider head leaves room for MIN_DOT rows only
PLAIN_PRODUCTS = 8192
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
    PLANES: tl.constexpr,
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
    target = cache + tl.load(new_slots + token) * (PLANES * KV_HEADS * HEAD_DIM) + offsets
    tl.store(target, keys, mask)
    if PLANES == 2:
        values = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, mask)
        tl.store(target + KV_HEADS * HEAD_DIM, values, mask)


@triton.jit
def _cached(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Read keys or values. Bytes are e4m3, whose bits are moved into those of a float16 that is 256 times too small."""
    if pointers.dtype.element_ty == tl.uint8:
        codes = tl.load(pointers, mask, other=0).to(tl.int16)
        magnitude = (codes & 0x7F) << 7
        nan_bit = (magnitude + 0x80) & 0x4000  # only the code for NaN carries so far
        bits = (magnitude | nan_bit | ((codes & 0x80) << 8)).to(tl.int16)
        return (bits.to(tl.float16, bitcast=True) * 256).to(DTYPE)
    else:
        return tl.load(pointers, mask, other=0.0)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor, TENSOR_CORES: tl.constexpr) -> tl.tensor:
    """`total + left @ right`. Without tensor cores `tl.dot` pads `left` to 16 rows, and spills."""
    if TENSOR_CORES:
        return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    else:
        return total + tl.sum(left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :], 1)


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
    CHUNKED: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
    HEADS: tl.constexpr,
    OUTPUT_HEADS: tl.constexpr,  # of the tensor of which the output is some heads
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PLANES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    first_head = tl.program_id(1) * GROUP
    kv_head = first_head // (HEADS // KV_HEADS)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    first_token = tl.load(tiles + 2 * tile).to(tl.int64)
    num_tokens = tl.load(tiles + 2 * tile + 1)
    first_position = tl.load(positions + first_token).to(tl.int32)
    slots_of_row = table + tl.load(rows + first_token) * table_stride

    # Each of the block's rows is one head of one token.
    token_offsets = tl.arange(0, BLOCK_M) // GROUP
    heads = first_head + tl.arange(0, BLOCK_M) % GROUP
    is_query = token_offsets < num_tokens
    query_positions = first_position + token_offsets
    dims = tl.arange(0, BLOCK_D)
    query_mask = is_query[:, None] & (dims < VALUE_DIM)[None, :]
    query_offsets = (first_token + token_offsets) * query_token_stride + heads * query_head_stride
    queries = tl.load(query + query_offsets[:, None] + dims[None, :], query_mask, other=0.0)
    if VALUE_DIM < HEAD_DIM:
        rotary_dims = VALUE_DIM + tl.arange(0, BLOCK_R)[None, :]
        rotary_mask = is_query[:, None] & (rotary_dims < HEAD_DIM)
        rotary_queries = tl.load(query + query_offsets[:, None] + rotary_dims, rotary_mask, other=0.0)

    if CHUNKED:
        first_key = first_position - first_position % window
        max_distances = query_positions % window
    else:
        first_key = tl.maximum(first_position - window + 1, 0)
        max_distances = tl.full([BLOCK_M], window - 1, tl.int32)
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
        key_rows = cache + ((slots * PLANES * KV_HEADS + kv_head) * HEAD_DIM)[:, None]
        key_mask = is_key[:, None] & (dims < VALUE_DIM)[None, :]
        keys = _cached(key_rows + dims[None, :], key_mask, queries.dtype)
        scores = _product(queries, keys.T, tl.zeros([BLOCK_M, BLOCK_N], tl.float32), TENSOR_CORES)
        if VALUE_DIM < HEAD_DIM:
            rotary_keys = _cached(key_rows + rotary_dims, is_key[:, None] & (rotary_dims < HEAD_DIM), queries.dtype)
            scores = _product(rotary_queries, rotary_keys.T, scores, TENSOR_CORES)
        scores *= scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = query_positions[:, None] - key_positions[None, :]
        if slopes is not None:
            scores -= head_slopes[:, None] * distances
        is_visible = is_key[None, :] & (distances >= 0) & (distances <= max_distances[:, None])
        scores = tl.where(is_visible, scores, float("-inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(max_score - new_max)
        values = keys
        if PLANES == 2:
            values = _cached(key_rows + KV_HEADS * HEAD_DIM + dims[None, :], key_mask, queries.dtype)
        weighted = _product(weights, values, weighted * rescale[:, None], TENSOR_CORES)
        total = total * rescale + tl.sum(weights, 1)
        max_score = new_max

    total = tl.where(total == 0, 1.0, total)  # a split with no keys; its maximum gives it no weight
    if split_lse is None:
        output_rows = (first_token + token_offsets) * OUTPUT_HEADS + heads
    else:
        output_rows = (tile * HEADS + heads) * num_splits + split
        tl.store(split_lse + output_rows, max_score + tl.log(total), is_query)
    tl.store(output + output_rows[:, None] * VALUE_DIM + dims[None, :], weighted / total[:, None], query_mask)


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
    strides = (*key.stride()[:2], *value.stride()[:2])
    _store_kernel[grid](key, value, cache, new_slots, *strides, cache.shape[1], kv_heads, head_dim, block)


class Blocks(NamedTuple):
    """What a program takes at a time."""

    rows: int  # each is one head of one token
    keys: int
    warps: int = 4
    stages: int = 2
    tensor_cores: bool = True

    def group(self, heads_per_kv: int) -> int:
        """How many heads a program takes: all that share a KV head, or else an equal part of them."""
        return largest_divisor(heads_per_kv, self.rows)

    def tile_tokens(self, heads_per_kv: int) -> int:
        return self.rows // self.group(heads_per_kv)


@functools.cache
def largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, min(number, limit) + 1) if number % size == 0)


@functools.cache
def prefill_blocks(value_dim: int) -> Blocks:
    return _blocks(PREFILL_ROWS if value_dim <= MAX_NARROW_DIM else MIN_DOT, value_dim)


@functools.cache
def decode_blocks(heads_per_kv: int, value_dim: int) -> Blocks:
    group = prefill_blocks(value_dim).group(heads_per_kv)
    return _blocks(max(MIN_DOT, triton.next_power_of_2(group)), value_dim)


@functools.cache
def plain_decode_blocks(heads_per_kv: int, value_dim: int) -> Blocks:
    """For a card without tensor cores, where every product of a block is in a register at once."""
    dims = triton.next_power_of_2(value_dim)
    rows = triton.next_power_of_2(largest_divisor(heads_per_kv, min(8, max(1, 1024 // dims))))
    return Blocks(rows, keys=min(64, PLAIN_PRODUCTS // (rows * dims)), tensor_cores=False)


def _blocks(rows: int, value_dim: int) -> Blocks:
    dims = triton.next_power_of_2(value_dim)
    keys = 64 if rows < PREFILL_ROWS and dims <= 128 else 32
    return Blocks(rows, keys, warps=8 if rows * dims > 64 * 128 or dims > MAX_NARROW_DIM else 4)


def attend(
    query: Tensor,
    cache: Tensor,
    output: Tensor,
    table: Tensor,
    inputs: StepInputs,
    tiles: Tensor,
    params: AttentionParams,
    blocks: Blocks,
    *,
    is_decode: bool,
) -> None:
    """Attend for these tiles, and write their tokens' rows of `output`.

    `tiles` is int32 [tiles, 2]: each one's first token in the step, and its number of tokens, which in decode is 1.
    """
    _, heads, head_dim = query.shape
    _, planes, kv_heads, _ = cache.shape
    value_dim = output.shape[-1]
    group = blocks.group(heads // kv_heads)
    num_groups = heads // group
    num_tiles = len(tiles)
    block_dims = max(MIN_DOT, triton.next_power_of_2(value_dim))
    num_splits = min(MAX_SPLITS, math.ceil(MIN_PROGRAMS / (num_tiles * num_groups))) if is_decode else 1
    target = output
    split_lse = None
    if num_splits > 1:
        target = query.new_empty((num_tiles, heads, num_splits, value_dim), dtype=torch.float32)
        split_lse = target.new_empty(target.shape[:-1])
    _attention_kernel[num_tiles, num_groups, num_splits](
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
        CHUNKED=params.chunked,
        TENSOR_CORES=blocks.tensor_cores,
        HEADS=heads,
        OUTPUT_HEADS=output.stride(0) // value_dim,
        KV_HEADS=kv_heads,
        GROUP=group,
        PLANES=planes,
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        BLOCK_M=blocks.rows,
        BLOCK_N=blocks.keys,
        BLOCK_D=block_dims,
        BLOCK_R=max(MIN_DOT, triton.next_power_of_2(head_dim - value_dim)),
        num_warps=blocks.warps,
        num_stages=blocks.stages,
        maxnreg=255,  # or else ptxas spills a few registers to fit one more program
    )
    if split_lse is not None:
        _merge_splits_kernel[num_tiles, heads](
            target, split_lse, output, tiles, num_splits, value_dim, MAX_SPLITS, block_dims
        )
