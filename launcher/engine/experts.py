"""Routed experts whose matrices are packed, or of which this rank holds a share. transformers' own run neither."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.hf import llama4
from gpuplan.launcher.engine.hf.patches import replace_forward
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widen
from gpuplan.planner.model.experts import is_transposed

Stack = Tensor | PackedMatrix  # [experts, out, in]


@dataclass(frozen=True, kw_only=True)
class Experts:
    """What an experts module computes. Each of its MLPs is `down(activate(up(x)))`."""

    up: tuple[Stack, ...]  # whose outputs lie side by side: a checkpoint may pack the gate and the up projection apart
    down: Stack
    activate: Callable[[Tensor], Tensor]
    up_bias: Tensor | None = None  # [experts, out]
    down_bias: Tensor | None = None
    first: int | None = None  # where ranks divide the experts: the number of this rank's first

    @classmethod
    def of(cls, module: Any) -> "Experts":
        """Read a module as it is now. Offloading and adapters give it other tensors for each call."""
        has_gate = getattr(module, "has_gate", True)
        up_name = "gate_up_proj" if has_gate else "up_proj"
        (down,) = _stacks(module, "down_proj")
        return cls(
            up=_stacks(module, up_name),
            down=down,
            activate=getattr(module, "_apply_gate", partial(_gated, module)) if has_gate else module.act_fn,
            up_bias=getattr(module, f"{up_name}_bias", None),
            down_bias=getattr(module, "down_proj_bias", None),
            first=vars(module).get("first_expert"),
        )

    def local_index(self, top_k_index: Tensor) -> Tensor:
        """Each choice's place among the experts that are here, or their count if it is another rank's."""
        if self.first is None:
            return top_k_index
        count = self.down.shape[0]
        index = top_k_index - self.first
        return torch.where((index >= 0) & (index < count), index, count)


def _stacks(module: Any, name: str) -> tuple[Stack, ...]:
    if packed := vars(module).get("packed", {}).get(name):
        return packed
    weights = getattr(module, name)
    return (weights.mT if is_transposed(module) else weights,)


def _gated(module: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def looped_mixture(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, experts: Experts) -> Tensor:
    """The weighted sum of each token's experts, one expert at a time. It reads their loads on the host."""
    num_tokens, top_k = top_k_index.shape
    sorted_experts, sorted_pairs = experts.local_index(top_k_index).flatten().sort()
    every_expert = torch.arange(experts.down.shape[0] + 1, device=hidden.device)
    starts = torch.searchsorted(sorted_experts, every_expert).tolist()

    def matrix(stack: Stack, expert: int) -> Tensor:
        return widen(stack, hidden.dtype, expert) if isinstance(stack, PackedMatrix) else stack[expert]

    outputs = hidden.new_zeros((num_tokens * top_k, experts.down.shape[1]))
    for expert in range(len(starts) - 1):
        pairs = sorted_pairs[starts[expert] : starts[expert + 1]]
        if not len(pairs):
            continue
        inputs = hidden[pairs // top_k]
        inner = torch.cat([F.linear(inputs, matrix(stack, expert)) for stack in experts.up], dim=-1)
        if experts.up_bias is not None:
            inner += experts.up_bias[expert]
        down_bias = None if experts.down_bias is None else experts.down_bias[expert]
        outputs[pairs] = F.linear(experts.activate(inner), matrix(experts.down, expert), down_bias)
    return outputs.view(num_tokens, top_k, -1).mul_(top_k_weights[..., None]).sum(1)


def use_looped_experts(model: Any, path: str) -> None:
    """Make the experts module at `path` run `looped_mixture`."""
    module = model.get_submodule(path)
    replace_forward(module, lambda hidden, index, weights: looped_mixture(hidden, index, weights, Experts.of(module)))


def route_llama4_experts(model: Any) -> None:
    """Make a Llama 4 run each token through its own experts only, as other families do."""
    for path, module in model.named_modules():
        if type(module).__name__ == "Llama4TextMoe":
            replace_forward(module, partial(llama4.routed_forward, module))
            use_looped_experts(model, f"{path}.experts")
