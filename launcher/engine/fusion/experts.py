"""Experts that run with no host sync."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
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
from gpuplan.launcher.engine.fast_paths.race import Racer, Run
from gpuplan.launcher.engine.fusion.mlp import ACTIVATIONS, PROBE_SIZE
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, is_same, random
from gpuplan.launcher.engine.kernels import candidates
from gpuplan.launcher.engine.kernels import experts as kernels
from gpuplan.launcher.engine.kernels.experts import mixture
from gpuplan.launcher.engine.kernels.packed import Tile
from gpuplan.launcher.engine.kernels.pointwise import clamped_swiglu, gated_activation
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widened_pieces
from gpuplan.planner.cost.sizing import WIDEN_ELEMENTS


def expert_replacements(
    calls: Mapping[nn.Module, ExpertsCall], device: torch.device, racer: Racer
) -> Iterator[Replacement]:
    tiles: dict[Hashable, dict[int, Tile]] = {}
    for module, call in calls.items():
        variant = _variant(module, call)
        activate = _fused_activation(module)
        experts = replace(Experts.of(module), activate=activate)
        if variant not in tiles:
            tiles[variant] = {
                load: racer.choose(f"{load} pairs by {variant}", choices, partial(_race, experts, call, load, device))
                for load, choices in candidates.EXPERTS.items()
            }
        fused = partial(_experts_forward, module, activate, tiles[variant])
        trial = partial(_trial, module, experts, tiles[variant].values(), call, device)
        yield Replacement(module, "forward", fused, trial, variant)


def _variant(module: nn.Module, call: ExpertsCall) -> Hashable:
    experts = Experts.of(module)
    stacks = (*experts.up, experts.down)
    layouts = tuple(one.layout if isinstance(one, PackedMatrix) else one.shape for one in stacks)
    return type(module).__qualname__, call, layouts


def _experts_forward(
    module: Any,
    activate: Callable[[Tensor], Tensor],
    tiles: Mapping[int, Tile],
    hidden: Tensor,
    top_k_index: Tensor,
    weights: Tensor,
) -> Tensor:
    experts = replace(Experts.of(module), activate=activate)
    mean_load = top_k_index.numel() / experts.down.shape[0]
    load = min((load for load in tiles if load >= mean_load), default=max(tiles))
    return mixture(hidden, top_k_index, weights, experts, tiles[load])


def _fused_activation(module: Any) -> Callable[[Tensor], Tensor]:
    """Our kernel if the activation is `f(gate) * up` with the gate's rows first, or gpt-oss's. Else their own."""
    own = Experts.of(module).activate
    gate_up = 4 * random(TRIAL_TOKENS, 2 * PROBE_SIZE)
    gate, up = gate_up.chunk(2, dim=-1)
    for name, activation in ACTIVATIONS.items():
        if is_same(activation(gate) * up, own(gate_up)):
            return partial(_gated, name)
    alpha, limit = getattr(module, "alpha", None), getattr(module, "limit", None)
    if isinstance(alpha, float) and isinstance(limit, float):
        gate_up *= limit / 4  # so that some are clamped
        gate, up = gate_up[:, ::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit)
        if is_same((up + 1) * gate * (alpha * gate).sigmoid(), own(gate_up)):
            return partial(clamped_swiglu, alpha=alpha, limit=limit)
    return own


def _gated(activation: str, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return gated_activation(gate, up, activation)


def _race(experts: Experts, call: ExpertsCall, load: int, device: torch.device) -> Run[Tile]:
    """Route tokens at random, with about half the most that this size of tile is for."""
    num_experts, hidden_size, _ = experts.down.shape
    top_k = call.top_k_index.shape[-1]
    num_tokens = min(candidates.PREFILL_TOKENS, max(1, load * num_experts // top_k // 2))
    num_choices = max(num_experts, top_k)
    weights, index = random(num_tokens, num_choices).softmax(-1).to(device).topk(top_k)
    index = (index + (experts.first or 0)).to(call.top_k_index.dtype)
    hidden = torch.randn((num_tokens, hidden_size), dtype=call.hidden.dtype, device=device)
    return lambda tile, _: mixture(hidden, index, weights.to(call.top_k_weights.dtype), experts, tile)


def _trial(
    module: nn.Module, fused: Experts, tiles: Collection[Tile], call: ExpertsCall, device: torch.device
) -> Pairs:
    """Try each tile with an expert that fills more than one. The largest also takes the sort round its loop."""
    hidden_size = fused.down.shape[1]
    top_k = call.top_k_index.shape[-1]
    largest = max(tiles)
    num_tokens = max(largest.tokens, kernels.SORT_PAIRS // top_k) + 1
    index, weights = _routing(fused, num_tokens, top_k, largest.tokens + 1)
    hidden = random(num_tokens, hidden_size, seed=1).to(device, call.hidden.dtype)
    weights = weights.to(device, call.top_k_weights.dtype)
    expected = _float32_mixture(hidden, index, weights, Experts.of(module))
    index = index.to(device, call.top_k_index.dtype)
    if isinstance(fused.activate, partial):  # it is ours. The weights' own products may never reach a clamp
        inner = 8 * random(TRIAL_TOKENS, sum(stack.shape[1] for stack in fused.up), like=hidden)
        yield fenced(fused.activate, inner), Experts.of(module).activate(inner.float())
    for tile in set(tiles):
        tokens = slice(None if tile == largest else tile.tokens + 1)
        yield fenced(mixture, hidden[tokens], index[tokens], weights[tokens], fused, tile), expected[tokens]


def _routing(experts: Experts, num_tokens: int, top_k: int, num_to_last: int) -> tuple[Tensor, Tensor]:
    """Choose each token's experts and their weights. The first tokens all go to the last expert, and one gets none."""
    num_experts = experts.down.shape[0]
    num_choices = num_experts if experts.first is None else num_experts + top_k  # some are the next rank's
    scores = random(num_tokens, num_choices)
    if num_choices > top_k:
        scores[:, num_experts // 2] = -torch.inf
    scores[:num_to_last, num_experts - 1] = torch.inf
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
