"""Experts that run with no host sync, and packed matrices that widen in one kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.experts import Experts
from gpuplan.launcher.engine.fusion.mlp import ACTIVATIONS, PROBE_SIZE
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, is_same, random
from gpuplan.launcher.engine.kernels.experts import SMALL_TILE, mixture
from gpuplan.launcher.engine.kernels.packed import fused_widen
from gpuplan.launcher.engine.kernels.pointwise import gated_activation
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.engine.packed.matrix import widen
from gpuplan.planner.model.experts import is_routed_experts

TRIAL_TOP_K = 2


def widen_replacements(model: nn.Module) -> Iterator[Replacement]:
    for module in model.modules():
        if isinstance(module, PackedLinear):
            yield Replacement(module, "widen", fused_widen, partial(_widen_trial, module))


def _widen_trial(linear: PackedLinear) -> tuple[Tensor, Tensor]:
    """The first rows are enough, and the plan has room for one wide matrix only."""
    rows = 2 * max(64, linear.matrix.block_rows)
    ours = fused_widen(linear.matrix, linear.dtype)[:rows].clone()
    return ours, widen(replace(linear.matrix, codes=linear.matrix.codes[:, :rows]), linear.dtype)


def expert_replacements(blocks: Sequence[nn.Module], like: Tensor) -> Iterator[Replacement]:
    """`like` is any tensor on the device and in the dtype of the activations."""
    for module in (module for block in blocks for module in block.modules()):
        is_offloaded = hasattr(module, "_old_forward")
        if is_routed_experts(module) and not is_offloaded:
            fused = partial(_experts_forward, module, _fused_activation(module))
            yield Replacement(module, "forward", fused, partial(_experts_trial, module, fused, like))


def _experts_forward(
    module: Any, activate: Callable[[Tensor], Tensor], hidden: Tensor, top_k_index: Tensor, weights: Tensor
) -> Tensor:
    return mixture(hidden, top_k_index, weights, replace(Experts.of(module), activate=activate))


def _fused_activation(module: Any) -> Callable[[Tensor], Tensor]:
    """Our kernel if the experts' activation is `f(gate) * up`, with the gate's rows first. Otherwise their own."""
    own = Experts.of(module).activate
    gate_up = 4 * random(TRIAL_TOKENS, 2 * PROBE_SIZE)
    gate, up = gate_up.chunk(2, dim=-1)
    for name, activation in ACTIVATIONS.items():
        if is_same(activation(gate) * up, own(gate_up)):
            return partial(_gated, name)
    return own


def _gated(activation: str, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return gated_activation(gate, up, activation)


def _experts_trial(module: Any, fused: Callable[..., Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Few tokens and then many, which take the kernel's two sizes of tile."""
    experts = Experts.of(module)
    num_experts, hidden_size, _ = experts.down.shape
    top_k = min(TRIAL_TOP_K, num_experts)
    num_tokens = SMALL_TILE * num_experts // top_k + 1
    weights, index = random(num_tokens, num_experts).softmax(-1).topk(top_k)
    if experts.first is not None:  # some go to the next rank's first expert
        index += experts.first + 1
    inputs = (random(num_tokens, hidden_size, like=like), index.to(like.device), weights.to(like))
    ours = torch.cat([fused(*(tensor[:TRIAL_TOKENS] for tensor in inputs)), fused(*inputs)])
    theirs = module.forward(*inputs)
    return ours, torch.cat([theirs[:TRIAL_TOKENS], theirs])
