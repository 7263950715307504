"""One matrix product for the projections that read the same input: query, key and value, or gate and up."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, random

GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
Linear = TypeVar("Linear", bound=nn.Linear)


class SharedProduct:
    """Several linear layers whose outputs come from one call.

    The first of them to be called computes every one's output. The others take theirs, if their input is the same.
    """

    def __init__(self, compute: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._compute = compute
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._outputs:
            self._inputs = inputs
            self._outputs = dict(enumerate(self._compute(inputs)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._inputs = None
        return output


def sibling_groups(module: nn.Module, kind: type[Linear]) -> Iterator[list[Linear]]:
    """The module's groups of this very class, not wrapped by accelerate or an adapter. All or none have a bias."""
    for names in GROUPS:
        members = (getattr(module, name, None) for name in names)
        linears = [member for member in members if type(member) is kind and "forward" not in vars(member)]
        if len(linears) == len(names) and len({linear.bias is None for linear in linears}) == 1:
            yield linears


def linear_groups(
    model: nn.Module, kind: type[Linear], may_share: Callable[[list[Linear]], bool]
) -> Iterator[list[Linear]]:
    """Give each of the model's unwrapped layers of this class once: with its siblings if they may share, or alone."""
    grouped: set[nn.Module] = set()
    for module in model.modules():
        for group in filter(may_share, sibling_groups(module, kind)):
            grouped.update(group)
            yield group
        if type(module) is kind and module not in grouped and "forward" not in vars(module):
            yield [module]


def joined_bias(linears: Sequence[nn.Linear]) -> Tensor | None:
    return None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])


def projection_replacements(blocks: Sequence[nn.Module]) -> Iterator[Replacement]:
    """Merge each group whose weights the loader has read into one buffer."""
    modules = (module for block in blocks for module in block.modules())
    for linears in (group for module in modules for group in sibling_groups(module, nn.Linear)):
        if not all(_follows(second.weight, first.weight) for first, second in pairwise(linears)):
            continue
        sizes = [len(linear.weight) for linear in linears]
        first = linears[0].weight.detach()
        weight = first.as_strided((sum(sizes), first.shape[1]), first.stride())
        shared = SharedProduct(partial(_merged_product, weight, joined_bias(linears), sizes))
        inputs = random(TRIAL_TOKENS, weight.shape[1], like=weight)
        for index, linear in enumerate(linears):
            fused = partial(shared.forward, index)
            yield Replacement(linear, "forward", fused, partial(_trial, fused, linear, inputs), variant=linear)


def _merged_product(weight: Tensor, bias: Tensor | None, sizes: list[int], inputs: Tensor) -> Sequence[Tensor]:
    return F.linear(inputs, weight, bias).split_with_sizes(sizes, dim=-1)


def _trial(fused: partial[Tensor], linear: nn.Linear, inputs: Tensor) -> Pairs:
    """Both products are torch's own. What is tried is where each layer's weights lie, so every layer has its turn."""
    yield fused(inputs), linear.forward(inputs)


def _follows(second: Tensor, first: Tensor) -> bool:
    same_buffer = second.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
    return same_buffer and second.data_ptr() == first.data_ptr() + first.nbytes
