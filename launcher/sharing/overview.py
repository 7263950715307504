"""What `inspect` and the dashboard show of the board."""

from dataclasses import asdict, dataclass, field
from typing import Any

from gpuplan.launcher.sharing.board import Board
from gpuplan.launcher.sharing.ledger import read_ledgers
from gpuplan.launcher.sharing.queue import read_waiters
from gpuplan.planner.hardware.types import Hardware


@dataclass(frozen=True)
class ShownAsk:
    user: str
    pid: int
    since: float
    uuid: str
    size_bytes: int
    used_bytes: int


@dataclass(frozen=True)
class ShownWaiter:
    user: str
    pid: int
    since: float
    needs_bytes: tuple[int, ...]


@dataclass(frozen=True)
class Sharing:
    askable_bytes: dict[str, int] = field(default_factory=dict)  # by UUID
    asks: tuple[ShownAsk, ...] = ()
    queue: tuple[ShownWaiter, ...] = ()

    def added_to(self, machine: dict[str, Any]) -> dict[str, Any]:
        """A machine's JSON, with this in it."""
        devices = [device | {"askable_bytes": self.askable_bytes[device["uuid"]]} for device in machine["devices"]]
        waiters = [asdict(waiter) | {"needs_bytes": list(waiter.needs_bytes)} for waiter in self.queue]
        return machine | {"devices": devices, "asks": list(map(asdict, self.asks)), "queue": waiters}


def read_sharing(hardware: Hardware) -> Sharing:
    board = Board()
    ledgers = read_ledgers(board, hardware.devices)
    asks = (ask for ledger in ledgers for ask in ledger.asks)
    return Sharing(
        askable_bytes={one.device.uuid: 0 if one.device.closed else max(0, one.askable_bytes) for one in ledgers},
        asks=tuple(
            ShownAsk(a.user, a.pid, a.entry.since, a.entry.device, a.entry.size_bytes, a.entry.used_bytes) for a in asks
        ),
        queue=tuple(ShownWaiter(w.user, w.pid, w.entry.since, w.entry.needs_bytes) for w in read_waiters(board)),
    )
