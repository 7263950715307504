"""The scan of a recurrent layer, for prefill and decode. `Scan` has the formula.

A program takes a block of one head's state columns for one sequence. It holds that block in registers while it goes
through the sequence's tokens, so a step reads and writes each state once. One kernel takes a token at a time. The other
takes a chunk of a prompt at a time, on tensor cores, as the portable scan's chunked form does.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf import recurrent_ops
from gpuplan.planner.model.hf.recurrent_ops import Scan

BLOCK_ELEMENTS = 4096  # of a state: 32 registers for each thread
MIN_DOT = 16
L2_EPS = tl.constexpr(recurrent_ops.L2_EPS)


class Chunk(NamedTuple):
    """What a program of the chunked scan takes at a time."""

    tokens: int
    columns: int  # of a head's state
    warps: int = 4


@triton.jit
def _heads_at(places: tl.tensor, mask: tl.tensor, NORMALIZES: tl.constexpr) -> tl.tensor:
    """Queries or keys in float32, along the last dimension."""
    heads = tl.load(places, mask, other=0.0).to(tl.float32)
    if NORMALIZES:
        heads *= tl.rsqrt(tl.sum(heads * heads, -1, keep_dims=True) + L2_EPS)
    return heads


@triton.jit
def _scan_kernel(
    segments: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,  # or None
    output: tl.tensor,
    states: tl.tensor,
    query_stride: tl.tensor,  # from token to token, as are the next two
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    query_scale: tl.tensor,
    NORMALIZES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    segment = segments + 4 * tl.program_id(0)
    head = tl.program_id(1)
    rows = tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_row = rows < KEY_DIM
    is_column = columns < VALUE_DIM
    mask = is_row[:, None] & is_column[None, :]
    block = states + (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    state = tl.load(block + tl.load(segment + 2) * (HEADS * KEY_DIM * VALUE_DIM), mask, other=0.0)
    key_offsets = head // (HEADS // KEY_HEADS) * KEY_DIM + rows

    first_token = tl.load(segment)
    for token in range(first_token, first_token + tl.load(segment + 1)):
        own_head = token * HEADS + head
        keys = _heads_at(key + token * key_stride + key_offsets, is_row, NORMALIZES)[:, None]
        queries = _heads_at(query + token * query_stride + key_offsets, is_row, NORMALIZES)[:, None]
        values = tl.load(value + token * value_stride + head * VALUE_DIM + columns, is_column, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + own_head * DECAY_DIM + rows % DECAY_DIM).to(tl.float32))[:, None]
        if beta is not None:
            values = tl.load(beta + own_head).to(tl.float32) * (values - tl.sum(keys * state, 0))
        state += keys * values[None, :]
        tl.store(output + own_head * VALUE_DIM + columns, query_scale * tl.sum(queries * state, 0), is_column)

    tl.store(block + tl.load(segment + 3) * (HEADS * KEY_DIM * VALUE_DIM), state, mask)


@triton.jit
def _unit_triangular_inverse(strict: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Invert the identity plus a strictly triangular matrix, by joining the inverses of ever larger diagonal blocks.

    The series of its powers would take as many products, but cancels badly when a chunk's keys are alike.
    """
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -strict, 0.0))
    for level in tl.static_range(1, 7):
        if 1 << level < SIZE:
            inverse -= tl.dot(tl.dot(inverse, tl.where(apart >> level == 1, strict, 0.0)), inverse)
    return inverse


