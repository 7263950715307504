"""What is posted on the board. Anyone may have written an entry, so each is validated, and holds no free text."""

from dataclasses import astuple, dataclass, replace
from typing import ClassVar, Literal

MAX_NUMBER = 2**50


def _check_range(*numbers: float) -> None:
    if not all(0 <= number <= MAX_NUMBER for number in numbers):
        raise ValueError("a size or a time is out of range")


@dataclass(frozen=True)
class Claims:
    """Memory that a run has planned for and not yet taken. Its file holds only the mapping, which is version 1."""

    suffix: ClassVar[str] = ".claim"

    bytes_by_key: dict[str, int]  # by a card's UUID, or under `host`

    def __post_init__(self) -> None:
        _check_range(*self.bytes_by_key.values())


@dataclass(frozen=True, kw_only=True)
class Ask:
    """Memory on one device that is to be kept for a user of `gpuplan ask`."""

    suffix: ClassVar[str] = ".ask"

    version: Literal[1] = 1
    since: float  # seconds since the epoch
    device: str  # its UUID
    size_bytes: int
    used_bytes: int = 0  # by the asker's command, so far
    is_met: bool = False  # the runs have made room

    def __post_init__(self) -> None:
        _check_range(self.since, self.size_bytes, self.used_bytes)

    @property
    def unused_bytes(self) -> int:
        return max(0, self.size_bytes - self.used_bytes)


@dataclass(frozen=True, kw_only=True)
class Holding:
    """A replica's memory on one device, and how far it can give way."""

    used_bytes: int
    budget_bytes: int  # what it may use now
    full_bytes: int  # what it would use if nobody asked
    floor_bytes: int  # with the smallest KV cache
    can_leave: bool

    def __post_init__(self) -> None:
        _check_range(*astuple(self))

    @property
    def least_bytes(self) -> int:
        return 0 if self.can_leave else self.floor_bytes

    @property
    def unused_bytes(self) -> int:
        return max(0, self.budget_bytes - self.used_bytes)

    def fixed(self) -> "Holding":
        """The same, of a run that gives nothing."""
        return replace(self, full_bytes=self.budget_bytes, floor_bytes=self.budget_bytes, can_leave=False)


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What one pool holds."""

    suffix: ClassVar[str] = ".offer"

    version: Literal[1] = 1
    since: float
    holdings: dict[str, Holding]  # by UUID

    def __post_init__(self) -> None:
        _check_range(self.since)


@dataclass(frozen=True, kw_only=True)
class Waiter:
    """A run that waits for memory."""

    suffix: ClassVar[str] = ".wait"

    version: Literal[1] = 1
    since: float
    devices: tuple[str, ...]  # the UUIDs of those that it may use
    needs_bytes: tuple[int, ...]  # on as many of them
    idle_only: bool = False

    def __post_init__(self) -> None:
        _check_range(self.since, *self.needs_bytes)
