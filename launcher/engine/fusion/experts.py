"""Experts that run with no host sync."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.experts import Experts, Stack
from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fast_paths.model_calls import ExpertsCall
from gpuplan.launcher.engine.fusion.mlp import ACTIVATIONS, PROBE_SIZE
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, is_same, random
from gpuplan.launcher.engine.kernels.experts import LARGE_TILE, SMALL_TILE, mixture
from gpuplan.launcher.engine.kernels.pointwise import gated_activation
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widened_pieces
from gpuplan.planner.cost.sizing import WIDEN_ELEMENTS


def expert_replacements(calls: Mapping[nn.Module, ExpertsCall], device: torch.device) -> Iterator[Replacement]:
    for module, call in calls.items():
        is_offloaded = hasattr(module, "_old_forward")
        if not is_offloaded:
            fused = partial(_experts_forward, module, _fused_activation(module))
            trial = partial(_trial, module, fused, call, device)
            yield Replacement(module, "forward", fused, trial, variant=_variant(module, call))


def _variant(module: nn.Module, call: ExpertsCall) -> Hashable:
    experts = Experts.of(module)
    stacks = (*experts.up, experts.down)
    layouts = tuple(one.layout if isinstance(one, PackedMatrix) else one.shape for one in stacks)
    return type(module).__qualname__, call, layouts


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


def _trial(module: nn.Module, fused: Callable[..., Tensor], call: ExpertsCall, device: torch.device) -> Pairs:
    """Try few tokens and then many, which take the kernel's two sizes of tile. Each fills more than one tile."""
    experts = Experts.of(module)
    num_experts, hidden_size, _ = experts.down.shape
    top_k = call.top_k_index.shape[-1]
    max_few_tokens = max(1, SMALL_TILE * num_experts // top_k)
    num_tokens = max(max_few_tokens, LARGE_TILE) + 1
    index, weights = _routing(experts, num_tokens, top_k)
    hidden = random(num_tokens, hidden_size, seed=1).to(device, call.hidden.dtype)
    weights = weights.to(device, call.top_k_weights.dtype)
    expected = _float32_mixture(hidden, index, weights, experts)
    index = index.to(device, call.top_k_index.dtype)
    for tokens in (slice(min(SMALL_TILE + 1, max_few_tokens)), slice(None)):
        yield fenced(fused, hidden[tokens], index[tokens], weights[tokens]), expected[tokens]


def _routing(experts: Experts, num_tokens: int, top_k: int) -> tuple[Tensor, Tensor]:
    """Choose each token's experts and their weights. The last expert gets more than a tile, and one gets nothing."""
    num_experts = experts.down.shape[0]
    num_choices = num_experts if experts.first is None else num_experts + top_k  # some are the next rank's
    scores = random(num_tokens, num_choices)
    if num_choices > top_k:
        scores[:, num_experts // 2] = -torch.inf
    scores[: LARGE_TILE + 1, num_experts - 1] = torch.inf
    index = scores.topk(top_k).indices + (experts.first or 0)
    return index, random(num_tokens, top_k, seed=2).softmax(-1)


def _float32_mixture(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, experts: Experts) -> Tensor:
    """The reference, for an index on the host. No whole matrix is widened, since the plan has no room for that."""
    output = hidden.new_zeros(hidden.shape, dtype=torch.float32)
    local_index = experts.local_index(top_k_index)
    for expert in range(experts.down.shape[0]):
        tokens, places = (local_index == expert).nonzero().to(hidden.device).unbind(1)
        inputs = hidden[tokens].float()
        inner = torch.cat([_float32_linear(inputs, stack, expert) for stack in experts.up], dim=-1)
        if experts.up_bias is not None:
            inner += experts.up_bias[expert]
        outputs = _float32_linear(experts.activate(inner), experts.down, expert)
        if experts.down_bias is not None:
            outputs += experts.down_bias[expert]
        output.index_add_(0, tokens, outputs * top_k_weights[tokens, places, None])
    return output


def _float32_linear(inputs: Tensor, stack: Stack, expert: int) -> Tensor:
    if isinstance(stack, PackedMatrix):
        pieces = (piece for _, piece in widened_pieces(stack, expert))
    else:
        piece_rows = max(1, WIDEN_ELEMENTS[inputs.device.type] // stack.shape[2])
        pieces = (piece.float() for piece in stack[expert].split(piece_rows))
    return torch.cat([F.linear(inputs, piece) for piece in pieces], dim=-1)
