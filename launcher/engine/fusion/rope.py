"""RoPE for the query and the key in one kernel, where transformers' takes ten."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fast_paths.model_calls import ROPE_FUNCTION, Like, RopeCall
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Pointwise, Replacement, is_same, random
from gpuplan.launcher.engine.hf.attention_interface import is_engine_step

Rope = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_PROBE = RopeCall(
    query=Like((1, 2, TRIAL_TOKENS, 8), torch.float32),
    key=Like((1, 1, TRIAL_TOKENS, 8), torch.float32),
    angles=Like((1, TRIAL_TOKENS, 8), torch.float32),
)


def rope_replacements(
    calls: Mapping[ModuleType, Collection[RopeCall | None]], device: torch.device, kernels: Pointwise
) -> Iterator[Replacement]:
    """Replace the function of each family's file. That holds for the whole process, which runs only this model."""
    for file, own_calls in calls.items():
        theirs = getattr(file, ROPE_FUNCTION)
        for shared_angles in (False, True) if own_calls and None not in own_calls else ():
            if _rotates_halves(theirs, shared_angles):
                fused = partial(kernels.rope, shared_angles=shared_angles)
                trial = partial(_trial, fused, theirs, list(filter(None, own_calls)), device)
                yield Replacement(file, ROPE_FUNCTION, partial(_in_a_step, fused, theirs), trial, variant=file)
                break


def _in_a_step(fused: Rope, theirs: Rope, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The kernel takes one packed sequence, as the layers pass it. A vision tower may share their file."""
    is_packed = is_engine_step() and not kwargs and args[2].ndim == 3 and args[0].shape[0] == 1
    return (fused if is_packed else theirs)(*args, **kwargs)


def _rotates_halves(theirs: Rope, shared_angles: bool) -> bool:
    """False for families that rotate neighbouring dimensions. With `shared_angles`, it takes half as many angles."""
    query, key, cos, sin = _inputs(_PROBE, torch.device("cpu"))
    angles = (cos[..., :4], sin[..., :4]) if shared_angles else (cos, sin)
    if shared_angles:
        cos, sin = (half.repeat(1, 1, 2) for half in angles)
    try:
        results = theirs(query, key, *angles)
    except (RuntimeError, TypeError):
        return False
    return all(
        is_same(x * cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin, result)
        for x, result in zip((query, key), results, strict=True)
    )


def _trial(fused: Rope, theirs: Rope, calls: list[RopeCall], device: torch.device) -> Pairs:
    for call in calls:
        inputs = _inputs(call, device)
        yield from zip(fenced(fused, *inputs), theirs(*(tensor.float() for tensor in inputs)), strict=True)


def _inputs(call: RopeCall, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _, heads, _, head_dim = call.query.shape
    both = random(1, TRIAL_TOKENS, heads + call.key.shape[1], head_dim).to(device).transpose(1, 2)
    cos, sin = random(2, 1, TRIAL_TOKENS, call.angles.shape[-1], seed=1).to(device, call.angles.dtype)
    return both.to(call.query.dtype)[:, :heads], both.to(call.key.dtype)[:, heads:], cos.clone(), sin.clone()
