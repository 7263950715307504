"""Put one output row together from its input cells, answers and scores. This needs no model, so a viewer can too."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from gpuplan.job.metrics.spec import COLUMNS
from gpuplan.job.output.answers import EMPTY, NOT_REACHED, PASSED_OVER, UNANSWERED, Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.table import cell_text
from gpuplan.job.table.table import FailedRow, Row
from gpuplan.launcher.offline.output.columns import Agreement, Comparison, Outputs, TaskLayout

_EMPTY = Answer(error=EMPTY)
_PASSED_OVER = Answer(error=PASSED_OVER)
PromptOf = Callable[[int, RowInput], str]  # from a task's index and its cells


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


class AnsweredRow:
    """An input row with all of its answers, which follow `Outputs.samples`, and the cells that they add."""

    def __init__(
        self, outputs: Outputs, row: Row, found: Mapping[int, Answer], prompt_of: PromptOf | None = None
    ) -> None:
        """`found` has the answers of the row's work items. Without `prompt_of`, a column of prompts stays empty."""
        self._outputs = outputs
        self._prompt_of = prompt_of
        self.row = row
        self.answers: list[Answer] = []
        self.cells: list[object] = []
        for layout in outputs.layouts:
            error = self._why_unasked(layout)
            if error == PASSED_OVER:
                self._pass_over(layout)
                continue
            own = [Answer(error=error) if error else found.get(index, _EMPTY) for index in layout.samples]
            self.answers += [*own, layout.vote.count(own)] if layout.vote else own
            for index in layout.columns:
                self.cells.append(self._cell(index))

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys(one.error for one in self.answers if one.error and one.error != PASSED_OVER))

    def pairs(self) -> list[Pair | None]:
        """A pair for each comparison, or None where the row is left out of it."""
        found = ((comparison, self.sides(comparison)) for comparison in self._outputs.comparisons)
        return [Pair(comparison, *map(cell_text, sides)) if sides else None for comparison, sides in found]

    def add_scores(self, score_of: Callable[[bytes], Answer | None]) -> None:
        """Append each comparison's answer and cells."""
        for comparison, pair in zip(self._outputs.comparisons, self.pairs(), strict=True):
            scores = {}
            if pair:
                self.answers.append(score_of(pair.key) or UNANSWERED)
                scores = self.answers[-1].extra
            self.cells += (scores.get(name) for name in COLUMNS[comparison.name])

    def cell(self, index: int) -> object:
        """By its index among the input's cells and then the new ones."""
        new_index = index - len(self.row)
        if new_index < 0:
            return self.row[index]
        return self.cells[new_index] if new_index < len(self.cells) else None

    def sides(self, measure: Comparison | Agreement) -> Row | None:
        """The reference and the prediction. One that has failed is blank, whatever text it has kept.

        None if there is no reference, the run has not reached the prediction, or `where` has left that out.
        """
        reference, error = self.cell(measure.reference), self._error_at(measure.prediction)
        if self._error_at(measure.reference) or not cell_text(reference).strip() or error in (NOT_REACHED, PASSED_OVER):
            return None
        return reference, None if error else self.cell(measure.prediction)

    def output(self) -> Row:
        """The kept cells, the new ones, and the error."""
        return (*(self.row[index] for index in self._outputs.kept), *self.cells, "; ".join(self.errors) or None)

    def _why_unasked(self, layout: TaskLayout) -> str | None:
        """A task that lacks an earlier answer has no work item, and fails for the same reason."""
        if isinstance(self.row, FailedRow):
            return self.row.cause
        if error := self._first_error(layout.tested_answers):
            return error
        if not layout.row_filter.passes(self.row, self.cells):
            return PASSED_OVER
        return self._first_error(layout.prompt_answers)

    def _first_error(self, answer_indices: Collection[int]) -> str | None:
        return next(filter(None, (self.answers[index].error for index in sorted(answer_indices))), None)

    def _pass_over(self, layout: TaskLayout) -> None:
        """Leave a task's cells empty, or fill them from its `otherwise`, whose errors then stand for its own."""
        columns = self._outputs.columns
        self.answers += [_PASSED_OVER] * (len(layout.samples) + bool(layout.vote))
        for index in layout.columns:
            source = layout.fallbacks.get(index)
            self.cells.append(None if source is None else self.cells[source])
            if source is not None and columns[index].is_value:
                self.answers[columns[index].answer_index] = Answer(
                    error=self.answers[columns[source].answer_index].error
                )

    def _cell(self, index: int) -> object:
        outputs = self._outputs
        column = outputs.columns[index]
        answer = self.answers[column.answer_index]
        if index in outputs.cut_columns:
            return ", ".join(outputs.cuts(index, self.answers)) or None
        if not answer.fills_cells:
            return None
        if column.getter:
            return column.getter(answer)
        task, _ = outputs.samples[column.answer_index]
        return self._prompt_of and self._prompt_of(task, outputs.task_input(column.answer_index, self.row, self.cells))

    def _error_at(self, index: int) -> str | None:
        columns, new_index = self._outputs.columns, index - len(self.row)
        return self.answers[columns[new_index].answer_index].error if 0 <= new_index < len(columns) else None
