"""RoPE for the query and the key in one kernel, where transformers' takes ten."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fast_paths.model_calls import ROPE_FUNCTION, Like, RopeCall
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, is_same, random
from gpuplan.launcher.engine.kernels.pointwise import rope

Rope = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_PROBE = RopeCall(
    query=Like((1, 2, TRIAL_TOKENS, 8), torch.float32),
    key=Like((1, 1, TRIAL_TOKENS, 8), torch.float32),
    angles=Like((1, TRIAL_TOKENS, 8), torch.float32),
)


def rope_replacements(
    calls: Mapping[ModuleType, Collection[RopeCall | None]], device: torch.device
) -> Iterator[Replacement]:
    """Replace the function of each family's file. That holds for the whole process, which runs only this model."""
    for file, own_calls in calls.items():
        theirs = getattr(file, ROPE_FUNCTION)
        if own_calls and None not in own_calls and _rotates_halves(theirs):
            trial = partial(_trial, theirs, list(filter(None, own_calls)), device)
            yield Replacement(file, ROPE_FUNCTION, rope, trial, variant=file)


def _rotates_halves(theirs: Rope) -> bool:
    """False for families that rotate neighbouring dimensions, or that pass half as many angles."""
    query, key, cos, sin = _inputs(_PROBE, torch.device("cpu"))
    try:
        results = theirs(query, key, cos, sin)
    except (RuntimeError, TypeError):
        return False
    return all(
        is_same(x * cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin, result)
        for x, result in zip((query, key), results, strict=True)
    )


def _trial(theirs: Rope, calls: list[RopeCall], device: torch.device) -> Pairs:
    for call in calls:
        inputs = _inputs(call, device)
        yield from zip(fenced(rope, *inputs), theirs(*(tensor.float() for tensor in inputs)), strict=True)


def _inputs(call: RopeCall, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _, heads, _, head_dim = call.query.shape
    both = random(1, TRIAL_TOKENS, heads + call.key.shape[1], head_dim).to(device).transpose(1, 2)
    cos, sin = random(2, 1, TRIAL_TOKENS, call.angles.shape[-1], seed=1).to(device, call.angles.dtype)
    return both.to(call.query.dtype)[:, :heads], both.to(call.key.dtype)[:, heads:], cos.clone(), sin.clone()
