"""RMSNorm in one kernel, where transformers' takes eight."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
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
            trial = partial(_trial, weight, eps, weight_offset)
            yield Replacement(module, "forward", fused, trial, variant=("norm", len(weight), eps, weight_offset))


def _weight_offset(module: nn.Module, width: int, eps: float) -> float | None:
    """What the module adds to its weight, or None if it is some other norm."""
    weight = random(width, seed=1)
    inputs = random(2, width) * torch.tensor([[1.0], [eps**0.5]])  # in the second row, eps matters
    theirs = stand_in(module, weight=nn.Parameter(weight))(inputs)
    matches = (add for add in WEIGHT_OFFSETS if is_same(F.rms_norm(inputs, [width], weight + add, eps), theirs))
    return next(matches, None)


def _trial(own_weight: Tensor, eps: float, weight_offset: float) -> Pairs:
    """Try a layer's whole input, and heads that are a slice of a merged projection. In the first token, eps matters."""
    width = len(own_weight)
    weight = random(width, like=own_weight, seed=1)
    merged = random(1, TRIAL_TOKENS, 4, width)
    merged[:, 0] *= eps**0.5
    merged = merged.to(weight)
    for inputs in (merged[:, :, 0].contiguous(), merged[:, :, 1:]):
        expected = F.rms_norm(inputs.float(), [width], weight.float() + weight_offset, eps)
        yield fenced(rms_norm, inputs, weight, eps, weight_offset), expected
