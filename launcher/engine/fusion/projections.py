"""One matrix product for the projections that read the same input: query, key and value, or gate and up."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, random

GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class MergedLinears:
    """Several linear layers whose weights lie one after another in memory, as one matrix.

    The first of them to be called computes every one's output. The others take theirs, if their input is the same.
    """

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self.sizes = [len(linear.weight) for linear in linears]
        first = linears[0].weight.detach()
        self.weight = first.as_strided((sum(self.sizes), first.shape[1]), first.stride())
        self.bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._outputs:
            self._inputs = inputs
            self._outputs = dict(enumerate(F.linear(inputs, self.weight, self.bias).split(self.sizes, dim=-1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._inputs = None
        return output


def projection_replacements(blocks: Sequence[nn.Module]) -> Iterator[Replacement]:
    """Merge each group whose weights the loader has read into one buffer."""
    for linears in _groups(blocks):
        if not all(_follows(second.weight, first.weight) for first, second in pairwise(linears)):
            continue
        merged = MergedLinears(linears)
        inputs = random(TRIAL_TOKENS, merged.weight.shape[1], like=merged.weight)
        for index, linear in enumerate(linears):
            fused = partial(merged.forward, index)
            yield Replacement(linear, "forward", fused, partial(_trial, fused, linear, inputs), variant=linear)


def _trial(fused: partial[Tensor], linear: nn.Linear, inputs: Tensor) -> Pairs:
    """Both products are torch's own. What is tried is where each layer's weights lie, so every layer has its turn."""
    yield fused(inputs), linear.forward(inputs)


def _follows(second: Tensor, first: Tensor) -> bool:
    same_buffer = second.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
    return same_buffer and second.data_ptr() == first.data_ptr() + first.nbytes


def _groups(blocks: Sequence[nn.Module]) -> Iterator[list[nn.Linear]]:
    """Groups of plain `nn.Linear`: not quantized, offloaded or wrapped by an adapter. All or none have a bias."""
    for module in (module for block in blocks for module in block.modules()):
        for names in GROUPS:
            members = (getattr(module, name, None) for name in names)
            linears = [member for member in members if type(member) is nn.Linear and "forward" not in vars(member)]
            if len(linears) == len(names) and len({linear.bias is None for linear in linears}) == 1:
                yield linears
