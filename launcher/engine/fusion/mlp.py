"""A gated MLP's activation and product in one kernel, and experts that run with no host sync."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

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
from gpuplan.launcher.engine.kernels.experts import SMALL_TILE, mixture
from gpuplan.launcher.engine.kernels.pointwise import gated_activation

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
PROBE_SIZE = 8


def mlp_replacements(blocks: Sequence[nn.Module], like: Tensor) -> Iterator[Replacement]:
    """`like` is any tensor on the device and in the dtype of the activations."""
    for module in plain_modules(blocks):
        projections = {name for name, _ in module.named_children() if name.endswith("_proj")}
        if projections not in ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}):
            continue
        activation = _mlp_activation(module, projections)
        if activation:
            fused = partial(_mlp_forward, module, activation)
            yield Replacement(module, "forward", fused, partial(_activation_trial, activation, like))


def expert_replacements(blocks: Sequence[nn.Module], top_k: int) -> Iterator[Replacement]:
    for module in plain_modules(blocks):
        weights = dict(module.named_parameters())
        if weights.keys() != {"gate_up_proj", "down_proj"}:
            continue
        if not all(weight.ndim == 3 and weight.is_contiguous() for weight in weights.values()):
            continue
        activation = _experts_activation(module)
        if activation:
            fused = partial(_experts_forward, module, activation)
            yield Replacement(module, "forward", fused, partial(_experts_trial, module, activation, top_k))


def _mlp_forward(module: Any, activation: str, hidden: Tensor) -> Tensor:
    return module.down_proj(gated_activation(*_gate_and_up(module, hidden), activation))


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


def _activation_trial(activation: str, like: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = random(TRIAL_TOKENS, 4096, like=like).chunk(2, dim=-1)
    return gated_activation(gate, up, activation), ACTIVATIONS[activation](gate) * up


def _experts_forward(module: Any, activation: str, hidden: Tensor, top_k_index: Tensor, weights: Tensor) -> Tensor:
    return mixture(hidden, top_k_index, weights, module.gate_up_proj, module.down_proj, activation)


def _experts_activation(module: Any) -> str | None:
    """The experts' activation, or None unless each is `down(activation(gate) * up)`, with its gate's rows first."""
    if module.is_transposed or getattr(module, "has_post_expert_norm", False):
        return None
    gate_up = 4 * random(TRIAL_TOKENS, 2 * PROBE_SIZE)
    gate, up = gate_up.chunk(2, dim=-1)
    theirs = module._apply_gate(gate_up)
    return next((name for name, f in ACTIVATIONS.items() if is_same(f(gate) * up, theirs)), None)


def _experts_trial(module: Any, activation: str, top_k: int) -> tuple[Tensor, Tensor]:
    """Few tokens and then many, which take the kernel's two sizes of tile."""
    num_experts, hidden_size, _ = module.down_proj.shape
    num_tokens = SMALL_TILE * num_experts // top_k + 1
    hidden = random(num_tokens, hidden_size, like=module.down_proj)
    weights, index = random(num_tokens, num_experts).softmax(-1).topk(top_k)
    inputs = (hidden, index.to(hidden.device), weights.to(hidden))
    few = [tensor[:TRIAL_TOKENS] for tensor in inputs]
    ours = torch.cat([_experts_forward(module, activation, *few), _experts_forward(module, activation, *inputs)])
    theirs = module(*inputs)
    return ours, torch.cat([theirs[:TRIAL_TOKENS], theirs])
