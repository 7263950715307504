"""A gated MLP's activation and product in one kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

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

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
PROBE_SIZE = 8


def mlp_replacements(blocks: Sequence[nn.Module], like: Tensor, kernels: Pointwise) -> Iterator[Replacement]:
    """`like` is any tensor on the device and in the dtype of the activations."""
    for module in plain_modules(blocks):
        projections = {name for name, _ in module.named_children() if name.endswith("_proj")}
        if projections not in ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}):
            continue
        activation = _mlp_activation(module, projections)
        if activation:
            fused = partial(_mlp_forward, module, activation, kernels)
            width = cast(nn.Linear, module.down_proj).in_features
            trial = partial(_activation_trial, activation, width, like, kernels)
            yield Replacement(module, "forward", fused, trial, variant=(activation, width))


def _mlp_forward(module: Any, activation: str, kernels: Pointwise, hidden: Tensor) -> Tensor:
    return module.down_proj(kernels.gated_activation(*_gate_and_up(module, hidden), activation))


def _gate_and_up(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(module, "gate_up_proj"):
        return module.gate_up_proj(hidden).chunk(2, dim=-1)
    return module.gate_proj(hidden), module.up_proj(hidden)


def _mlp_activation(module: nn.Module, projections: set[str]) -> str | None:
    """The module's activation, or None unless it is `down(activation(gate) * up)` and no more."""
    small = {}
    for seed, name in enumerate(sorted(projections)):
        small[name] = nn.Linear(PROBE_SIZE, PROBE_SIZE * (2 if name == "gate_up_proj" else 1), bias=False)
        small[name].weight = nn.Parameter(random(*small[name].weight.shape, seed=seed))
    probe: Any = stand_in(module, **small)
    hidden = random(1, TRIAL_TOKENS, PROBE_SIZE, seed=3)
    gate, up = _gate_and_up(probe, hidden)
    theirs = probe(hidden)
    return next((name for name, f in ACTIVATIONS.items() if is_same(probe.down_proj(f(gate) * up), theirs)), None)


def _activation_trial(activation: str, width: int, like: Tensor, kernels: Pointwise) -> Pairs:
    gate, up = random(TRIAL_TOKENS, 2 * width, like=like).chunk(2, dim=-1)
    yield fenced(kernels.gated_activation, gate, up, activation), ACTIVATIONS[activation](gate.float()) * up.float()