@triton.jit
def _chunked_scan_kernel(
    segments: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,  # one for each head
    beta: tl.tensor,
    output: tl.tensor,
    states: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    query_scale: tl.tensor,
    NORMALIZES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Its products are in bfloat16 if the keys are, and else in TF32, as a state could overflow float16. The state
    itself is never rounded.

    The state, the values and the results are all transposed, so that each warp has value columns of its own.
    """
    segment = segments + 4 * tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_K)[None, :]
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    is_state = (dims < KEY_DIM) & (columns < VALUE_DIM)
    block = (head * KEY_DIM + dims) * VALUE_DIM + columns
    state = tl.load(states + tl.load(segment + 2) * (HEADS * KEY_DIM * VALUE_DIM) + block, is_state, other=0.0)
    key_offsets = head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    steps = tl.arange(0, CHUNK)
    OPERAND: tl.constexpr = tl.bfloat16 if key.dtype.element_ty == tl.bfloat16 else tl.float32

    end = tl.load(segment) + tl.load(segment + 1)
    for first in range(tl.load(segment), end, CHUNK):
        is_token = steps < tl.minimum(end - first, CHUNK).to(tl.int32)
        first_head = first * HEADS + head  # offsets of 64 bits are kept to scalars, or else they spill
        is_key = is_token[:, None] & (dims < KEY_DIM)
        is_value = is_token[None, :] & (columns < VALUE_DIM)
        keys = _heads_at(key + first * key_stride + (steps[:, None] * key_stride + key_offsets), is_key, NORMALIZES).to(
            OPERAND
        )
        value_offsets = steps[None, :] * value_stride + head * VALUE_DIM + columns
        values = tl.load(value + first * value_stride + value_offsets, is_value, other=0.0).to(tl.float32)
        own_decays = tl.load(log_decay + first_head + steps * HEADS, is_token, other=0.0).to(tl.float32)
        log_decays = tl.cumsum(own_decays, 0)  # from the chunk's start to each token
        decays = tl.exp(log_decays)[None, :]
        is_later = steps[:, None] <= steps[None, :]
        between = tl.exp(tl.where(is_later, log_decays[None, :] - log_decays[:, None], float("-inf")))
        if beta is not None:  # each token's correction depends on those before it, which is a triangular system
            betas = tl.load(beta + first_head + steps * HEADS, is_token, other=0.0).to(tl.float32)[None, :]
            overlaps = tl.where(steps[:, None] < steps[None, :], betas * tl.dot(keys, keys.T) * between, 0.0)
            errors = betas * (values - decays * tl.dot(state.to(OPERAND), keys.T))
            values = tl.dot(errors.to(OPERAND), _unit_triangular_inverse(overlaps, CHUNK).to(OPERAND))
        queries = _heads_at(
            query + first * query_stride + (steps[:, None] * query_stride + key_offsets), is_key, NORMALIZES
        ).to(OPERAND)
        scores = (tl.dot(keys, queries.T) * between).to(OPERAND)
        results = tl.dot(values.to(OPERAND), scores, decays * tl.dot(state.to(OPERAND), queries.T))
        tl.store(
            output + first_head * VALUE_DIM + (steps[None, :] * (HEADS * VALUE_DIM) + columns),
            query_scale * results,
            is_value,
        )
        whole = tl.sum(own_decays, 0)
        state = tl.dot((values * tl.exp(whole - log_decays)[None, :]).to(OPERAND), keys, state * tl.exp(whole))

    tl.store(states + tl.load(segment + 3) * (HEADS * KEY_DIM * VALUE_DIM) + block, state, is_state)


def fused_scan(op: Scan, states: Tensor, segments: StateSegments, chunk: Chunk | None = None) -> Tensor:
    """With a `chunk`, prompts take the chunked kernel. That needs one decay for a whole head."""
    heads, key_dim, value_dim = op.state_shape
    arguments = _arguments(op, states)
    block_rows = max(MIN_DOT, triton.next_power_of_2(key_dim))
    one_by_one = segments.tensor
    if chunk and segments.prefills:
        one_by_one = segments.decodes
        _chunked_scan_kernel[len(segments.prefills), heads, math.ceil(value_dim / chunk.columns)](
            segments.prefill_tensor,
            **arguments,
            CHUNK=chunk.tokens,
            BLOCK_K=block_rows,
            BLOCK_V=chunk.columns,
            num_warps=chunk.warps,
            num_stages=1,
            maxnreg=255,
        )
    if len(one_by_one):
        block_columns = min(triton.next_power_of_2(value_dim), BLOCK_ELEMENTS // block_rows)
        _scan_kernel[len(one_by_one), heads, math.ceil(value_dim / block_columns)](
            one_by_one, **arguments, DECAY_DIM=op.log_decay.shape[-1], BLOCK_K=block_rows, BLOCK_V=block_columns
        )
    return arguments["output"]


def _arguments(op: Scan, states: Tensor) -> dict[str, Any]:
    """What both kernels take. A token's heads must be contiguous, and may be a slice of the convolution's output."""
    query, key, value = (x if x[0].is_contiguous() else x.contiguous() for x in (op.query, op.key, op.value))
    heads, key_dim, value_dim = op.state_shape
    return {
        "query": query,
        "key": key,
        "value": value,
        "log_decay": op.log_decay.contiguous(),
        "beta": None if op.beta is None else op.beta.contiguous(),
        "output": value.new_empty(value.shape),
        "states": states,
        "query_stride": query.stride(0),
        "key_stride": key.stride(0),
        "value_stride": value.stride(0),
        "query_scale": op.query_scale,
        "NORMALIZES": op.normalizes,
        "HEADS": heads,
        "KEY_HEADS": key.shape[1],
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
    }
