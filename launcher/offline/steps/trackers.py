"""Follow a step's answers as they come, for the dashboard and the report."""

import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from gpuplan.job.output.answers import Answer, judged
from gpuplan.job.table import cell_text
from gpuplan.launcher.frontend.kinds import answer_value
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.ipc.events import SHOWN_ROWS, Answered, Progress
from gpuplan.launcher.ipc.report import DevicePeak
from gpuplan.launcher.offline.steps.progress import LiveScores, TimeLeft
from gpuplan.launcher.offline.storage.task_items import TaskItems
from gpuplan.launcher.offline.storage.work_items import WorkItem, WorkItems
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.pool.throughput import ThroughputMeter
from gpuplan.launcher.request import GenerateResult, Result, ScoreResult


class RowTracker:
    """Counts the rows that have all of their answers. That is all that is shown of a metric."""

    def __init__(self, items: WorkItems, pool: WorkerPool) -> None:
        self.items = items
        self.pool = pool
        self.ready_at: float | None = None  # when the pool first was
        self._open_by_row = items.open_by_row()
        self._whole_rows = self._open_by_row.count(0)

    def finish(self, item: WorkItem, answer: Answer, results: Sequence[Result]) -> list[int]:
        """Count an item, and return the rows that it answers. It has no `results` if it was never run."""
        rows = self.items.rows_answered_by(item)
        for row in rows:
            self._open_by_row[row] -= 1
            self._whole_rows += not self._open_by_row[row]
        return rows

    def progress(self, in_flight: int, paused: bool) -> Progress:
        return Progress(self._whole_rows, self.items.num_rows, 0, 0.0, None, self.pool.statuses(), scoring=True)


class TaskTracker(RowTracker):
    """Also keeps the tokens, the times, the scores and the latest answers."""

    def __init__(self, items: TaskItems, pool: WorkerPool, processors: Mapping[int, Processor]) -> None:
        super().__init__(items, pool)
        self._processors = processors = {index: processors[index] for index in items.tasks}
        self.prompt_tokens = 0  # these two count a repeated prompt each time
        self.new_tokens = 0
        self.computed_prompt_tokens = 0
        self.answer_lengths: dict[Processor, Counter[int]] = {one: Counter() for one in processors.values()}
        self._chosen_rows = items.row_store.chosen
        self._failed_rows: set[int] = set()
        self._generated_tokens = 0  # in finished answers
        self._scores = LiveScores(items.outputs, items.tasks)
        self._latest_answers: deque[tuple[WorkItem, Answer]] = deque(maxlen=SHOWN_ROWS)
        self._latest_failures: deque[tuple[WorkItem, Answer]] = deque(maxlen=SHOWN_ROWS)
        max_new_tokens = max(processor.max_new_tokens for processor in processors.values())
        self._time_left = TimeLeft(items.count_to_run(), items.size_to_run(), max_new_tokens)
        self._throughput = ThroughputMeter()
        self._started_at = self._last_result_at = time.monotonic()
        self._earlier_tokens = pool.new_tokens  # that the pool had generated when this step began

    @property
    def load_seconds(self) -> float:
        return (self.ready_at or self._last_result_at) - self._started_at

    @property
    def generate_seconds(self) -> float:
        return max(0.0, self._last_result_at - self._started_at - self.load_seconds)

    def finish(self, item: WorkItem, answer: Answer, results: Sequence[Result]) -> list[int]:
        rows = super().finish(item, answer, results)
        if results:
            self._count_work(item, answer, results)
        else:
            self._time_left.drop(item.size)
        answer = judged(answer, self._processors[item.task].unasked_limit)
        if answer.error is None:
            self._latest_answers.append((item, answer))
            self._scores.add(item.task, answer, len(rows))
        else:
            self._latest_failures.append((item, answer))
            self._failed_rows.update(rows)
        return rows

    def progress(self, in_flight: int, paused: bool) -> Progress:
        tokens_per_second = 0.0
        seconds_left = None
        if self.ready_at is not None:
            new_tokens = self.pool.new_tokens - self._earlier_tokens
            tokens_per_second = self._throughput.update(new_tokens)
            unfinished_tokens = max(0, new_tokens - self._generated_tokens)
            seconds_left = self._time_left.estimate(self.ready_at, in_flight, unfinished_tokens, paused)
        latest = tuple(self._shown(*pair) for pair in (*self._latest_answers, *self._latest_failures))
        self._latest_answers.clear()
        self._latest_failures.clear()
        return Progress(
            rows_done=self._whole_rows,
            rows=self.items.num_rows,
            rows_failed=len(self._failed_rows),
            tokens_per_second=tokens_per_second,
            seconds_left=seconds_left,
            workers=self.pool.statuses(),
            latest=latest,
            paused=paused,
            scores=self._scores.to_json(),
        )

    def device_peaks(self) -> list[DevicePeak]:
        peaks = [
            DevicePeak(
                index=placement.device.index,
                node=placement.device.node,
                predicted_peak_bytes=placement.footprint.peak_bytes,
                measured_peak_bytes=measured_bytes,
            )
            for placement, measured_bytes in self.pool.peaks.values()
        ]
        return sorted(peaks, key=lambda peak: (peak["node"] or "", peak["index"]))

    def _count_work(self, item: WorkItem, answer: Answer, results: Sequence[Result]) -> None:
        self._time_left.finish(item.size)
        self.prompt_tokens += answer.prompt_tokens * (1 + item.repeats)
        self.new_tokens += answer.new_tokens * (1 + item.repeats)
        self._generated_tokens += answer.new_tokens
        decoded = [result for result in results if isinstance(result, GenerateResult | ScoreResult)]
        for result in decoded:
            if isinstance(result, GenerateResult):
                self.answer_lengths[self._processors[item.task]][max(1, result.num_new_tokens)] += 1
        if decoded:
            self.computed_prompt_tokens += sum(result.computed_prompt_tokens for result in decoded)
        elif not answer.error:
            self.computed_prompt_tokens += answer.prompt_tokens
        self._last_result_at = time.monotonic()

    def _shown(self, item: WorkItem, answer: Answer) -> Answered:
        processor, text = self._processors[item.task], answer.text
        if text is None and not answer.error:
            text = cell_text(answer_value(processor.task, answer))
        return Answered(self._chosen_rows[item.row] + 1, processor.prompt_text(item.input), text, answer.error)
