"""What a worker needs of an engine, and how an engine gives way when memory runs out."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

import torch

from gpuplan.errors import first_line
from gpuplan.launcher.engine.decoding import DecodeState
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import GenerateRequest, Partial, Request, Result
from gpuplan.planner.plan import BatchLimits

MIN_STEP_TOKENS = 16
GROW_AFTER_SECONDS = 5.0  # doubled each time that growing proves too much

_OUT_OF_MEMORY = re.compile(
    r"out of memory"  # torch's allocator, the CUDA runtime and driver, NCCL's log line
    r"|CUBLAS_STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_ALLOC_FAILED"
    r"|Failed to CUDA (calloc|malloc)"  # NCCL
    r"|can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc"
    r"|could not (create|execute) a primitive$",  # all that oneDNN says when it cannot map memory
    re.IGNORECASE | re.MULTILINE,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


RequestKind = TypeVar("RequestKind", bound=Request)


class Engine(ABC, Generic[RequestKind]):
    warm_up_request: Request = GenerateRequest(-1, (0,) * 4, 2)

    def __init__(self, planned: BatchLimits, report: Callable[[Resized], None], oom_backoff: int = 0) -> None:
        self.planned, self.report, self.oom_backoff = planned, report, oom_backoff
        self.new_tokens = 0
        self.writers: dict[int, DecodeState] = {}
        self._patience_seconds = GROW_AFTER_SECONDS
        self._grow_at = time.monotonic() + self._patience_seconds
        self._grew = self._just_resized = False

    @property
    def batch(self) -> BatchLimits:
        return BatchLimits(
            max(1, self.planned.sequences >> self.oom_backoff),
            max(MIN_STEP_TOKENS, self.planned.kv_tokens >> self.oom_backoff),
            max(MIN_STEP_TOKENS, self.planned.step_tokens >> self.oom_backoff),
        )

    def advance(
        self, check_memory: Callable[[], None] = lambda: None, raise_budget: Callable[[], bool] = lambda: False
    ) -> list[Result]:
        """Run one step, and keep the rows if memory runs out.

        It first asks `raise_budget` for more. If there is none it halves the batch, and with none to halve it raises.
        """
        try:
            if self.oom_backoff and time.monotonic() >= self._grow_at:
                self._grew = True
                self._resize(-1, None)
            if not self._just_resized:  # the old batch's memory goes with the next step
                check_memory()
            self._just_resized = False
            return self.step()
        except Exception as error:
            if not is_out_of_memory(error) or not self.can_retry:
                raise
            if raise_budget():
                self.resized()  # the failed step may have left the cache half written
                return []
            if self.batch.sequences == 1 and self.batch.step_tokens == MIN_STEP_TOKENS:
                raise
            cause = first_line(error)
        self._patience_seconds *= 2 if self._grew else 1
        self._grew = False
        self._resize(+1, cause)  # after the handler, whose traceback holds the step's tensors
        return []

    def partials(self) -> list[Partial]:
        return [partial for writer in self.writers.values() if (partial := writer.partial())]

    def rebatch(self, planned: BatchLimits) -> None:
        if planned != self.planned:
            self.planned = planned
            self.resized()

    def _resize(self, oom_backoff: int, cause: str | None) -> None:
        before = self.batch.sequences
        self.oom_backoff += oom_backoff
        self._grow_at = time.monotonic() + self._patience_seconds
        self._just_resized = True
        self.resized()
        self.report(Resized(before, self.batch.sequences, cause))

    can_retry = True

    @abstractmethod
    def add(self, request: RequestKind) -> None: ...

    @abstractmethod
    def cancel(self, ids: Collection[int]) -> None: ...

    @abstractmethod
    def step(self) -> list[Result]: ...

    @abstractmethod
    def resized(self) -> None:
        """`batch` has changed."""

    @abstractmethod
    def held(self) -> int:
        """Requests that are not finished."""

    @abstractmethod
    def wanted(self) -> int:
        """How many more it has room for."""

    @abstractmethod
    def usage(self) -> tuple[int, float]:
        """Sequences running, and the share of the KV cache in use."""
