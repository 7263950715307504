"""Feed a table's open work items to a pool, and journal what comes back."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from gpuplan.errors import BadPrompt
from gpuplan.job.answers import Answer, answer_value
from gpuplan.job.prompts import Prompt
from gpuplan.job.table import cell_text
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, SHOWN_ROWS, Answered, Progress
from gpuplan.launcher.offline import resume
from gpuplan.launcher.offline.journal import JournalSection
from gpuplan.launcher.offline.progress import LiveScores, TimeLeft
from gpuplan.launcher.offline.steps import RunContext
from gpuplan.launcher.offline.work_items import WorkItem, WorkItems
from gpuplan.launcher.pool.driver import POLL_SECONDS, RequestSource
from gpuplan.launcher.pool.interface import Demand, WorkerPool
from gpuplan.launcher.pool.throughput import ThroughputMeter
from gpuplan.launcher.request import GenerateResult, Request, Result, ScoreResult

# At thousands of rows a second, a sync for each step would be the bottleneck.
SAVING_SHARE = 0.1  # of the time
MAX_UNSAVED_SECONDS = 1.0
UNSAVED_POLL_SECONDS = 0.02
Tag = tuple[WorkItem, Prompt]


class Feeder(RequestSource[Tag]):
    """Tokenizes work items as the pool has room. A row is shown as done only once it is on disk."""

    def __init__(
        self,
        context: RunContext,
        items: WorkItems,
        answers: JournalSection,
        processors: Mapping[int, Processor],
        pool: WorkerPool,
    ) -> None:
        self.context = context
        self.answers = answers
        self.items = items
        self.processors = processors = {index: processors[index] for index in items.tasks}
        self.dtype = pool.plan.precision.dtype
        self.stops_on_overflow = False
        self.overflowed = False  # some logits were NaN or infinite
        self.saw_thinking = False  # that the model's files did not announce
        self.prompt_tokens = 0  # these two count a repeated prompt each time
        self.new_tokens = 0
        self.computed_prompt_tokens = 0
        self.answer_lengths: dict[Processor, Counter[int]] = {one: Counter() for one in processors.values()}

        self._seed = resume.run_seed(context.journal)
        self._seed_is_keyed = resume.seed_is_keyed(context.journal)
        self._unsent = items.by_prefix() if pool.plan.backend.prefix_caching else items.longest_first()
        self._left = items.count_to_run()
        self._open_by_row = items.open_by_row()
        self._whole_rows = self._open_by_row.count(0)
        self._failed_rows: set[int] = set()
        self._generated_tokens = 0  # in finished answers
        self._in_flight = 0
        self._scores = LiveScores(items.outputs, items.tasks)
        self._unsaved: list[tuple[bytes, Answer]] = []
        self._latest_answers: deque[tuple[WorkItem, Answer]] = deque(maxlen=SHOWN_ROWS)
        self._latest_failures: deque[tuple[WorkItem, Answer]] = deque(maxlen=SHOWN_ROWS)
        max_new_tokens = max(processor.max_new_tokens for processor in processors.values())
        self._time_left = TimeLeft(self._left, items.size_to_run(), max_new_tokens)
        self._throughput = ThroughputMeter()
        self._started_at = self._last_result_at = time.monotonic()
        self._ready_at: float | None = None
        self._earlier_tokens = pool.new_tokens  # that the pool had generated when this step began
        self._save_at = self._show_at = 0.0

    @property
    def load_seconds(self) -> float:
        return (self._ready_at or self._last_result_at) - self._started_at

    @property
    def generate_seconds(self) -> float:
        return max(0.0, self._last_result_at - self._started_at - self.load_seconds)

    @property
    def finished(self) -> bool:
        must_start_again = self.saw_thinking or (self.stops_on_overflow and self.overflowed)
        return not self._left or self.context.control.stop_requested or must_start_again

    @property
    def demand(self) -> Demand:
        return Demand(paused=self.context.control.paused, rows_left=self._left)

    @property
    def poll_seconds(self) -> float:
        return UNSAVED_POLL_SECONDS if self._unsaved else POLL_SECONDS

    def next_requests(self, room: int) -> list[tuple[Request, Tag]]:
        items = list(islice(self._unsent, room))
        # Each task's prompts are tokenized in one call.
        prompts_by_task = {
            task: iter(processor.prompts([item.input for item in items if item.task == task]))
            for task, processor in self.processors.items()
        }
        tagged: list[tuple[Request, Tag]] = []
        for item in items:
            prompt = next(prompts_by_task[item.task])
            if isinstance(prompt, BadPrompt):
                self._finish(item, Answer(error=str(prompt)))
                self._time_left.drop(item.size)
            else:
                identity = self.items.sampling_identity(item, self._seed) if self._seed_is_keyed else item.key
                tagged.append(
                    (self.processors[item.task].request(item.id, prompt, identity, self._seed), (item, prompt))
                )
        self._in_flight += len(tagged)
        return tagged

    def handle_result(self, result: Result, tag: Tag) -> None:
        item, prompt = tag
        processor = self.processors[item.task]
        if processor.shows_thinking(result, prompt):
            self.saw_thinking = True
            return
        answer = processor.answer(result, prompt)
        if answer.finish_reason == "not_finite":
            self.overflowed = True
            advice = ", which it may overflow: try --dtype bfloat16 or float32" if self.dtype == "float16" else ""
            answer = replace(answer, error=f"{answer.error}, in {self.dtype}{advice}")
        self._finish(item, answer)
        self._time_left.finish(item.size)
        self._in_flight -= 1
        self.prompt_tokens += answer.prompt_tokens * (1 + item.repeats)
        self.new_tokens += answer.new_tokens * (1 + item.repeats)
        self._generated_tokens += answer.new_tokens
        if isinstance(result, GenerateResult):
            self.answer_lengths[processor][max(1, answer.new_tokens)] += 1
        if isinstance(result, GenerateResult | ScoreResult):
            self.computed_prompt_tokens += result.computed_prompt_tokens
        elif not answer.error:
            self.computed_prompt_tokens += answer.prompt_tokens
        self._last_result_at = time.monotonic()

    def after_poll(self, pool: WorkerPool) -> None:
        now = time.monotonic()
        if self._ready_at is None and pool.ready:
            self._ready_at = now
        if now >= self._save_at or not self._left:
            self.save()
        if not self._unsaved and (now >= self._show_at or not self._left):
            self._show_at = now + PROGRESS_SECONDS
            self.context.emit(self._progress(pool))

    def save(self) -> None:
        """Sync the finished answers to the journal."""
        if not self._unsaved:
            return
        started = time.monotonic()
        self.answers.record(self._unsaved)
        self._unsaved.clear()
        ended = time.monotonic()
        self._save_at = ended + min(MAX_UNSAVED_SECONDS, (ended - started) / SAVING_SHARE)

    def _finish(self, item: WorkItem, answer: Answer) -> None:
        self._unsaved.append((item.key, answer))
        self._left -= 1
        rows = self.items.rows_answered_by(item)
        for row in rows:
            self._open_by_row[row] -= 1
            self._whole_rows += not self._open_by_row[row]
        answer = self.processors[item.task].judged(answer)
        if answer.error is None:
            self._latest_answers.append((item, answer))
            self._scores.add(item.task, answer, len(rows))
        else:
            self._latest_failures.append((item, answer))
            self._failed_rows.update(rows)

    def _progress(self, pool: WorkerPool) -> Progress:
        row_store, paused = self.context.row_store, self.context.control.paused
        tokens_per_second = 0.0
        seconds_left = None
        if self._ready_at is not None:
            tokens_per_second = self._throughput.update(pool.new_tokens - self._earlier_tokens)
            unfinished_tokens = max(0, pool.new_tokens - self._earlier_tokens - self._generated_tokens)
            seconds_left = self._time_left.estimate(self._ready_at, self._in_flight, unfinished_tokens, paused)
        latest = tuple(self._shown(*pair) for pair in (*self._latest_answers, *self._latest_failures))
        self._latest_answers.clear()
        self._latest_failures.clear()
        return Progress(
            rows_done=self._whole_rows,
            rows=row_store.n_rows,
            rows_failed=len(self._failed_rows),
            tokens_per_second=tokens_per_second,
            seconds_left=seconds_left,
            workers=pool.statuses(),
            latest=latest,
            paused=paused,
            scores=self._scores.to_json(),
        )

    def _shown(self, item: WorkItem, answer: Answer) -> Answered:
        processor = self.processors[item.task]
        text = (
            answer.text if answer.text is not None or answer.error else cell_text(answer_value(processor.task, answer))
        )
        return Answered(item.row + 1, processor.prompt_text(item.input), text, answer.error)
