"""The output's rows, in input order, from the spool and the journal."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpuplan.job.metrics.spec import COLUMNS
from gpuplan.job.outputs import EMPTY, NOT_REACHED, Answer, Comparison
from gpuplan.job.summary import Summary
from gpuplan.job.table import cell_text
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.offline.journal import METRICS, Journal
from gpuplan.launcher.offline.row_store import Row, RowStore

ERRORS_SHOWN = 3


@dataclass
class Tally:
    rows: Counter[str] = field(default_factory=Counter)
    errors: list[dict[str, object]] = field(default_factory=list)  # the first few
    scores: dict[str, Summary] = field(default_factory=dict)

    def add(self, number: int, answers: Sequence[Answer]) -> None:
        errors = {answer.error for answer in answers}
        failure = next((a.error for a in answers if a.error not in (None, EMPTY, NOT_REACHED)), None)
        self.rows["failed"] += failure is not None
        self.rows["not_reached"] += failure is None and NOT_REACHED in errors
        self.rows["empty"] += errors == {EMPTY}
        self.rows["cut_off"] += any(answer.finish_reason == "length" for answer in answers)
        self.rows["truncated"] += any("truncated" in answer.extra for answer in answers)
        if failure and len(self.errors) < ERRORS_SHOWN:
            self.errors.append({"row": number, "error": failure})


@dataclass(frozen=True)
class Pair:
    comparison: Comparison
    reference: str
    prediction: str

    @property
    def key(self) -> bytes:
        """A score depends on its two texts and its metric alone, whatever row or model they came from."""
        name, metric = self.comparison.name, self.comparison.metric
        how = f"{name} {metric.bertscore_model} {metric.layer}" if name == "bertscore" else name
        return hashlib.blake2b(
            b"\xff".join(t.encode() for t in (how, self.reference, self.prediction)), digest_size=16
        ).digest()


class OutputRows:
    def __init__(self, row_store: RowStore, journal: Journal, processors: Sequence[RequestProcessor]) -> None:
        self.row_store, self.journal, self.processors = row_store, journal, processors

    def pairs(self) -> Iterator[tuple[int, Pair]]:
        """What there is to score, with each row's number."""
        for number, (row, _, cells) in enumerate(self._answered(), 1):
            yield from ((number, pair) for pair in self._pairs(row, cells) if pair)

    def rows(self, tally: Tally) -> Iterator[Row]:
        outputs = self.row_store.outputs
        tally.scores = {name: Summary() for name in outputs.summarised}
        summaries = [(outputs.names.index(name), summary) for name, summary in tally.scores.items()]
        for number, (row, answers, cells) in enumerate(self._answered(), 1):
            new = list(cells)
            for comparison, pair in zip(outputs.comparisons, self._pairs(row, cells), strict=True):
                if pair:
                    answers.append(self.journal.answer(pair.key, METRICS) or Answer(error=NOT_REACHED))
                new += (answers[-1].extra.get(name) if pair else None for name in COLUMNS[comparison.name])
            tally.add(number, answers)
            for at, summary in summaries:
                summary.add(new[at])
            errors = "; ".join(dict.fromkeys(answer.error for answer in answers if answer.error))
            yield (*(row[at] for at in outputs.kept), *new, errors or None)

    def _answered(self) -> Iterator[tuple[Row, list[Answer], Row]]:
        empty, not_reached = Answer(error=EMPTY), Answer(error=NOT_REACHED)
        slots = range(len(self.row_store.outputs.slots))
        for row, keys in self.row_store.in_order():
            answers = [self.journal.answer(keys[at]) or not_reached if at in keys else empty for at in slots]

            def prompt(task: int, row: Row = row) -> str:
                return self.processors[task].prompter.shown(self.row_store.cells(task, row))

            yield row, answers, self.row_store.outputs.cells(answers, prompt)

    def _pairs(self, row: Row, cells: Row) -> Iterator[Pair | None]:
        """None where a side is an answer that is missing. An empty input cell is scored, as the libraries do."""
        both = (*row, *cells)
        for comparison in self.row_store.outputs.comparisons:
            sides = comparison.reference, comparison.prediction
            missing = any(at >= len(row) and both[at] is None for at in sides)
            yield None if missing else Pair(comparison, *(cell_text(both[at]) for at in sides))
