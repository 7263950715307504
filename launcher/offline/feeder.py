"""Put a table's open questions to a pool, and journal what comes back."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from gpuplan.job.outputs import Answer
from gpuplan.job.prompts import BadPrompt, Prompt
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, Answered, Emit, Progress
from gpuplan.launcher.offline.journal import Journal
from gpuplan.launcher.offline.row_store import RowStore, WorkItem
from gpuplan.launcher.pool.executor import WorkerPool
from gpuplan.launcher.pool.throughput import ThroughputMeter
from gpuplan.launcher.request import Request, Result

SHOWN_ROWS = 4
# At thousands of rows a second, a sync for each step would be the bottleneck.
SAVING_SHARE = 0.1  # of the time
MAX_UNSAVED_SECONDS = 1.0
# To weigh a row for the time that is left: about 4 bytes a token, and a new token costs two of a prompt's.
BYTES_A_NEW_TOKEN = 8
_WIDER = ", which it may overflow: try --dtype bfloat16 or float32"


class Answering:
    def __init__(
        self,
        row_store: RowStore,
        journal: Journal,
        processors: Sequence[RequestProcessor],
        seed: int,
        dtype: str,
        emit: Emit,
    ) -> None:
        self.row_store, self.journal, self.processors, self.seed, self.emit = row_store, journal, processors, seed, emit
        self.dtype = dtype
        self.left = row_store.open_count()
        self.prompt_tokens = self.new_tokens = self.failed = 0
        self.not_finite = False
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        self.ended_at = self.started_at
        self._questions = row_store.longest_first()
        self._asked: dict[int, tuple[WorkItem, Prompt]] = {}
        self._unsaved: list[tuple[bytes, Answer]] = []
        self._latest: list[deque[tuple[WorkItem, Answer]]] = [deque(maxlen=SHOWN_ROWS) for _ in ("answers", "failures")]
        self._row_weight = BYTES_A_NEW_TOKEN * max(processor.prompter.form.max_tokens for processor in processors)
        self._work_left = row_store.open_size() + self.left * self._row_weight
        self._rate = ThroughputMeter()
        self._first_work = self._work_left
        self._shown_at = self._measured_at = self._save_at = self._paused_seconds = 0.0

    def turn(self, pool: WorkerPool) -> None:
        pool.submit(self.requests(pool.room()))
        results = pool.poll(0.02 if self._unsaved else 0.2) if self.left else []
        if self.ready_at is None and pool.ready:
            self.ready_at = time.monotonic()
        self.take(results)
        pool.rows_left = self.left
        if time.monotonic() >= self._save_at or not self.left:
            self.save()
        if not self._unsaved and (time.monotonic() >= self._shown_at + PROGRESS_SECONDS or not self.left):
            self._shown_at = time.monotonic()  # a row is shown as done only once it is on disk
            self.emit(self._progress(pool))

    def requests(self, count: int) -> list[Request]:
        requests, questions = [], list(islice(self._questions, count))
        encoded = [
            iter(processor.prompter.encode([question.cells for question in questions if question.task == task]))
            for task, processor in enumerate(self.processors)
        ]
        for question in questions:
            processor = self.processors[question.task]
            try:
                prompt = processor.prompter.prompt(question.cells, next(encoded[question.task]))
            except BadPrompt as error:
                self._settle(question, Answer(error=str(error)))
                continue
            self._asked[question.id] = question, prompt
            requests.append(processor.request(question.id, prompt, question.key, self.seed))
        return requests

    def take(self, results: Sequence[Result]) -> None:
        for result in results:
            question, prompt = self._asked.pop(result.id)
            answer = self.processors[question.task].answer(result, prompt)
            if result.finish_reason == "not_finite":
                answer = replace(answer, error=f"{answer.error}, in {self.dtype}" + _WIDER * (self.dtype == "float16"))
            self._settle(question, answer)
            self.prompt_tokens += answer.prompt_tokens
            self.new_tokens += answer.new_tokens
            self.not_finite |= result.finish_reason == "not_finite"
            self.ended_at = time.monotonic()

    def save(self) -> None:
        if self._unsaved:
            started = time.monotonic()
            self.journal.record(self._unsaved)
            self._unsaved.clear()
            self._save_at = time.monotonic() + min(MAX_UNSAVED_SECONDS, (time.monotonic() - started) / SAVING_SHARE)

    def _settle(self, question: WorkItem, answer: Answer) -> None:
        self._unsaved.append((question.key, answer))
        self._latest[answer.error is not None].append((question, answer))
        self.left -= 1
        self.failed += answer.error is not None
        self._work_left -= question.size + self._row_weight

    def _progress(self, pool: WorkerPool) -> Progress:
        now = time.monotonic()
        tokens_per_second, seconds_left = 0.0, None
        if self.ready_at is not None:
            tokens_per_second = self._rate.given(pool.new_tokens)
            self._paused_seconds += (now - self._measured_at) if pool.paused and self._measured_at else 0
            self._measured_at = now
            if work_done := self._first_work - self._work_left:
                # Long answers all end late, so what has been written of them counts too.
                written = BYTES_A_NEW_TOKEN * max(0, pool.new_tokens - self.new_tokens)
                begun = min(written, len(self._asked) * self._row_weight)
                pace = (work_done + begun) / max(1e-3, now - self.ready_at - self._paused_seconds)
                seconds_left = (self._work_left - begun) / pace
        rows_left = -(-self.left // len(self.row_store.outputs.slots))
        latest = tuple(self._shown(*rows.popleft()) for rows in self._latest for _ in range(len(rows)))
        counts = self.row_store.n_rows - rows_left, self.row_store.n_rows, self.failed
        return Progress(*counts, tokens_per_second, seconds_left, pool.statuses(), latest, pool.paused)

    def _shown(self, question: WorkItem, answer: Answer) -> Answered:
        prompt = self.processors[question.task].prompter.text(question.cells)
        return Answered(question.row + 1, prompt, answer.text, answer.error)
