"""A router that renormalizes its top-k probabilities, in three launches where transformers' takes eight."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fusion.replacement import (
    TRIAL_TOKENS,
    Replacement,
    is_same,
    plain_modules,
    random,
    stand_in,
)

Routing = tuple[Tensor, Tensor, Tensor]  # the logits, and the chosen experts' weights and numbers


def router_replacements(blocks: Sequence[nn.Module]) -> Iterator[Replacement]:
    matches: dict[type, bool] = {}
    for module in plain_modules(blocks):
        kind, top_k = type(module), getattr(module, "top_k", None)
        has_only_a_matrix = [name for name, _ in (*module.named_parameters(), *module.named_buffers())] == ["weight"]
        if not (kind.__name__.endswith("TopKRouter") and isinstance(top_k, int) and has_only_a_matrix):
            continue
        if kind not in matches:
            takes_a_bias = len(inspect.signature(module.forward).parameters) > 1
            matches[kind] = not takes_a_bias and _renormalizes(module, top_k)
        if matches[kind]:
            fused = partial(_route, module.get_parameter("weight"), top_k)
            yield Replacement(module, "forward", fused, partial(_trial, module, fused), variant=kind.__name__)


def _route(weight: Tensor, top_k: int, hidden: Tensor) -> Routing:
    """The softmax of the largest logits is the renormalized largest part of the softmax."""
    logits = F.linear(hidden.reshape(-1, hidden.shape[-1]), weight)
    largest, experts = logits.topk(top_k, sorted=False)
    return logits, largest.softmax(-1), experts


def _by_expert(routing: Routing) -> Tensor:
    logits, weights, experts = routing
    return torch.zeros_like(logits).scatter(1, experts, weights.to(logits.dtype))


def _renormalizes(module: nn.Module, top_k: int) -> bool:
    """True if it computes what `_route` does, and gives its weights in its own dtype."""
    own = module.get_parameter("weight")
    weight, hidden = random(*own.shape) / own.shape[1] ** 0.5, random(TRIAL_TOKENS, own.shape[1], seed=1)
    theirs = stand_in(module, weight=nn.Parameter(weight))(hidden)
    if not (isinstance(theirs, tuple) and [tensor.shape[-1] for tensor in theirs] == [len(own), top_k, top_k]):
        return False
    ours = _route(weight, top_k, hidden)
    _, narrow_weights, _ = stand_in(module, weight=nn.Parameter(weight.half()))(hidden.half())
    is_routed_alike = theirs[2].dtype == torch.int64 and is_same(_by_expert(ours), _by_expert(theirs))
    return is_routed_alike and is_same(ours[0], theirs[0]) and narrow_weights.dtype == torch.float16


def _trial(module: nn.Module, fused: partial[Routing]) -> Pairs:
    """Compare the weights alone: of two experts whose logits are equal, either may be chosen."""
    weight = module.get_parameter("weight")
    hidden = random(TRIAL_TOKENS, weight.shape[1], like=weight)
    yield fused(hidden)[1].sort().values, type(module).forward(module, hidden)[1].sort().values
