"""Packed linear layers whose matrices widen in one kernel."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fusion.replacement import Replacement
from gpuplan.launcher.engine.packed.linear import PackedLinear, Widen
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widened_pieces


def widen_replacements(
    model: nn.Module, kernel: Widen, takes: Callable[[PackedMatrix], bool] = lambda _: True
) -> Iterator[Replacement]:
    for module in model.modules():
        if isinstance(module, PackedLinear) and takes(module.matrix):
            yield Replacement(module, "widen", kernel, partial(_trial, kernel, module), variant=module.matrix.layout)


def _trial(kernel: Widen, linear: PackedLinear) -> Pairs:
    """Compare every weight. The reference comes in pieces, since the plan has room for one wide matrix only."""
    ours = fenced(kernel, linear.matrix, linear.dtype)
    for rows, piece in widened_pieces(linear.matrix):
        yield ours[rows], piece.to(linear.dtype)
