"""A recurrent layer's causal convolution, with its activation and the update of its state, in one launch."""

import math

import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf.recurrent_ops import Convolution

TILE_TOKENS = 8
BLOCK_CHANNELS = 256


@triton.jit
def _inputs_at(
    inputs: tl.tensor,
    history: tl.tensor,
    token_stride: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs at these places of the step. Those before it are its state's, which ends at `history`."""
    new = tl.load(inputs + places * token_stride, mask & (places >= 0), other=0.0).to(tl.float32)
    return new + tl.load(history + places * CHANNELS, mask & (places < 0), other=0.0)


@triton.jit
def _convolution_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    output: tl.tensor,
    states: tl.tensor,
    tiles: tl.tensor,
    token_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK_T: tl.constexpr,  # at least TAPS - 1, so that only a sequence's first tile reads its state
    BLOCK_C: tl.constexpr,
) -> None:
    tile = tiles + 5 * tl.program_id(0)
    first_token = tl.load(tile)
    count = tl.load(tile + 1)
    offset = tl.load(tile + 4)
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    is_channel = channels < CHANNELS
    PAST: tl.constexpr = TAPS - 1
    inputs += first_token * token_stride + channels
    history = states + (tl.load(tile + 2) + 1) * (PAST * CHANNELS) + channels

    places = offset + tl.arange(0, BLOCK_T)[:, None]
    mask = (places < count) & is_channel
    total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(weight + channels * TAPS + tap, is_channel, other=0.0).to(tl.float32)
        total += weights * _inputs_at(inputs, history, token_stride, places + tap - PAST, mask, CHANNELS)
    if bias is not None:
        total += tl.load(bias + channels, is_channel, other=0.0).to(tl.float32)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(output + (first_token + places) * CHANNELS + channels, total, mask)

    if offset == 0:
        is_kept = (places < PAST) & is_channel
        kept = _inputs_at(inputs, history, token_stride, count - PAST + places, is_kept, CHANNELS)
        tl.debug_barrier()  # the state that it writes is mostly the one that it has read
        tl.store(states + (tl.load(tile + 3) * PAST + places) * CHANNELS + channels, kept, is_kept)


def fused_convolution(op: Convolution, states: Tensor, segments: StateSegments) -> Tensor:
    channels, taps = op.weight.shape
    inputs = op.inputs if op.inputs.stride(1) == 1 else op.inputs.contiguous()
    tile_tokens = max(TILE_TOKENS, triton.next_power_of_2(taps - 1))
    tiles = segments.tiles(tile_tokens)
    output = inputs.new_empty(inputs.shape)
    _convolution_kernel[len(tiles), math.ceil(channels / BLOCK_CHANNELS)](
        inputs,
        op.weight.contiguous(),
        op.bias,
        output,
        states,
        tiles,
        inputs.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        HAS_SILU=op.activation is not None,
        BLOCK_T=tile_tokens,
        BLOCK_C=BLOCK_CHANNELS,
    )
    return output
