"""What a pool offers to its driver. `Pool` is one machine's, and `RayPool` a cluster's."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from gpuplan.launcher.ipc.events import WorkerStatus
from gpuplan.launcher.request import Partial, Request, Result
from gpuplan.planner.plan import Placement, Plan


@dataclass(frozen=True)
class Demand:
    """What a pool is told of the work that lies beyond its queue."""

    paused: bool = False  # start no further request; those under way finish
    rows_left: int | None = None  # None: a long job. It sizes later plans, and decides if a new replica repays its load
    is_last: bool = False  # no work follows those rows, so a replica that has none of them may exit


class WorkerPool(Protocol):
    """Replicas of one model behind one queue. Each request gets one result, however many workers die."""

    plan: Plan
    peaks: dict[str, tuple[Placement, int]]  # each device's measured peak, complete once the pool is closed

    @property
    def ready(self) -> bool:
        """True while at least one replica takes requests."""

    @property
    def new_tokens(self) -> int:
        """Tokens generated so far, those of unfinished answers included."""

    def room(self) -> int:
        """How many requests to submit now, so that no replica waits for its next ones."""

    def statuses(self) -> tuple[WorkerStatus, ...]: ...

    def set_demand(self, demand: Demand) -> None: ...

    def submit(self, requests: Iterable[Request]) -> None: ...

    def abort(self, ids: Collection[int]) -> None:
        """Drop these requests. They get no result."""

    def poll(self, timeout_seconds: float) -> list[Partial | Result]:
        """Do the pool's work, and return what has come back. It waits only if nothing has."""

    def close(self) -> list[Partial | Result]:
        """Stop the workers, and return what came back meanwhile."""
