"""Copies from card to card within one process, which is how accelerate moves a spread model's activations.

On some machines such a copy reports success and delivers other numbers. The same copy through host memory is exact.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpuplan.launcher.engine.distributed.communicator import PATTERN_SIZES, expect_pattern, pattern

# Each takes the source tensor first, and returns it on the device that the other arguments name.
_MOVES = (Tensor.to, Tensor.cuda, Tensor.type_as)


class CopiesThroughHost(TorchFunctionMode):
    """While this is entered, the thread's copies between two cards go by way of host memory."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _MOVES and args[0].is_cuda:
            source, *others = args
            target = function(source.new_empty(0), *others, **kwargs)  # lets torch read the arguments
            if _on_two_cards(source, target):
                return function(source.cpu(), *others, **kwargs)
        elif function is Tensor.copy_ and _on_two_cards(args[1], args[0]):
            return function(args[0], args[1].cpu(), *args[2:], **kwargs)
        return function(*args, **kwargs)


def check_copy(source: torch.device, target: torch.device, through_host: bool = False) -> None:
    """Copy a test pattern from one card to the other. Raises `LinkFault` if it arrives changed."""
    for size in PATTERN_SIZES:
        # A pattern of its own for each direction, so that what an earlier test left in memory cannot pass.
        sent = pattern(size, seed=hash((source.index or 0, target.index or 0)))
        with CopiesThroughHost() if through_host else nullcontext():
            arrived = sent.to(source).to(target)
        expect_pattern(arrived, sent, "copy between cards")


def _on_two_cards(source: Tensor, target: Tensor) -> bool:
    return source.is_cuda and target.is_cuda and source.device != target.device
