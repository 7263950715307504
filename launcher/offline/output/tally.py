"""Count the output's rows as they are written, for the report."""

from collections import Counter

from gpuplan.job.output.answers import EMPTY, NOT_REACHED, PASSED_OVER
from gpuplan.launcher.ipc.report import RowError
from gpuplan.launcher.offline.output.assembly import AnsweredRow
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.output.statistics import Statistics

ERRORS_SHOWN = 3


class Tally:
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self.failed = 0
        self.not_reached = 0
        self.empty = 0
        self.left_out = 0  # by every task's `where`
        self.cut_off = 0
        self.truncated = 0
        self.overlong = 0  # with a cell that a workbook cannot hold
        self.cuts = {column: Counter[str]() for column in outputs.cut_columns}
        self.errors: list[RowError] = []  # the first few
        self.statistics = Statistics(outputs)

    def add(self, number: int, answered: AnsweredRow) -> None:
        answers = answered.answers
        errors = {answer.error for answer in answers}
        if errors - {None, EMPTY, NOT_REACHED, PASSED_OVER}:
            self.failed += 1
            if len(self.errors) < ERRORS_SHOWN:
                failure = next(error for error in answered.errors if error not in (EMPTY, NOT_REACHED))
                self.errors.append(RowError(row=number, error=failure))
        elif NOT_REACHED in errors:
            self.not_reached += 1
        elif errors == {PASSED_OVER}:
            self.left_out += 1
        elif errors - {PASSED_OVER} == {EMPTY}:
            self.empty += 1
        self.cut_off += any(answer.finish_reason == "length" for answer in answers)
        self.truncated += any("truncated" in answer.extra for answer in answers)
        for column, counts in self.cuts.items():
            if answered.cells[column]:
                counts.update(self._outputs.cuts(column, answers))
        self.statistics.add(answered)
