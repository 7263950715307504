"""Feed a table's open work items to a pool, and journal what comes back."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from gpuplan.errors import BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.pieces import PiecewiseProcessor
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS
from gpuplan.launcher.offline.steps.answer_writer import AnswerWriter
from gpuplan.launcher.offline.steps.base import RunContext
from gpuplan.launcher.offline.steps.piece_queue import PiecedItem, PieceQueue
from gpuplan.launcher.offline.steps.trackers import RowTracker
from gpuplan.launcher.offline.storage import resume
from gpuplan.launcher.offline.storage.journal import JournalSection
from gpuplan.launcher.offline.storage.work_items import WorkItem
from gpuplan.launcher.pool.driver import POLL_SECONDS, RequestSource
from gpuplan.launcher.pool.interface import Demand, WorkerPool
from gpuplan.launcher.request import Request, Result

UNSAVED_POLL_SECONDS = 0.02
Tag = tuple[WorkItem, Prompt] | tuple[PiecedItem, int]  # the second has the piece's index
FIRST_PIECE_ID = 2**40  # beyond every item's


class Feeder(RequestSource[Tag]):
    """Tokenizes work items as the pool has room. A row is shown as done only once it is on disk."""

    def __init__(
        self,
        context: RunContext,
        tracker: RowTracker,
        answers: JournalSection,
        processors: Mapping[int, Processor],
        stops_on_overflow: bool = False,
        is_last: bool = True,
    ) -> None:
        """It `is_last` if the pool closes after these items."""
        self._is_last = is_last
        self.context = context
        self.items = items = tracker.items
        self.writer = AnswerWriter(answers)
        self.processors = {index: processors[index] for index in items.tasks}
        self.stops_on_overflow = stops_on_overflow
        self.overflowed = False  # some logits were NaN or infinite
        self.saw_thinking = False  # that the model's files did not announce
        self._tracker = tracker
        plan = tracker.pool.plan
        self._dtype = plan.precision.dtype
        self._seed = resume.run_seed(context.journal, context.drawn_seed)
        self._seed_is_keyed = resume.seed_is_keyed(context.journal)
        self._unsent = items.by_prefix() if plan.backend.prefix_caching else items.longest_first()
        self._left = items.count_to_run()
        self._in_flight = 0
        self._pieces = PieceQueue()
        self._piece_ids = count(FIRST_PIECE_ID)
        self._show_at = 0.0

    @property
    def finished(self) -> bool:
        must_start_again = self.saw_thinking or (self.stops_on_overflow and self.overflowed)
        return not self._left or self.context.control.stop_requested or must_start_again

    @property
    def demand(self) -> Demand:
        return Demand(paused=self.context.control.paused, rows_left=self._left, is_last=self._is_last)

    @property
    def poll_seconds(self) -> float:
        return UNSAVED_POLL_SECONDS if self.writer.unsaved else POLL_SECONDS

    def next_requests(self, room: int) -> list[tuple[Request, Tag]]:
        tagged: list[tuple[Request, Tag]] = []
        whole: list[WorkItem] = []
        for _ in range(2 * room):  # an item's end takes a turn too, and so may one that fails
            if len(tagged) + len(whole) == room:
                break
            if not self._pieces:
                item = next(self._unsent, None)
                if item is None:
                    break
                processor = self.processors[item.task]
                if not isinstance(processor, PiecewiseProcessor):
                    whole.append(item)
                    continue
                self._pieces.add(item, processor)
                self._in_flight += 1
            tagged += self._next_piece()
        return tagged + self._whole_requests(whole)

    def handle_result(self, result: Result, tag: Tag) -> None:
        match tag:
            case (PiecedItem() as pieced, int(index)):
                self.saw_thinking |= pieced.processor.shows_thinking(result, pieced.prompts[index])
                pieced.results[index] = result
                self._finish_if_done(pieced)
            case (WorkItem() as item, Prompt() as prompt):
                processor = self.processors[item.task]
                if processor.shows_thinking(result, prompt):
                    self.saw_thinking = True
                else:
                    self._in_flight -= 1
                    self._finish(item, processor.answer(result, prompt), [result])

    def after_poll(self, pool: WorkerPool) -> None:
        now = time.monotonic()
        if self._tracker.ready_at is None and pool.ready:
            self._tracker.ready_at = now
        if self._left:
            self.writer.save_if_due()
        else:
            self.writer.save()
        if not self.writer.unsaved and (now >= self._show_at or not self._left):
            self._show_at = now + PROGRESS_SECONDS
            self.context.emit(self._tracker.progress(self._in_flight, self.context.control.paused))

    def _whole_requests(self, items: Sequence[WorkItem]) -> list[tuple[Request, Tag]]:
        tagged: list[tuple[Request, Tag]] = []
        prompts_by_task = {  # each task's are tokenized in one call
            task: iter(self.processors[task].prompts([item.input for item in items if item.task == task]))
            for task in {item.task for item in items}
        }
        for item in items:
            prompt = next(prompts_by_task[item.task])
            if isinstance(prompt, BadPrompt):
                self._finish(item, Answer(error=str(prompt)), ())
            else:
                request = self.processors[item.task].request(item.id, prompt, self._identity(item), self._seed)
                tagged.append((request, (item, prompt)))
        self._in_flight += len(tagged)
        return tagged

    def _next_piece(self) -> list[tuple[Request, Tag]]:
        pieced, prompt = self._pieces.take()
        if prompt is None:
            self._finish_if_done(pieced)
            return []
        index = len(pieced.prompts) - 1
        identity = b"%s:%d" % (self._identity(pieced.item), index)
        return [(pieced.processor.request(next(self._piece_ids), prompt, identity, self._seed), (pieced, index))]

    def _identity(self, item: WorkItem) -> bytes:
        return self.items.sampling_identity(item, self._seed) if self._seed_is_keyed else item.key

    def _finish_if_done(self, pieced: PiecedItem) -> None:
        if pieced.is_done and not self.saw_thinking:
            self._in_flight -= 1
            self._finish(pieced.item, pieced.answer(), pieced.results_in_order)

    def _finish(self, item: WorkItem, answer: Answer, results: Sequence[Result]) -> None:
        if answer.finish_reason == "not_finite":
            self.overflowed = True
            advice = ", which it may overflow: try --dtype bfloat16 or float32" if self._dtype == "float16" else ""
            answer = replace(answer, error=f"{answer.error}, in {self._dtype}{advice}")
        self.writer.unsaved.append((self.items.journal_key(item), answer))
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
