"""The weights that stay in host memory, and are copied to their device in every step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

PartKind = Literal["experts", "linear", "layer"]  # a layer's experts, its linear layers, or for accelerate all of it
KINDS: tuple[PartKind, ...] = ("experts", "linear", "layer")
NUM_BUFFERS = 2  # for each kind: one part is in use while the next arrives
MAX_CHOSEN_SHARE = 0.75  # of a layer's experts. Beyond it, waiting for the router costs more than copying them all


@dataclass(frozen=True)
class Part:
    """Some of one layer's weights, which are copied together."""

    layer: int
    kind: PartKind
    n_bytes: int

    @property
    def rank(self) -> tuple[int, str]:
        """Parts leave a device in this order, experts first.

        Layers go by their reversed bits, so that any number of them lie evenly, and the link is never long idle.
        There is one order for all replicas, so that their parts are mostly the same ones.
        """
        return KINDS.index(self.kind), f"{self.layer:016b}"[::-1]


@dataclass(frozen=True)
class Offload:
    """One device's parts. It is false if there are none."""

    parts: tuple[Part, ...] = ()  # by rank
    buffer_bytes: int = 0  # on the device, into which they are copied
    num_pinned: int = 0  # the first so many. The rest are pageable

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def pinned(self) -> tuple[Part, ...]:
        return self.parts[: self.num_pinned]

    @property
    def host_bytes(self) -> int:
        return sum(part.n_bytes for part in self.parts)

    @property
    def layers(self) -> set[int]:
        return {part.layer for part in self.parts}


NO_OFFLOAD = Offload()


def distinct_bytes(parts: Iterable[Part]) -> int:
    """The host memory that these take, where replicas share one copy."""
    return sum(part.n_bytes for part in set(parts))


def copies_chosen_experts(routed_share: float, num_tokens: float) -> bool:
    """True if a step is so small that it copies only its own experts. A token takes `routed_share` of them."""
    return bool(1 - (1 - routed_share) ** num_tokens < MAX_CHOSEN_SHARE)
