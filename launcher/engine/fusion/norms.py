"""RMSNorm in one kernel, where transformers' takes eight."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fusion.replacement import (
    TRIAL_TOKENS,
    Replacement,
    is_same,
    plain_modules,
    random,
    stand_in,
)
from gpuplan.launcher.engine.kernels.pointwise import rms_norm

WEIGHT_OFFSETS = (0.0, 1.0)  # Gemma scales by 1 + weight


def norm_replacements(blocks: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[Replacement]:
    for module in plain_modules(blocks):
        parameters = dict(module.named_parameters())
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not type(module).__name__.endswith("RMSNorm") or list(parameters) != ["weight"] or eps is None:
            continue
        weight = parameters["weight"]
        if weight.ndim != 1 or weight.dtype != dtype:
            continue
        weight_offset = _weight_offset(module, len(weight), eps)
        if weight_offset is not None:
            fused = partial(rms_norm, weight=weight, eps=eps, weight_offset=weight_offset)
            yield Replacement(module, "forward", fused, partial(_trial, module, fused, weight))


def _weight_offset(module: nn.Module, width: int, eps: float) -> float | None:
    """What the module adds to its weight, or None if it is some other norm."""
    weight = random(width, seed=1)
    inputs = random(2, width) * torch.tensor([[1.0], [eps**0.5]])  # in the second row, eps matters
    theirs = stand_in(module, weight=nn.Parameter(weight))(inputs)
    matches = (add for add in WEIGHT_OFFSETS if is_same(F.rms_norm(inputs, [width], weight + add, eps), theirs))
    return next(matches, None)


def _trial(module: nn.Module, fused: partial[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
    inputs = random(1, TRIAL_TOKENS, len(weight), like=weight)
    return fused(inputs)[0], module(inputs)[0]
