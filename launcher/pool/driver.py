"""The one way to drive a pool: take requests from a source, poll, and hand each result back to it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Generic, TypeVar

from gpuplan.launcher.pool.interface import Demand, WorkerPool
from gpuplan.launcher.request import Partial, Request, Result

POLL_SECONDS = 0.2
Tag = TypeVar("Tag")


class RequestSource(ABC, Generic[Tag]):
    """Has work for a pool, and takes its results. Each request goes in with a tag, which comes back with its result."""

    @property
    @abstractmethod
    def finished(self) -> bool:
        """True once the driver should stop: all is done, or the run has been told to stop."""

    @abstractmethod
    def next_requests(self, room: int) -> Iterable[tuple[Request, Tag]]:
        """New requests, with ids that are not in flight. `room` is how many would keep the workers busy."""

    @abstractmethod
    def handle_result(self, result: Result, tag: Tag) -> None: ...

    @property
    def demand(self) -> Demand:
        return Demand()

    @property
    def poll_seconds(self) -> float:
        """The longest that the driver may wait for the pool before it calls again."""
        return POLL_SECONDS

    def next_aborts(self) -> Collection[int]:
        """The ids of requests whose results are no longer wanted."""
        return ()

    def handle_partial(self, partial: Partial) -> None:
        """Take more tokens of a request that asked for streaming."""

    def after_poll(self, pool: WorkerPool) -> None:
        """Do what is due between two polls, such as saving results and showing progress."""


class PoolDriver(Generic[Tag]):
    """Runs a source's requests on a pool, on the thread that owns the pool. It holds the tags of those in flight."""

    def __init__(self, pool: WorkerPool, source: RequestSource[Tag]) -> None:
        self.pool = pool
        self.source = source
        self._tags: dict[int, Tag] = {}

    def run(self) -> None:
        """Go on until the source has finished. The pool stays open."""
        while not self.source.finished:
            self._step()

    def close(self) -> None:
        """Close the pool. The source still gets what finishes meanwhile."""
        self._deliver(self.pool.close())

    def _step(self) -> None:
        pool, source = self.pool, self.source
        pool.set_demand(source.demand)
        tagged = list(source.next_requests(pool.room()))
        self._tags.update((request.id, tag) for request, tag in tagged)
        pool.submit([request for request, _ in tagged])
        if aborted := source.next_aborts():
            pool.abort(aborted)
            for id in aborted:
                self._tags.pop(id, None)
        if not source.finished:
            self._deliver(pool.poll(source.poll_seconds))
        source.after_poll(pool)

    def _deliver(self, outputs: Iterable[Partial | Result]) -> None:
        for output in outputs:
            if output.id not in self._tags:  # aborted
                continue
            if isinstance(output, Partial):
                self.source.handle_partial(output)
            else:
                self.source.handle_result(output, self._tags.pop(output.id))


class _FixedRequests(RequestSource[None]):
    def __init__(self, requests: Collection[Request]) -> None:
        self.unsent = list(requests)
        self.total = len(requests)
        self.results: list[Result] = []

    @property
    def finished(self) -> bool:
        return len(self.results) == self.total

    def next_requests(self, room: int) -> list[tuple[Request, None]]:
        tagged = [(request, None) for request in self.unsent]
        self.unsent.clear()
        return tagged

    def handle_result(self, result: Result, tag: None) -> None:
        self.results.append(result)


def answer_all(pool: WorkerPool, requests: Collection[Request]) -> list[Result]:
    """Run these requests on a pool that has no others, and return their results in the order of their ids."""
    source = _FixedRequests(requests)
    PoolDriver(pool, source).run()
    return sorted(source.results, key=lambda result: result.id)


def wait_until_loaded(pool: WorkerPool, at_least_seconds: float = 0.0) -> None:
    """Poll an idle pool until every worker has loaded. Waiting a little longer lets their last heartbeats in."""
    deadline = time.monotonic() + at_least_seconds
    while time.monotonic() < deadline or not _all_loaded(pool):
        pool.poll(0.05)


def _all_loaded(pool: WorkerPool) -> bool:
    statuses = pool.statuses()
    return bool(statuses) and all(status.state != "loading" for status in statuses)
