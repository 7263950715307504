"""Catch a kernel that writes past its output or leaves part of it unwritten, which comparing results could miss."""

import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FILL = 16384  # every dtype that a kernel writes holds it exactly, and no right result is near it
FENCE_ROWS = 64  # the most by which a tile is padded
MAX_FENCE_ELEMENTS = 2**20
_TOO_NARROW = (torch.uint8, torch.int8)  # for the fill

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class StrayWrite(Exception):
    """A kernel has written where it must not."""


class _Fences(TorchFunctionMode):
    """Fills each tensor from `new_empty`, by which the kernels get their outputs, and puts a fence behind it.

    Unfilled, an output could be a block that the allocator has just taken back from the reference's right result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fences: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not Tensor.new_empty or kwargs.get("dtype", args[0].dtype) in _TOO_NARROW:
            return func(*args, **kwargs)
        like, size = args
        shape = (size,) if isinstance(size, int) else tuple(size)
        numel = math.prod(shape)
        fence_numel = min(FENCE_ROWS * numel, MAX_FENCE_ELEMENTS)
        block = like.new_full((numel + fence_numel,), FILL, **kwargs)
        self.fences.append(block[numel:])
        return block[:numel].view(shape)


def fenced(launch: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call a function that launches kernels. Raises `StrayWrite` if one of them wrote beyond the end of its output."""
    with _Fences() as mode:
        result = launch(*args, **kwargs)
    if any(bool((fence != FILL).any()) for fence in mode.fences):
        raise StrayWrite("it writes beyond the end of its output")
    return result
