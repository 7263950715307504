"""Requests that wait for a replica, and the tracking down of one that kills workers."""

from collections import Counter, deque
from collections.abc import Collection, Iterable

from gpuplan.launcher.ipc.messages import Fault
from gpuplan.launcher.request import Request, Result

DEATHS_TO_ISOLATE = 2  # in company; one may be chance
DEATHS_TO_FAIL = 4  # so two more, alone


class RequestQueue:
    def __init__(self) -> None:
        self._ordinary: deque[Request] = deque()
        self._suspects: deque[Request] = deque()
        self._deaths: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._ordinary) + len(self._suspects)

    def add(self, requests: Iterable[Request]) -> None:
        self._ordinary.extend(requests)

    def cancel(self, ids: Collection[int]) -> None:
        self._ordinary = deque(request for request in self._ordinary if request.id not in ids)
        self._suspects = deque(request for request in self._suspects if request.id not in ids)
        self.forget(ids)

    def drain(self) -> list[int]:
        ids = [request.id for request in (*self._suspects, *self._ordinary)]
        self.cancel(set(ids))
        return ids

    def forget(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._deaths.pop(id, None)

    def isolating(self, held: Collection[int]) -> bool:
        return len(held) == 1 and self._deaths[next(iter(held))] >= DEATHS_TO_ISOLATE

    def take(self, wanted: int, held: Collection[int], trusted: bool) -> list[Request]:
        """A suspect runs alone, and on a `trusted` replica, so that a bad card cannot convict it."""
        if self.isolating(held):
            return []
        if self._suspects and trusted:
            return [] if held else [self._suspects.popleft()]
        return [self._ordinary.popleft() for _ in range(min(wanted, len(self._ordinary)))]

    def give_back(self, requests: Collection[Request], fault: Fault | None) -> list[Result]:
        """After their replica's death, which `fault` may blame on them. Returns those that now fail."""
        failed = []
        for request in reversed(list(requests)):
            self._deaths[request.id] += fault is not None
            if fault and self._deaths[request.id] >= DEATHS_TO_FAIL:
                failed.append(Result(request.id, (), "error", _verdict(request, fault)))
                del self._deaths[request.id]
            elif self._deaths[request.id] >= DEATHS_TO_ISOLATE:
                self._suspects.appendleft(request)
            else:
                self._ordinary.appendleft(request)
        return failed


def _verdict(request: Request, fault: Fault) -> str:
    size = f"{len(request.prompt)} prompt tokens, up to {request.max_new_tokens} new"
    if fault.kind == "memory":
        return f"this row ({size}) does not fit in memory even alone: {fault.message}"
    return f"this row ({size}) stops its worker each time, even alone: {fault.message}"
