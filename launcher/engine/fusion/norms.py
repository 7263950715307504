"""RMSNorm in one kernel, where transformers' takes eight, and with it the gate of a recurrent layer's norm."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fusion.replacement import (
    TRIAL_TOKENS,
    Pointwise,
    Replacement,
    is_same,
    plain_modules,
    random,
    stand_in,
)

WEIGHT_OFFSETS = (0.0, 1.0)  # Gemma scales by 1 + weight


def norm_replacements(blocks: Sequence[nn.Module], dtype: torch.dtype, kernels: Pointwise) -> Iterator[Replacement]:
    for module in plain_modules(blocks):
        name = type(module).__name__
        if not name.endswith(("RMSNorm", "RMSNormGated")):
            continue
        parameters = dict(module.named_parameters())
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if list(parameters) != ["weight"] or eps is None:
            continue
        weight = parameters["weight"]
        if weight.ndim != 1 or weight.dtype != dtype:
            continue
        is_gated = name.endswith("Gated")
        weight_offset = _weight_offset(module, len(weight), eps, is_gated)
        if weight_offset is not None:
            fused = partial(kernels.rms_norm, weight=weight, eps=eps, weight_offset=weight_offset)
            variant = ("norm", len(weight), eps, weight_offset, is_gated)
            yield Replacement(module, "forward", fused, partial(_trial, fused, is_gated), variant)


def _weight_offset(module: nn.Module, width: int, eps: float, is_gated: bool) -> float | None:
    """What the module adds to its weight, or None if it is some other norm."""
    weight = random(width, seed=1)
    inputs = random(2, width) * torch.tensor([[1.0], [eps**0.5]])  # in the second row, eps matters
    gates = [random(2, width, seed=2)] if is_gated else []
    theirs = stand_in(module, weight=nn.Parameter(weight))(inputs, *gates)
    matches = (add for add in WEIGHT_OFFSETS if is_same(_formula(inputs, gates, weight + add, eps), theirs))
    return next(matches, None)


def _formula(inputs: Tensor, gates: Sequence[Tensor], weight: Tensor, eps: float) -> Tensor:
    normalized = F.rms_norm(inputs.float(), [len(weight)], weight, eps)
    return normalized * F.silu(gates[0].float()) if gates else normalized


def _trial(fused: partial[Tensor], is_gated: bool) -> Pairs:
    """Try a layer's whole input, and heads that are a slice of a merged projection. In the first token, eps matters."""
    own_weight, eps, weight_offset = (fused.keywords[name] for name in ("weight", "eps", "weight_offset"))
    width = len(own_weight)
    weight = random(width, like=own_weight, seed=1)
    merged = random(1, TRIAL_TOKENS, 4, width)
    merged[:, 0] *= eps**0.5
    merged = merged.to(weight)
    for inputs in (merged[:, :, 0].contiguous(), merged[:, :, 1:]):
        gates = [random(*inputs.shape, like=weight, seed=2)] if is_gated else []
        yield fenced(fused, inputs, *gates, weight=weight), _formula(inputs, gates, weight.float() + weight_offset, eps)
