"""Packed linear layers whose matrices widen in one kernel."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fusion.replacement import Replacement
from gpuplan.launcher.engine.kernels.packed import fused_widen
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.engine.packed.matrix import widened_pieces


def widen_replacements(model: nn.Module) -> Iterator[Replacement]:
    for module in model.modules():
        if isinstance(module, PackedLinear):
            yield Replacement(module, "widen", fused_widen, partial(_trial, module), variant=module.matrix.layout)


def _trial(linear: PackedLinear) -> Pairs:
    """Compare every weight. The reference comes in pieces, since the plan has room for one wide matrix only."""
    ours = fenced(fused_widen, linear.matrix, linear.dtype)
    for rows, piece in widened_pieces(linear.matrix):
        yield ours[rows], piece.to(linear.dtype)
