"""What is shown of a table while it runs: the time that it has left, and its scores so far."""

import time
from collections.abc import Collection
from typing import cast

from gpuplan.job.output.answers import Answer
from gpuplan.job.output.summary import Summary
from gpuplan.launcher.ipc.report import ScoreSummary
from gpuplan.launcher.offline.output.columns import Outputs

# Work is counted in bytes of prompt: about 4 a token, and a new token costs two of a prompt's.
BYTES_A_NEW_TOKEN = 8


class LiveScores:
    """Sums up the columns that the report will, as answers come. A task's samples all count in its first's column."""

    def __init__(self, outputs: Outputs, tasks: Collection[int]) -> None:
        self._by_task = {
            task: [
                (column.name, column.getter, Summary(column.binning))
                for column in outputs.columns
                if column.binning and column.getter and outputs.samples[column.answer_index] == (task, 0)
            ]
            for task in tasks
        }

    def add(self, task: int, answer: Answer, num_rows: int) -> None:
        for _, getter, summary in self._by_task[task]:
            value = getter(answer)
            for _ in range(num_rows):
                summary.add(value)

    def to_json(self) -> dict[str, ScoreSummary]:
        summaries = ((name, summary) for columns in self._by_task.values() for name, _, summary in columns)
        return {name: cast(ScoreSummary, summary.to_json()) for name, summary in summaries if summary.count}


class TimeLeft:
    def __init__(self, items: int, prompt_bytes: int, max_new_tokens: int) -> None:
        self._answer_work = BYTES_A_NEW_TOKEN * max_new_tokens
        self._total_work = prompt_bytes + items * self._answer_work
        self._done_work = 0
        self._paused_seconds = 0.0
        self._estimated_at: float | None = None

    def finish(self, prompt_bytes: int) -> None:
        """Count one work item as done."""
        self._done_work += prompt_bytes + self._answer_work

    def drop(self, prompt_bytes: int) -> None:
        """Leave out a work item that has failed with no work, and so says nothing of the pace."""
        self._total_work -= prompt_bytes + self._answer_work

    def estimate(self, ready_at: float, in_flight: int, unfinished_tokens: int, paused: bool) -> float | None:
        """Seconds left at the pace since `ready_at`, pauses left out. None until an item is done."""
        now = time.monotonic()
        if paused and self._estimated_at is not None:
            self._paused_seconds += now - self._estimated_at
        self._estimated_at = now
        if not self._done_work:
            return None
        # Long answers all end late, so what has been written of them counts too.
        work = self._done_work + min(BYTES_A_NEW_TOKEN * unfinished_tokens, in_flight * self._answer_work)
        seconds = max(1e-3, now - ready_at - self._paused_seconds)
        return (self._total_work - work) / (work / seconds)
