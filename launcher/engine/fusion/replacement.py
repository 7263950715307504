"""A fused function that is ready to take the place of one of a model's own."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs

TRIAL_TOKENS = 5


@dataclass(frozen=True)
class Replacement:
    owner: Any  # a torch module, or the Python module that holds a function
    attribute: str
    fused: Callable[..., Any]
    trial: Callable[[], Pairs]  # on the device, on random inputs
    variant: Hashable  # of several that are equal in this, and so run the same binary, only one is tried

    def apply(self) -> None:
        setattr(self.owner, self.attribute, self.fused)


class Pointwise(Protocol):
    """The kernels round a layer's products. `kernels/pointwise.py` and `cpu_kernels/pointwise.py` have them."""

    def rms_norm(
        self, inputs: Tensor, gate: Tensor | None = None, *, weight: Tensor, eps: float, weight_offset: float
    ) -> Tensor: ...

    def rope(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, shared_angles: bool = False
    ) -> tuple[Tensor, Tensor]: ...

    def gated_activation(self, gate: Tensor, up: Tensor, activation: str) -> Tensor: ...


def plain_modules(blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The blocks' modules that still have their class's forward. accelerate and tensor parallelism replace some."""
    for block in blocks:
        yield from (module for module in block.modules() if "forward" not in vars(module))


def random(*size: int, like: Tensor | None = None, seed: int = 0) -> Tensor:
    """Normal variates, with the device and dtype of `like`. The default is float32 on the CPU."""
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return values if like is None else values.to(like)


def is_same(ours: Tensor, theirs: Tensor) -> bool:
    """True if two float32 results differ by no more than rounding."""
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def stand_in(module: nn.Module, **members: Any) -> nn.Module:
    """A module of the same class and settings, with these parameters and submodules in place of its own."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    vars(copy).update({name: value for name, value in vars(module).items() if not name.startswith("_")})
    for name, member in (dict(module.named_children()) | members).items():
        setattr(copy, name, member)
    return copy
