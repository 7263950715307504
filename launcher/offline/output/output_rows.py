"""The output's rows, in input order: the row store's cells joined with the journal's answers and scores."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from gpuplan.job.metrics.agreement import LabelPairs
from gpuplan.job.metrics.spec import COLUMNS
from gpuplan.job.output.answers import EMPTY, NOT_REACHED, UNANSWERED, Answer
from gpuplan.job.output.summary import Summary
from gpuplan.job.table import cell_text
from gpuplan.job.table.table import Row
from gpuplan.launcher.ipc.report import RowError
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.output.columns import Agreement, Comparison
from gpuplan.launcher.offline.output.sheet_limits import overlong_error
from gpuplan.launcher.offline.storage.journal import METRICS, Journal
from gpuplan.launcher.offline.storage.work_items import Earlier

ERRORS_SHOWN = 3
_EMPTY = Answer(error=EMPTY)


class AnswerSource(Protocol):
    """A step that answers work items."""

    def answers_by_row(self) -> Iterator[dict[int, Answer]]: ...


@dataclass
class Tally:
    """Counts of rows, for the report."""

    failed: int = 0
    not_reached: int = 0
    empty: int = 0
    cut_off: int = 0
    truncated: int = 0
    overlong: int = 0  # with a cell that a workbook cannot hold
    cuts: dict[int, Counter[str]] = field(default_factory=dict)  # by the index of each task's `cut` column
    errors: list[RowError] = field(default_factory=list)  # the first few
    scores: dict[str, Summary] = field(default_factory=dict)
    agreements: dict[Agreement, LabelPairs] = field(default_factory=dict)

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
        encoder = self.comparison.encoder
        how = " ".join(map(str, encoder)) if encoder else self.comparison.name
        if not encoder and not (self.reference.isascii() and self.prediction.isascii()):
            how += " of any script"  # older journals have these texts' scores by English words alone
        parts = (text.encode() for text in (how, self.reference, self.prediction))
        return hashlib.blake2b(b"\xff".join(parts), digest_size=16).digest()


class OutputRows:
    """A view that is read afresh at each pass, a row at a time."""

    def __init__(self, chain: Chain, journal: Journal, sources: Sequence[AnswerSource]) -> None:
        """`sources` are the steps whose answers it shows, in their order."""
        self.chain = chain
        self.outputs = chain.outputs
        self._sources = tuple(sources)
        self._scores = journal.section(METRICS)
        self._compares_prompts = "prompt" in chain.job.include
        self._needed_answers = [sorted(self.outputs.needed_answers(task)) for task, _ in self.outputs.samples]

    def earlier(self, tasks: Sequence[int]) -> Iterator[Earlier]:
        """What the steps have made of each row, as far as these tasks use it."""
        used = {column for task in tasks for column in self.outputs.inputs[task].earlier_columns}
        uses_prompts = any(self.outputs.columns[column].getter is None for column in used)
        for _, answers, cells in self._answered(uses_prompts):
            kept = tuple(cell if column in used else None for column, cell in enumerate(cells))
            yield Earlier(kept, [answer_index for answer_index, answer in enumerate(answers) if answer.error])

    def pairs_by_row(self) -> Iterator[list[Pair]]:
        """What there is to score in each row."""
        for row, answers, cells in self._answered(self._compares_prompts):
            yield list(filter(None, self._pairs(row, answers, cells)))

    def rows(self, tally: Tally, whole_table: str | None = None) -> Iterator[Row]:
        """Each row's kept cells, answers, scores and error. They are counted in `tally` as they are read.

        For a workbook, `whole_table` names the file that has the cells which it cuts.
        """
        outputs = self.outputs
        tally.cuts = {column: Counter() for column in outputs.cut_columns}
        tally.scores = {name: Summary(binning) for name, binning in outputs.summarised.items()}
        tally.agreements = {agreement: LabelPairs() for agreement in outputs.agreements}
        summaries = [(outputs.names.index(name), summary) for name, summary in tally.scores.items()]
        for number, (row, answers, cells) in enumerate(self._answered(with_prompts=True), 1):
            new = list(cells)
            for comparison, pair in zip(outputs.comparisons, list(self._pairs(row, answers, cells)), strict=True):
                scores = {}
                if pair:
                    answers.append(self._scores.answer(pair.key) or UNANSWERED)
                    scores = answers[-1].extra
                new += (scores.get(name) for name in COLUMNS[comparison.name])
            if whole_table and (error := overlong_error(outputs.names, new, whole_table)):
                tally.overlong += 1
                answers.append(Answer(error=error))
            tally.add(number, answers)
            for column, counts in tally.cuts.items():
                if cells[column]:
                    counts.update(outputs.cuts(column, answers))
            for index, summary in summaries:
                summary.add(new[index])
            for agreement, pairs in tally.agreements.items():
                sides = self._sides(agreement, (*row, *new, None), answers)
                if sides:
                    pairs.add(*sides)
            errors = "; ".join(dict.fromkeys(answer.error for answer in answers if answer.error))
            yield (*(row[index] for index in outputs.kept), *new, errors or None)

    def _answered(self, with_prompts: bool) -> Iterator[tuple[Row, list[Answer], Row]]:
        """Each input row, its answers, and the cells that they add."""
        for row, *found in zip(
            self.chain.row_store.rows(), *(source.answers_by_row() for source in self._sources), strict=True
        ):
            by_index = {answer_index: answer for answers in found for answer_index, answer in answers.items()}
            answers: list[Answer] = []
            for answer_index, needed in enumerate(self._needed_answers):
                # A task that lacked an earlier answer had no item. It fails for the same reason.
                errors = (Answer(error=answers[earlier].error) for earlier in needed if answers[earlier].error)
                answers.append(by_index.get(answer_index) or next(errors, _EMPTY))
            yield row, answers, self.outputs.cells(answers, partial(self._prompt, row) if with_prompts else _no_prompt)

    def _prompt(self, row: Row, task: int, earlier: Sequence[object]) -> str:
        return self.chain.processors[task].shown(self.outputs.inputs[task].of(row, earlier))

    def _pairs(self, row: Row, answers: Sequence[Answer], cells: Row) -> Iterator[Pair | None]:
        """A pair for each comparison, or None where the row is left out of it."""
        for comparison in self.outputs.comparisons:
            sides = self._sides(comparison, (*row, *cells), answers)
            yield Pair(comparison, *map(cell_text, sides)) if sides else None

    def _sides(self, measure: Comparison | Agreement, cells: Row, answers: Sequence[Answer]) -> Row | None:
        """A row's reference and prediction. One that has failed is blank, whatever text it has kept.

        None if there is no reference, or the run has not reached the prediction.
        """
        num_inputs = len(self.chain.row_store.columns)
        columns = self.outputs.columns

        def error_at(index: int) -> str | None:
            is_an_answer = 0 <= index - num_inputs < len(columns)
            return answers[columns[index - num_inputs].answer_index].error if is_an_answer else None

        reference = cells[measure.reference]
        error = error_at(measure.prediction)
        if error_at(measure.reference) or not cell_text(reference).strip() or error == NOT_REACHED:
            return None
        return reference, None if error else cells[measure.prediction]


def _no_prompt(task: int, earlier: Sequence[object]) -> str:
    return ""
