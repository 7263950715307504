"""Requests that wait for a replica: who gets which, and tracking down a poison request, which kills its workers."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from itertools import islice

from gpuplan.job.decoding.answer_format import shared_length
from gpuplan.launcher.ipc.messages import Fault
from gpuplan.launcher.request import FailedResult, Request, WholeRequest
from gpuplan.planner.plan import Plan

DEATHS_TO_QUARANTINE = 2  # in company; one may be chance
DEATHS_TO_FAIL = 4  # so two more, alone
MIN_GROUP_SHARE = 0.25  # of a prompt: requests that share less are not worth keeping together
MIN_EXTRA_REQUESTS = 8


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

    def take(self, wanted: int, in_flight: Collection[int], takes_suspects: bool, max_extra: int = 0) -> list[Request]:
        """The next requests for a replica. Suspects go only to the soundest, so that a bad card cannot fail them."""
        if self.quarantined(in_flight) is not None:
            return []
        if self._suspects and takes_suspects:
            return [] if in_flight else [self._suspects.popleft()]
        return take_whole_groups(self._ordinary, wanted, max_extra)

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


def max_extra_requests(plan: Plan, num_takers: int) -> int:
    """How many requests a replica or node may get beyond those it asked for. At the end, the others wait that long."""
    if num_takers < 2 or not plan.backend.prefix_caching:
        return 0
    return max(MIN_EXTRA_REQUESTS, plan.batch.sequences)


def take_whole_groups(queue: deque[Request], wanted: int, max_extra: int) -> list[Request]:
    """Take `wanted` requests, and up to `max_extra` more if that keeps those with a shared prefix on one replica.

    A prefix that goes on for longer than that is divided among replicas, and each computes it once.
    """
    count = min(wanted, len(queue))
    if count and max_extra:
        window = islice(queue, count - 1, count + max_extra + 1)
        count += _rest_of_group([request.cache_key for request in window if not isinstance(request, WholeRequest)])
    return [queue.popleft() for _ in range(count)]


def _rest_of_group(prompts: list[tuple[int, ...]]) -> int:
    """How many prompts after the first belong to its group. 0 if the group does not end among these."""
    if len(prompts) < 2:
        return 0
    first = prompts[0]
    # A group has ended where a cut would lose much less than one made straight after the first prompt.
    length = shared_length(prompts[:2]) - int(MIN_GROUP_SHARE * len(first))
    prefix = first[: max(0, length)]
    if prompts[-1][: len(prefix)] == prefix:
        return 0
    return next(i for i, prompt in enumerate(prompts[1:]) if prompt[: len(prefix)] != prefix)


def _poison_error(request: Request, fault: Fault) -> str:
    size = f"{request.num_prompt_tokens} prompt tokens, up to {request.max_new_tokens} new"
    if fault.kind == "memory":
        return f"this row ({size}) does not fit in memory even alone: {fault.message}"
    return f"this row ({size}) stops its worker each time, even alone: {fault.message}"
