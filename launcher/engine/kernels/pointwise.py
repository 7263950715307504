"""What surrounds a layer's matrix products, in one launch each: RMSNorm, RoPE and the gated activations.

They compute in float32 and round once. An input may be a slice of a merged projection's output, so long as its last
dimension is contiguous.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK_ELEMENTS = 1024  # a program takes about this many


@triton.jit(do_not_specialize=["num_rows", "inner_rows"])
def _rms_norm_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,  # like the output, or None
    output: tl.tensor,
    num_rows: tl.tensor,
    inner_rows: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = tl.arange(0, BLOCK_WIDTH)
    mask = (rows < num_rows)[:, None] & (columns < WIDTH)[None, :]
    row_offsets = rows // inner_rows * outer_stride + rows % inner_rows * inner_stride
    x = tl.load(inputs + row_offsets[:, None] + columns[None, :], mask, other=0.0).to(tl.float32)
    scale = tl.load(weight + columns, columns < WIDTH).to(tl.float32) + weight_offset
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    normalized = x * inverse_rms[:, None] * scale[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    if gate is not None:
        gates = tl.load(gate + offsets, mask, other=0.0).to(tl.float32)
        normalized *= gates * tl.sigmoid(gates)
    tl.store(output + offsets, normalized, mask)


def rms_norm(inputs: Tensor, gate: Tensor | None = None, *, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    """Normalize the last dimension, and scale it by `weight + weight_offset`, and by `silu(gate)` if there is one."""
    width = inputs.shape[-1]
    grouped = inputs.reshape(-1, *inputs.shape[-2:])  # a view: [1, tokens, hidden] or [tokens, heads, head_dim]
    output = inputs.new_empty(inputs.shape)
    num_rows = inputs.numel() // width
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, BLOCK_ELEMENTS // block_width)
    _rms_norm_kernel[(math.ceil(num_rows / block_rows),)](
        grouped,
        weight,
        None if gate is None else gate.contiguous(),
        output,
        num_rows,
        grouped.shape[1],
        grouped.stride(0),
        grouped.stride(1),
        eps,
        weight_offset,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        num_warps=min(16, max(4, block_width // 1024)),
    )
    return output


@triton.jit
def _rotate_head(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotate each dimension of the first half with its partner in the second. Those beyond ROTARY_DIM are copied."""
    half = ROTARY_DIM // 2
    dims = tl.arange(0, BLOCK)
    mask = dims < half
    first = tl.load(source + dims, mask).to(tl.float32)
    second = tl.load(source + half + dims, mask).to(tl.float32)
    rotated_first = first * tl.load(cos + dims, mask) - second * tl.load(sin + dims, mask)
    angles = ANGLES - half + dims
    rotated_second = second * tl.load(cos + angles, mask) + first * tl.load(sin + angles, mask)
    tl.store(target + dims, rotated_first, mask)
    tl.store(target + half + dims, rotated_second, mask)
    if ROTARY_DIM < HEAD_DIM:
        rest = ROTARY_DIM + tl.arange(0, 2 * BLOCK)
        tl.store(target + rest, tl.load(source + rest, rest < HEAD_DIM), rest < HEAD_DIM)


@triton.jit
def _rope_kernel(
    query: tl.tensor,
    key: tl.tensor,
    output: tl.tensor,  # [tokens, the query's heads and then the key's, head_dim]
    cos: tl.tensor,
    sin: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    target = output + (token * tl.num_programs(1) + head) * HEAD_DIM
    cos += token * ANGLES
    sin += token * ANGLES
    if head < HEADS:
        query += token * query_token_stride + head * query_head_stride
        _rotate_head(query, target, cos, sin, HEAD_DIM, ROTARY_DIM, ANGLES, BLOCK)
    else:
        key += token * key_token_stride + (head - HEADS) * key_head_stride
        _rotate_head(key, target, cos, sin, HEAD_DIM, ROTARY_DIM, ANGLES, BLOCK)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, shared_angles: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate a query and a key of [1, heads, tokens, head_dim], by a `cos` and `sin` of [1, tokens, rotary_dim].

    With `shared_angles` those are half as wide, and serve both halves.
    """
    _, heads, num_tokens, head_dim = query.shape
    all_heads = heads + key.shape[1]
    output = query.new_empty((1, num_tokens, all_heads, head_dim))
    _rope_kernel[num_tokens, all_heads](
        query,
        key,
        output,
        cos.contiguous(),
        sin.contiguous(),
        query.stride(2),
        query.stride(1),
        key.stride(2),
        key.stride(1),
        HEADS=heads,
        HEAD_DIM=head_dim,
        ROTARY_DIM=cos.shape[-1] * (2 if shared_angles else 1),
        ANGLES=cos.shape[-1],
        BLOCK=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
    )
    output = output.transpose(1, 2)
    return output[:, :heads], output[:, heads:]


@triton.jit
def _gated_activation_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width
    x = tl.load(gate + row * gate_stride + columns, mask).to(tl.float32)
    exponent = x
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y), and this factor is 2 * sqrt(2 / pi)
        exponent = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    product = x * tl.sigmoid(exponent) * tl.load(up + row * up_stride + columns, mask).to(tl.float32)
    tl.store(output + row * width + columns, product, mask)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, for "silu" or "gelu_tanh"."""
    width = gate.shape[-1]
    output = gate.new_empty(gate.shape)
    gate = gate.reshape(-1, width)
    up = up.reshape(-1, width)
    _gated_activation_kernel[len(gate), math.ceil(width / BLOCK_ELEMENTS)](
        gate, up, output, gate.stride(0), up.stride(0), width, activation, BLOCK_ELEMENTS
    )
    return output


@triton.jit(do_not_specialize=["numel"])
def _clamped_swiglu_kernel(
    gate_up: tl.tensor, output: tl.tensor, numel: tl.tensor, alpha: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    both = tl.load(gate_up + 2 * offsets[:, None] + tl.arange(0, 2)[None, :], (offsets < numel)[:, None], other=0.0)
    gates, ups = both.to(tl.float32).split()
    gates = tl.minimum(gates, limit, tl.PropagateNan.ALL)
    ups = tl.clamp(ups, -limit, limit, tl.PropagateNan.ALL)
    tl.store(output + offsets, (ups + 1) * gates * tl.sigmoid(alpha * gates), offsets < numel)


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's activation, of contiguous rows in which the gate and the up projection alternate."""
    output = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    grid = (math.ceil(output.numel() / BLOCK_ELEMENTS),)
    _clamped_swiglu_kernel[grid](gate_up, output, output.numel(), alpha, limit, BLOCK_ELEMENTS)
    return output
