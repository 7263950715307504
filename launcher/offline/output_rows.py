"""The output's rows, in input order: the row store's cells joined with the journal's answers and scores."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from gpuplan.job.metrics.spec import COLUMNS
from gpuplan.job.outputs import EMPTY, NOT_REACHED, Answer, Comparison, Outputs
from gpuplan.job.summary import Summary
from gpuplan.job.table import cell_text
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.ipc.report import RowError
from gpuplan.launcher.offline.journal import METRICS, Journal
from gpuplan.launcher.offline.row_store import Row, RowStore

ERRORS_SHOWN = 3
_EMPTY, _NOT_REACHED = Answer(error=EMPTY), Answer(error=NOT_REACHED)


class AnswerSource(Protocol):
    """The step that answers the work items."""

    processors: list[RequestProcessor]

    def answer(self, key: bytes) -> Answer | None: ...


@dataclass
class Tally:
    """Counts of rows, for the report."""

    failed: int = 0
    not_reached: int = 0
    empty: int = 0
    cut_off: int = 0
    truncated: int = 0
    errors: list[RowError] = field(default_factory=list)  # the first few
    scores: dict[str, Summary] = field(default_factory=dict)

    def add(self, number: int, answers: Sequence[Answer]) -> None:
        errors = {answer.error for answer in answers}
        failure = next((answer.error for answer in answers if answer.error not in (None, EMPTY, NOT_REACHED)), None)
        if failure is not None:
            self.failed += 1
            if len(self.errors) < ERRORS_SHOWN:
                self.errors.append(RowError(row=number, error=failure))
        elif NOT_REACHED in errors:
            self.not_reached += 1
        elif errors == {EMPTY}:
            self.empty += 1
        if any(answer.finish_reason == "length" for answer in answers):
            self.cut_off += 1
        if any("truncated" in answer.extra for answer in answers):
            self.truncated += 1


@dataclass(frozen=True)
class Pair:
    """Two texts for a metric to compare."""

    comparison: Comparison
    reference: str
    prediction: str

    @property
    def key(self) -> bytes:
        """The score's key in the journal. It depends on the texts and the metric, not on their row or model."""
        name, metric = self.comparison.name, self.comparison.metric
        how = f"{name} {metric.bertscore_model} {metric.layer}" if name == "bertscore" else name
        parts = (text.encode() for text in (how, self.reference, self.prediction))
        return hashlib.blake2b(b"\xff".join(parts), digest_size=16).digest()


class OutputRows:
    """A view that is read afresh at each pass, a row at a time. `source` is None for a job of metrics alone."""

    def __init__(self, row_store: RowStore, outputs: Outputs, journal: Journal, source: AnswerSource | None) -> None:
        self.row_store = row_store
        self.outputs = outputs
        self.source = source
        self._scores = journal.section(METRICS)

    def pairs(self) -> Iterator[tuple[int, Pair]]:
        """What there is to score, with each row's number."""
        for number, (row, _, cells) in enumerate(self._answered(), 1):
            yield from ((number, pair) for pair in self._pairs(row, cells) if pair)

    def rows(self, tally: Tally) -> Iterator[Row]:
        """Each row's kept cells, answers, scores and error. They are counted in `tally` as they are read."""
        outputs = self.outputs
        tally.scores = {name: Summary() for name in outputs.summarised}
        summaries = [(outputs.names.index(name), summary) for name, summary in tally.scores.items()]
        for number, (row, answers, cells) in enumerate(self._answered(), 1):
            new = list(cells)
            for comparison, pair in zip(outputs.comparisons, self._pairs(row, cells), strict=True):
                scores = {}
                if pair:
                    answers.append(self._scores.answer(pair.key) or _NOT_REACHED)
                    scores = answers[-1].extra
                new += (scores.get(name) for name in COLUMNS[comparison.name])
            tally.add(number, answers)
            for index, summary in summaries:
                summary.add(new[index])
            errors = "; ".join(dict.fromkeys(answer.error for answer in answers if answer.error))
            yield (*(row[index] for index in outputs.kept), *new, errors or None)

    def _answered(self) -> Iterator[tuple[Row, list[Answer], Row]]:
        """Each input row, its answers, and the cells that they add."""
        slots = range(len(self.row_store.slots))
        for row, keys in self.row_store.in_order():
            answers = [self._answer(keys.get(slot)) for slot in slots]
            yield row, answers, self.outputs.cells(answers, partial(self._prompt, row))

    def _answer(self, key: bytes | None) -> Answer:
        if key is None or self.source is None:
            return _EMPTY
        return self.source.answer(key) or _NOT_REACHED

    def _prompt(self, row: Row, task: int) -> str:
        assert self.source is not None  # only a task's column holds a prompt
        return self.source.processors[task].prompter.shown(self.row_store.cells(task, row))

    def _pairs(self, row: Row, cells: Row) -> Iterator[Pair | None]:
        """A pair for each comparison, or None where an answer is missing. An empty input cell is scored."""
        both = (*row, *cells)
        for comparison in self.outputs.comparisons:
            sides = comparison.reference, comparison.prediction
            if any(index >= len(row) and both[index] is None for index in sides):
                yield None
            else:
                yield Pair(comparison, *(cell_text(both[index]) for index in sides))
