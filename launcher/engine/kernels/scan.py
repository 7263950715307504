"""The scan of a recurrent layer in one launch, for prefill and decode. `Scan` has the formula.

A program takes a block of one head's state columns for one sequence. It holds that block in registers while it goes
through the sequence's tokens, so a step reads and writes each state once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf.recurrent_ops import Scan

BLOCK_ELEMENTS = 4096  # of a state: 32 registers for each thread


@triton.jit
def _scan_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,  # or None
    output: tl.tensor,
    states: tl.tensor,
    segments: tl.tensor,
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

    first_token = tl.load(segment)
    for token in range(first_token, first_token + tl.load(segment + 1)):
        own_head = token * HEADS + head
        key_offsets = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + rows
        keys = tl.load(key + key_offsets, is_row, other=0.0).to(tl.float32)[:, None]
        queries = tl.load(query + key_offsets, is_row, other=0.0).to(tl.float32)[:, None]
        values = tl.load(value + own_head * VALUE_DIM + columns, is_column, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + own_head * DECAY_DIM + rows % DECAY_DIM).to(tl.float32))[:, None]
        if beta is not None:
            values = tl.load(beta + own_head).to(tl.float32) * (values - tl.sum(keys * state, 0))
        state += keys * values[None, :]
        tl.store(output + own_head * VALUE_DIM + columns, tl.sum(queries * state, 0), is_column)

    tl.store(block + tl.load(segment + 3) * (HEADS * KEY_DIM * VALUE_DIM), state, mask)


def fused_scan(op: Scan, states: Tensor, segments: StateSegments) -> Tensor:
    heads, key_dim, value_dim = op.state_shape
    block_rows = triton.next_power_of_2(key_dim)
    block_columns = min(triton.next_power_of_2(value_dim), BLOCK_ELEMENTS // block_rows)
    output = op.value.new_empty(op.value.shape, dtype=torch.float32)
    _scan_kernel[len(segments.tensor), heads, math.ceil(value_dim / block_columns)](
        op.query.contiguous(),
        op.key.contiguous(),
        op.value.contiguous(),
        op.log_decay.contiguous(),
        None if op.beta is None else op.beta.contiguous(),
        output,
        states,
        segments.tensor,
        HEADS=heads,
        KEY_HEADS=op.key.shape[1],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        DECAY_DIM=op.log_decay.shape[-1],
        BLOCK_K=block_rows,
        BLOCK_V=block_columns,
    )
    return output
