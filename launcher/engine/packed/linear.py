"""A linear layer whose matrix stays packed. Without a fast path, it is widened for each product and freed again."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.packed.matrix import PackedMatrix, merge, widen

Widen = Callable[[PackedMatrix, torch.dtype], Tensor]
FP8_GROUP_SIZE = 128  # of a token's activations, which share a scale
FP8_MAX = 448.0
MIN_FP8_SCALE = 1e-30


class PackedLinear(nn.Linear):
    """An `nn.Linear` to everything that reads its `weight`, as its own forward and peft's adapters do."""

    matrix: PackedMatrix
    merged: PackedMatrix | None  # of which `matrix` is a view, with the layers that read the same input
    has_fp8_inputs: bool
    dtype: torch.dtype
    widen: Widen

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.widen(self.matrix, self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.has_fp8_inputs:
            inputs = rounded_to_fp8(inputs).to(inputs.dtype)
        return F.linear(inputs, self.weight, self.bias)


def pack_linear(linear: Any, matrix: PackedMatrix, has_fp8_inputs: bool = False) -> None:
    """Turn an `nn.Linear`, or GPT-2's `Conv1D`, into a `PackedLinear` where it is. Its bias and its hooks stay."""
    _, out_features, in_features = matrix.shape
    vars(linear).update(matrix=matrix, merged=None, has_fp8_inputs=has_fp8_inputs, widen=widen)
    vars(linear).update(dtype=linear.weight.dtype, in_features=in_features, out_features=out_features)
    del linear.weight
    linear.__class__ = PackedLinear
    if hasattr(linear, "_old_forward"):  # accelerate has wrapped the forward of its old class
        linear._old_forward = partial(PackedLinear.forward, linear)


def merge_linears(linears: Sequence[PackedLinear]) -> None:
    """Move the layers' matrices into one, if they are packed alike, so that one product can serve them all."""
    merged = merge([linear.matrix for linear in linears])
    if merged is None:
        return
    for linear, stop in zip(linears, accumulate(linear.matrix.shape[1] for linear in linears), strict=True):
        linear.matrix = merged.rows(stop - linear.matrix.shape[1], stop)
        linear.merged = merged


def rounded_to_fp8(inputs: Tensor) -> Tensor:
    """The float32 values that an FP8 product takes these activations for.

    Each token's are scaled in groups, by their largest. That is DeepSeek's scheme, and is finer than the others that
    checkpoints declare, a scale for each token or a calibrated one. So it stands for those too.
    """
    columns = inputs.shape[-1]
    groups = F.pad(inputs, (0, -columns % FP8_GROUP_SIZE)).unflatten(-1, (-1, FP8_GROUP_SIZE))
    scales = (groups.abs().amax(-1, keepdim=True).float() * (1 / FP8_MAX)).clamp_(min=MIN_FP8_SCALE)
    return (groups / scales).to(torch.float8_e4m3fn).float().mul_(scales).flatten(-2)[..., :columns]
