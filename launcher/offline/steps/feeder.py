"""Feed a table's open work items to a pool, and journal what comes back."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.job.output.answers import Answer
from gpuplan.launcher.frontend.deployments import JobModel
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS
from gpuplan.launcher.offline.feeding.answer_writer import AnswerWriter
from gpuplan.launcher.offline.feeding.front_ends import FrontEnds, OpenItem
from gpuplan.launcher.offline.steps.base import RunContext
from gpuplan.launcher.offline.steps.trackers import RowTracker
from gpuplan.launcher.offline.storage import resume
from gpuplan.launcher.offline.storage.journal import JournalSection
from gpuplan.launcher.offline.storage.work_items import WorkItem
from gpuplan.launcher.pool.driver import POLL_SECONDS, RequestSource
from gpuplan.launcher.pool.interface import Demand, WorkerPool
from gpuplan.launcher.request import Request, Result

UNSAVED_POLL_SECONDS = 0.02
REPLY_POLL_SECONDS = 0.002


class Feeder(RequestSource[OpenItem]):
    """Has work items tokenized as the pool has room. A row is shown as done only once it is on disk."""

    def __init__(
        self,
        context: RunContext,
        tracker: RowTracker,
        answers: JournalSection,
        model: JobModel,
        stops_on_overflow: bool = False,
        is_last: bool = True,
    ) -> None:
        """It `is_last` if the pool closes after these items."""
        self._is_last = is_last
        self.context = context
        self.items = items = tracker.items
        self._writer = AnswerWriter(answers)
        self.stops_on_overflow = stops_on_overflow
        self.overflowed = False  # some logits were NaN or infinite
        self._tracker = tracker
        plan = tracker.pool.plan
        self._dtype = plan.precision.dtype
        self._seed = resume.run_seed(context.journal, context.drawn_seed)
        self._seed_is_keyed = resume.seed_is_keyed(context.journal)
        unsent = items.by_prefix() if plan.backend.prefix_caching else items.longest_first()
        self._left = items.count_to_run()
        self._front_ends = FrontEnds(model, self._seed, unsent, self._identity, self._finish)
        self._show_at = 0.0

    @property
    def saw_thinking(self) -> bool:
        """True once the model has thought, though its files did not announce that."""
        return self._front_ends.saw_thinking

    @property
    def finished(self) -> bool:
        must_start_again = self.saw_thinking or (self.stops_on_overflow and self.overflowed)
        return not self._left or self.context.control.stop_requested or must_start_again

    @property
    def demand(self) -> Demand:
        return Demand(paused=self.context.control.paused, rows_left=self._left, is_last=self._is_last)

    @property
    def poll_seconds(self) -> float:
        if self._front_ends.awaits_replies:
            return REPLY_POLL_SECONDS
        return UNSAVED_POLL_SECONDS if self._writer.unsaved else POLL_SECONDS

    def next_requests(self, room: int) -> list[tuple[Request, OpenItem]]:
        return self._front_ends.requests(room)

    def handle_result(self, result: Result, tag: OpenItem) -> None:
        self._front_ends.add_result(result, tag)

    def after_poll(self, pool: WorkerPool) -> None:
        now = time.monotonic()
        if self._tracker.ready_at is None and pool.ready:
            self._tracker.ready_at = now
        self._front_ends.exchange()
        if self._left:
            self._front_ends.grow_if_due(self._left, len(pool.plan.replicas))
            self._writer.save_if_due()
        else:
            self._writer.save()
        if not self._writer.unsaved and (now >= self._show_at or not self._left):
            self._show_at = now + PROGRESS_SECONDS
            self.context.emit(self._tracker.progress(self._front_ends.num_open, self.context.control.paused))

    def close(self) -> None:
        """Journal the answers of all results so far."""
        try:
            self._front_ends.close()
        finally:
            self._writer.save()

    def _identity(self, item: WorkItem) -> bytes:
        return self.items.sampling_identity(item, self._seed) if self._seed_is_keyed else item.key

    def _finish(self, item: WorkItem, answer: Answer, results: Sequence[Result]) -> None:
        if answer.finish_reason == "not_finite":
            self.overflowed = True
            advice = ", which it may overflow: try --dtype bfloat16 or float32" if self._dtype == "float16" else ""
            answer = replace(answer, error=f"{answer.error}, in {self._dtype}{advice}")
        self._writer.unsaved.append((self.items.journal_key(item), answer))
        self._left -= 1
        self._tracker.finish(item, answer, results)


class WarmUp(RequestSource[None]):
    """Shows a pool's progress until a worker is ready, and gives it no rows. The precision may change meanwhile."""

    def __init__(self, context: RunContext, tracker: RowTracker) -> None:
        self.context = context
        self._tracker = tracker
        self._rows = tracker.items.count_to_run()
        self._show_at = 0.0

    @property
    def finished(self) -> bool:
        return self._tracker.pool.ready or self.context.control.stop_requested

    @property
    def demand(self) -> Demand:
        return Demand(rows_left=self._rows)

    def next_requests(self, room: int) -> list[tuple[Request, None]]:
        return []

    def handle_result(self, result: Result, tag: None) -> None:
        raise AssertionError("it has sent no request")

    def after_poll(self, pool: WorkerPool) -> None:
        if time.monotonic() >= self._show_at:
            self._show_at = time.monotonic() + PROGRESS_SECONDS
            self.context.emit(self._tracker.progress(0, self.context.control.paused))
