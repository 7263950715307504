"""Draw a token from each row of logits, in plain torch: temperature, then top-k, then top-p, as in transformers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from gpuplan.launcher.engine.sampling.metadata import MIN_TEMPERATURE, NOT_FINITE, SamplingMetadata
from gpuplan.launcher.engine.transfers import upload

DIGIT_BITS = 10  # three digits hold the 30 bits of a float32 from 0 to 1


class Draw(NamedTuple):
    """A way to get a token, or NOT_FINITE, for each row. Rows whose temperature is 0 get their likeliest."""

    tokens: Callable[[Tensor, Sequence[SamplingMetadata]], Tensor]
    bytes_per_logit: int  # of its temporary tensors


def greedy(logits: Tensor) -> Tensor:
    best, tokens = logits.max(dim=-1)  # NaN counts as largest, and -inf alone is how a model bans a token
    return torch.where(best.isfinite(), tokens, NOT_FINITE)


def _draw(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    settings = [row.sampling for row in metadata]
    logits = logits.float()
    best, likeliest = logits.max(dim=-1, keepdim=True)
    temperatures = column([s.temperature for s in settings], logits)
    weights = (logits - best).div_(temperatures.clamp(min=MIN_TEMPERATURE)).exp_()
    top_k = [s.top_k if s.top_k < logits.shape[1] else 0 for s in settings]
    if any(top_k):
        weights *= weights >= _top_k_threshold(weights, top_k)
    if any(s.top_p < 1 for s in settings):
        weights *= weights >= _top_p_threshold(weights, column([s.top_p for s in settings], logits, np.float64))
    # The exponential form of Gumbel-max, not a walk along the cumulative sum. Rounding differs a little
    # from batch to batch, and among thousands of narrow intervals that would often move the walk's end.
    drawn = (weights / _exponential_noise(metadata, logits)).argmax(dim=-1, keepdim=True)
    tokens = torch.where(temperatures > 0, drawn, likeliest)
    return torch.where(best.isfinite(), tokens, NOT_FINITE)[:, 0]


PORTABLE_DRAW = Draw(_draw, bytes_per_logit=40)  # float32 logits and weights; int64 digits; float64 masses


def _top_k_threshold(weights: Tensor, top_k: list[int]) -> Tensor:
    """Each row's k-th largest weight, or 0 where k is 0."""
    k = column(top_k, weights, np.int64)
    return weights.topk(max(top_k)).values.gather(1, (k - 1).clamp(min=0)) * (k > 0)


def _top_p_threshold(weights: Tensor, top_p: Tensor) -> Tensor:
    """Each row's largest weight that, with all above it, holds `top_p` of the total. 0 where `top_p` is 1.

    It is a radix selection, so nothing is sorted. Positive floats are in the order of their bits, and a histogram of
    the mass by one digit of those bits gives that digit of the threshold.
    """
    bits = weights.view(torch.int32)
    mass = weights.double()
    missing = top_p * mass.sum(-1, keepdim=True)
    threshold = torch.zeros_like(top_p, dtype=torch.int64)
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        digits = ((bits >> shift) & (2**DIGIT_BITS - 1)).long()
        histogram = mass.new_zeros((len(mass), 2**DIGIT_BITS)).scatter_add_(1, digits, mass)
        from_here_up = histogram.flip(1).cumsum(1).flip(1)
        digit = ((from_here_up >= missing).sum(1, keepdim=True) - 1).clamp(min=0)
        missing -= (from_here_up - histogram).gather(1, digit)
        threshold |= digit << shift
        mass.masked_fill_(digits != digit, 0)
    return threshold.int().view(torch.float32).clamp(max=1) * (top_p < 1)


def _exponential_noise(metadata: Sequence[SamplingMetadata], like: Tensor) -> Tensor:
    """An exponential variate for each row and token, hashed from the row's seed and position."""
    keys = [row.noise_key for row in metadata]
    mixed = torch.arange(like.shape[1], device=like.device, dtype=torch.int32)[None]
    for half in zip(*keys, strict=True):
        mixed = _mix(mixed + column(half, like, np.int32))
    return -(((mixed & 0x7FFFFF).float() + 0.5) / 2**23).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in signed arithmetic."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def column(values: Sequence[float], like: Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    """A value for each row, as [rows, 1] on the device of `like`."""
    return upload(np.array(values, dtype=dtype)[:, None], like.device)
