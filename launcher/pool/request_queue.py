"""Requests that wait for a replica, and the tracking down of a poison request: one that kills its workers."""

from collections import Counter, deque
from collections.abc import Collection, Iterable

from gpuplan.launcher.ipc.messages import Fault
from gpuplan.launcher.request import FailedResult, Request

DEATHS_TO_QUARANTINE = 2  # in company; one may be chance
DEATHS_TO_FAIL = 4  # so two more, alone


class RequestQueue:
    """First in, first out. A request that has seen workers die is quarantined: it runs alone, ahead of the others."""

    def __init__(self) -> None:
        self._ordinary: deque[Request] = deque()
        self._suspects: deque[Request] = deque()
        self._deaths: Counter[int] = Counter()  # by request id

    def __len__(self) -> int:
        return len(self._ordinary) + len(self._suspects)

    def add(self, requests: Iterable[Request]) -> None:
        self._ordinary.extend(requests)

    def cancel(self, ids: Collection[int]) -> None:
        self._ordinary = deque(request for request in self._ordinary if request.id not in ids)
        self._suspects = deque(request for request in self._suspects if request.id not in ids)
        self.forget(ids)

    def drain(self) -> list[int]:
        """Empty the queue, and return the ids that were in it."""
        ids = [request.id for request in (*self._suspects, *self._ordinary)]
        self.cancel(set(ids))
        return ids

    def forget(self, ids: Iterable[int]) -> None:
        """Drop the record of requests that have ended."""
        for id in ids:
            self._deaths.pop(id, None)

    def quarantined(self, in_flight: Collection[int]) -> int | None:
        """The id of the suspect, if that is all that a replica has in flight."""
        if len(in_flight) != 1:
            return None
        (id,) = in_flight
        return id if self._deaths[id] >= DEATHS_TO_QUARANTINE else None

    def take(self, wanted: int, in_flight: Collection[int], takes_suspects: bool) -> list[Request]:
        """The next requests for a replica. Suspects go only to the soundest, so that a bad card cannot fail them."""
        if self.quarantined(in_flight) is not None:
            return []
        if self._suspects and takes_suspects:
            return [] if in_flight else [self._suspects.popleft()]
        return [self._ordinary.popleft() for _ in range(min(wanted, len(self._ordinary)))]

    def requeue(self, requests: Collection[Request], fault: Fault | None) -> list[FailedResult]:
        """Put a dead replica's requests back in front. `fault` counts against them; returns those that now fail."""
        failed = []
        for request in reversed(list(requests)):
            if fault:
                self._deaths[request.id] += 1
            if fault and self._deaths[request.id] >= DEATHS_TO_FAIL:
                failed.append(FailedResult(request.id, _poison_error(request, fault)))
                del self._deaths[request.id]
            elif self._deaths[request.id] >= DEATHS_TO_QUARANTINE:
                self._suspects.appendleft(request)
            else:
                self._ordinary.appendleft(request)
        return failed


def _poison_error(request: Request, fault: Fault) -> str:
    size = f"{request.num_prompt_tokens} prompt tokens, up to {request.max_new_tokens} new"
    if fault.kind == "memory":
        return f"this row ({size}) does not fit in memory even alone: {fault.message}"
    return f"this row ({size}) stops its worker each time, even alone: {fault.message}"
