"""The output's rows, in input order: the row store's cells joined with the journal's answers and scores."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.table.table import Row
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.output.assembly import AnsweredRow, Pair
from gpuplan.launcher.offline.output.sheet_limits import overlong_error
from gpuplan.launcher.offline.output.tally import Tally
from gpuplan.launcher.offline.storage.journal import METRICS, Journal
from gpuplan.launcher.offline.storage.work_items import Earlier


class AnswerSource(Protocol):
    """A step that answers work items."""

    def answers_by_row(self) -> Iterator[dict[int, Answer]]: ...


class OutputRows:
    """A view that is read afresh at each pass, a row at a time."""

    def __init__(self, chain: Chain, journal: Journal, sources: Sequence[AnswerSource]) -> None:
        """`sources` are the steps whose answers it shows, in their order."""
        self.chain = chain
        self.outputs = chain.outputs
        self._sources = tuple(sources)
        self._scores = journal.section(METRICS)

    def earlier(self, tasks: Sequence[int]) -> Iterator[Earlier]:
        """What the steps have made of each row, as far as these tasks use it."""
        outputs = self.outputs
        readers = [reader for task in tasks for reader in (outputs.inputs[task], outputs.layouts[task].row_filter)]
        used = {column for reader in readers for column in reader.earlier_columns}
        uses_prompts = any(outputs.columns[column].getter is None for column in used)
        for answered in self._answered(uses_prompts):
            kept = tuple(cell if column in used else None for column, cell in enumerate(answered.cells))
            yield Earlier(kept, [answer_index for answer_index, answer in enumerate(answered.answers) if answer.error])

    def pairs_by_row(self) -> Iterator[list[Pair]]:
        """What there is to score in each row."""
        for answered in self._answered("prompt" in self.chain.job.include):
            yield list(filter(None, answered.pairs()))

    def rows(self, tally: Tally | None = None, whole_table: str | None = None) -> Iterator[Row]:
        """Each row's kept cells, answers, scores and error. They are counted in `tally` as they are read.

        For a workbook, `whole_table` names the file that has the cells which it cuts.
        """
        for index, answered in zip(self.chain.row_store.chosen, self._answered(with_prompts=True), strict=True):
            answered.add_scores(self._scores.answer)
            if tally and whole_table and (error := overlong_error(self.outputs.names, answered.cells, whole_table)):
                tally.overlong += 1
                answered.answers.append(Answer(error=error))
            if tally:
                tally.add(index + 1, answered)
            yield answered.output()

    def _answered(self, with_prompts: bool) -> Iterator[AnsweredRow]:
        sources = (source.answers_by_row() for source in self._sources)
        for row, *found in zip(self.chain.row_store.rows(), *sources, strict=True):
            by_index = {answer_index: answer for answers in found for answer_index, answer in answers.items()}
            yield AnsweredRow(self.outputs, row, by_index, self._prompt if with_prompts else None)

    def _prompt(self, task: int, cells: RowInput) -> str:
        return self.chain.processors[task].shown(cells)
