"""One matrix product for the projections that read the same input: query, key and value, or gate and up."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, random

GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class MergedLinears:
    """Owns the weights of several linear layers, as one matrix. Each layer keeps a view of its rows.

    The first of them to be called computes every one's output. The others take theirs, if their input is the same.
    """

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self.sizes = [len(linear.weight) for linear in linears]
        self.weight = torch.cat([linear.weight for linear in linears])
        self.bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        for linear, rows in zip(linears, self.weight.split(self.sizes), strict=True):
            linear.weight = nn.Parameter(rows, requires_grad=False)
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


def projection_replacements(blocks: Sequence[nn.Module], spare_bytes: int) -> Iterator[Replacement]:
    """Merge the weights as it goes. A group is held twice for a moment, so one over `spare_bytes` is left alone."""
    for linears in _groups(blocks):
        if sum(linear.weight.nbytes for linear in linears) > spare_bytes:
            continue
        inputs = random(TRIAL_TOKENS, linears[0].weight.shape[1], like=linears[0].weight)
        expected = [linear.forward(inputs) for linear in linears]
        merged = MergedLinears(linears)
        for index, linear in enumerate(linears):
            fused = partial(merged.forward, index)
            yield Replacement(linear, "forward", fused, partial(_trial, fused, inputs, expected[index]))


def _trial(fused: partial[Tensor], inputs: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    return fused(inputs), expected


def _groups(blocks: Sequence[nn.Module]) -> Iterator[list[nn.Linear]]:
    """Groups of plain `nn.Linear`: not quantized, offloaded or wrapped by an adapter. All or none have a bias."""
    for module in (module for block in blocks for module in block.modules()):
        for names in GROUPS:
            members = (getattr(module, name, None) for name in names)
            linears = [member for member in members if type(member) is nn.Linear and "forward" not in vars(member)]
            if len(linears) == len(names) and len({linear.bias is None for linear in linears}) == 1:
                yield linears
