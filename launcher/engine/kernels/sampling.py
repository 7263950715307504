"""`sampling.draw` in one launch: a program a row, with no sort and no tensor of the vocabulary's size."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.sampling.draw import Draw
from gpuplan.launcher.engine.sampling.metadata import MIN_TEMPERATURE, NOT_FINITE, SamplingMetadata
from gpuplan.launcher.engine.transfers import upload

BLOCK = 4096


@triton.jit
def _weights(
    row: tl.tensor, token_ids: tl.tensor, best: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Probabilities, scaled so that the largest is 1. Beyond the vocabulary they are 0."""
    logits = tl.load(row + token_ids, token_ids < VOCABULARY, other=float("-inf")).to(tl.float32)
    return tl.exp((logits - best) / temperature)


@triton.jit
def _threshold(
    row: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The bits of the largest weight that, with all above it, reaches `target` in mass or else in number.

    Positive floats are in the order of their bits. Each pass over the row settles two of the 30 that a weight has.
    """
    threshold = 0
    for done_bits in range(0, 30, 2):
        step = 1 << (28 - done_bits)
        above_1 = tl.zeros([BLOCK], tl.float32)
        above_2 = tl.zeros([BLOCK], tl.float32)
        above_3 = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            weights = _weights(row, start + tl.arange(0, BLOCK), best, temperature, VOCABULARY)
            excess = weights.to(tl.int32, bitcast=True) - threshold
            measure = weights if BY_MASS else 1.0
            above_1 += tl.where(excess >= step, measure, 0.0)
            above_2 += tl.where(excess >= 2 * step, measure, 0.0)
            above_3 += tl.where(excess >= 3 * step, measure, 0.0)
        digit = (tl.sum(above_1, 0) >= target).to(tl.int32)
        digit += (tl.sum(above_2, 0) >= target).to(tl.int32)
        digit += (tl.sum(above_3, 0) >= target).to(tl.int32)
        threshold += digit * step
    return tl.minimum(threshold, 0x3F800000)  # 1.0: the likeliest token always stays


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer, in signed arithmetic."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * -0x7A143595
    x = (x ^ ((x >> 13) & 0x7FFFF)) * -0x3D4D51CB
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def _first_argmax(best_by_lane: tl.tensor, token_by_lane: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(best_by_lane == tl.max(best_by_lane, 0), token_by_lane, VOCABULARY), 0)


@triton.jit
def _draw_kernel(
    logits: tl.tensor,
    floats: tl.tensor,  # [rows, 2]: temperature, top-p
    integers: tl.tensor,  # [rows, 3]: top-k, and the two halves of the noise's key
    tokens: tl.tensor,
    row_stride: tl.tensor,
    NOT_FINITE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * row_stride
    temperature = tl.load(floats + 2 * index)
    top_p = tl.load(floats + 2 * index + 1)
    top_k = tl.load(integers + 3 * index)

    # A lane is every BLOCK-th token.
    best_by_lane = tl.full([BLOCK], float("-inf"), tl.float32)
    token_by_lane = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + token_ids, token_ids < VOCABULARY, other=float("-inf")).to(tl.float32)
        x = tl.where(x != x, float("inf"), x)  # a maximum would pass over NaN
        token_by_lane = tl.where(x > best_by_lane, token_ids, token_by_lane)
        best_by_lane = tl.maximum(best_by_lane, x)
    best = tl.max(best_by_lane, 0)
    token = _first_argmax(best_by_lane, token_by_lane, VOCABULARY)

    if tl.abs(best) == float("inf"):
        token = NOT_FINITE
    elif temperature > 0:
        threshold = 0
        if top_k > 0:
            threshold = _threshold(row, best, temperature, top_k.to(tl.float32), False, VOCABULARY, BLOCK)
        if top_p < 1:
            mass = tl.zeros([BLOCK], tl.float32)
            for start in range(0, VOCABULARY, BLOCK):
                weights = _weights(row, start + tl.arange(0, BLOCK), best, temperature, VOCABULARY)
                mass += tl.where(weights.to(tl.int32, bitcast=True) >= threshold, weights, 0.0)
            by_mass = _threshold(row, best, temperature, top_p * tl.sum(mass, 0), True, VOCABULARY, BLOCK)
            threshold = tl.maximum(threshold, by_mass)

        first_key = tl.load(integers + 3 * index + 1)
        second_key = tl.load(integers + 3 * index + 2)
        best_by_lane = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            token_ids = start + tl.arange(0, BLOCK)
            weights = _weights(row, token_ids, best, temperature, VOCABULARY)
            hashed = _mix(_mix(token_ids + first_key) + second_key)
            noise = -tl.log(((hashed & 0x7FFFFF).to(tl.float32) + 0.5) / 8388608)
            scores = tl.where(weights.to(tl.int32, bitcast=True) >= threshold, weights / noise, 0.0)
            token_by_lane = tl.where(scores > best_by_lane, token_ids, token_by_lane)
            best_by_lane = tl.maximum(best_by_lane, scores)
        token = _first_argmax(best_by_lane, token_by_lane, VOCABULARY)
    tl.store(tokens + index, token)


def _draw(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    num_rows, vocabulary = logits.shape
    floats = np.array([(row.sampling.temperature, row.sampling.top_p) for row in metadata], dtype=np.float32)
    floats[:, 0] = np.where(floats[:, 0] > 0, np.maximum(floats[:, 0], MIN_TEMPERATURE), 0)
    integers = np.array([(row.sampling.top_k, *row.noise_key) for row in metadata])
    integers[integers[:, 0] >= vocabulary, 0] = 0
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    _draw_kernel[(num_rows,)](
        logits,
        upload(floats, logits.device),
        upload(integers.astype(np.int32), logits.device),
        tokens,
        logits.stride(0),
        NOT_FINITE=NOT_FINITE,
        VOCABULARY=vocabulary,
        BLOCK=min(BLOCK, triton.next_power_of_2(vocabulary)),
        num_warps=16,
        maxnreg=128,  # all that 16 warps can have; ptxas would rather spill
    )
    return tokens


FUSED_DRAW = Draw(_draw, bytes_per_logit=0)
