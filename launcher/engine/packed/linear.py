"""A linear layer whose matrix is widened for each product, and freed again."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widen

Widen = Callable[[PackedMatrix, torch.dtype], Tensor]


class PackedLinear(nn.Linear):
    """An `nn.Linear` to everything that reads its `weight`, as its own forward and peft's adapters do."""

    matrix: PackedMatrix
    dtype: torch.dtype
    widen: Widen

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.widen(self.matrix, self.dtype)


def pack_linear(linear: nn.Linear, matrix: PackedMatrix) -> None:
    """Turn a layer into a `PackedLinear` where it is, so that its bias and its hooks stay."""
    vars(linear).update(matrix=matrix, dtype=linear.weight.dtype, widen=widen)
    del linear.weight
    linear.__class__ = PackedLinear
