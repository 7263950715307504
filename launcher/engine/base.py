"""What a worker needs of an engine, and how an engine backs off when memory runs out."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from gpuplan.errors import first_line
from gpuplan.launcher.engine.decoding.decode_state import DecodeState
from gpuplan.launcher.engine.faults import is_out_of_memory
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import GenerateRequest, Partial, Request, Result
from gpuplan.planner.cost.step_log import StepLog
from gpuplan.planner.plan import BatchLimits

logger = logging.getLogger(__name__)

MIN_STEP_TOKENS = 16
GROW_AFTER_SECONDS = 5.0  # doubled each time that growing proves too much

RequestKind = TypeVar("RequestKind", bound=Request)


class Engine(ABC, Generic[RequestKind]):
    """Runs one replica's requests, on the main thread of its driver rank.

    It owns each request from `add_request` until its one result, or `abort`. Running out of memory loses none: each
    level of `oom_backoff` halves the planned limits, and they grow back in time.
    """

    warm_up_request: Request = GenerateRequest(-1, (0,) * 4, 2)
    can_retry = True  # a step that ran out of memory

    def __init__(self, planned: BatchLimits, report: Callable[[Resized], None], oom_backoff: int = 0) -> None:
        self.planned = planned
        self.report = report
        self.oom_backoff = oom_backoff
        self.num_generated_tokens = 0
        self.step_log = StepLog()
        self.states: dict[int, DecodeState] = {}  # by request id
        self._grow_after_seconds = GROW_AFTER_SECONDS
        self._grow_at = time.monotonic() + self._grow_after_seconds
        self._grew = False
        self._just_resized = False

    @property
    def limits(self) -> BatchLimits:
        """The planned limits, less the backoff."""
        return BatchLimits(
            sequences=max(1, self.planned.sequences >> self.oom_backoff),
            kv_tokens=max(MIN_STEP_TOKENS, self.planned.kv_tokens >> self.oom_backoff),
            step_tokens=max(MIN_STEP_TOKENS, self.planned.step_tokens >> self.oom_backoff),
            extra_sequences=0 if self.oom_backoff else self.planned.extra_sequences,
        )

    @property
    def has_steps_in_flight(self) -> bool:
        """True while a step that has been begun still needs the KV cache."""
        return False

    def step_with_backoff(
        self, check_memory: Callable[[], None] = lambda: None, raise_budget: Callable[[], bool] = lambda: False
    ) -> list[Result]:
        """Run one step, and keep the requests if memory runs out.

        It first asks `raise_budget` for more. If there is none it halves the limits, and with none to halve it raises.
        """
        try:
            if self.oom_backoff and time.monotonic() >= self._grow_at:
                self._grew = True
                self._set_backoff(self.oom_backoff - 1, None)
            if not self._just_resized:  # the old batch's memory goes with the next step
                check_memory()
            self._just_resized = False
            return self.step()
        except Exception as error:
            if not is_out_of_memory(error) or not self.can_retry:
                raise
            if raise_budget():
                self.reset_cache()  # the failed step may have left it half written
                return []
            if self.limits.sequences == 1 and self.limits.step_tokens == MIN_STEP_TOKENS:
                raise
            cause = first_line(error)
        if self._grew:
            self._grow_after_seconds *= 2
        self._grew = False
        self._set_backoff(self.oom_backoff + 1, cause)  # after the handler, whose traceback holds the step's tensors
        return []

    def partials(self) -> list[Partial]:
        """What the streamed answers have gained since the last call."""
        return [partial for state in self.states.values() if (partial := state.partial())]

    def rebatch(self, planned: BatchLimits) -> None:
        if planned != self.planned:
            self.planned = planned
            self.reset_cache()

    def _set_backoff(self, oom_backoff: int, cause: str | None) -> None:
        before = self.limits.sequences
        self.oom_backoff = oom_backoff
        self._grow_at = time.monotonic() + self._grow_after_seconds
        self._just_resized = True
        self.reset_cache()
        logger.debug("OOM backoff %d: %s (%s)", oom_backoff, self.limits, cause or "growing back")
        self.report(Resized(before, self.limits.sequences, cause))

    @abstractmethod
    def add_request(self, request: RequestKind) -> None: ...

    @abstractmethod
    def abort(self, ids: Collection[int]) -> None:
        """Drop these requests, with no result. Unknown ids are ignored."""

    @abstractmethod
    def step(self) -> list[Result]:
        """Do some work, and return the results of the requests that it finished."""

    @abstractmethod
    def reset_cache(self) -> None:
        """Go on from an empty KV cache, of the size that `limits` now gives."""

    @abstractmethod
    def num_unfinished(self) -> int: ...

    @abstractmethod
    def num_wanted(self) -> int:
        """How many more requests it has room for."""

    @abstractmethod
    def usage(self) -> tuple[int, float]:
        """Sequences running, and the share of the KV cache in use."""
