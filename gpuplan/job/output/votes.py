"""One answer from several of a row's: the majority of `n` samples, and a comparison's verdict over both orders."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from gpuplan.job.output.answers import NOT_REACHED, Answer, CellGetter, OutputColumn, value_name
from gpuplan.job.spec.task import SIDES, VERDICT, Task

DECIMALS = 6
TIE = "tie"


@dataclass(frozen=True)
class Vote:
    """The columns that a task's answers fill together, and the answer from which those take their cells."""

    columns: Sequence[OutputColumn]
    count: Callable[[Sequence[Answer]], Answer]


def vote_of(task: Task, columns: Sequence[OutputColumn]) -> Vote | None:
    """`columns` are those of one answer. None if the task has nothing to vote on."""
    if task.compare:
        return _verdict(task)
    labels = [
        column
        for column in columns
        if column.is_value and column.type is not object and (task.fields or column.binning)
    ]
    return _majority(labels) if task.n > 1 and labels else None


def _majority(labels: Sequence[OutputColumn]) -> Vote:
    """A failed sample is a vote for nothing. Of values with equal votes, the one that was sampled first wins."""
    getters = [label.getter for label in labels if label.getter]

    def count(answers: Sequence[Answer]) -> Answer:
        valid = [answer for answer in answers if not answer.error]
        if any(answer.error == NOT_REACHED for answer in answers):
            return Answer(error=NOT_REACHED)
        if not valid:
            return Answer(error=answers[0].error)
        cells = []
        for getter in getters:
            value, votes = Counter(map(getter, valid)).most_common(1)[0]
            cells += [value, round(votes / len(answers), DECIMALS)]
        return Answer(extra={"cells": cells})

    columns = []
    for index, label in enumerate(labels):
        columns.append(replace(label, getter=_cell(2 * index)))
        columns.append(OutputColumn(name=f"{label.name}_share", type=float, getter=_cell(2 * index + 1)))
    return Vote(columns, count)


def _verdict(task: Task) -> Vote:
    """A column wins if both orders choose it. The probability is the likelier column's, as the mean of both orders."""

    def count(answers: Sequence[Answer]) -> Answer:
        if error := next((answer.error for answer in answers if answer.error), None):
            return Answer(error=error)
        chooses_first = []
        first_probabilities = []
        for answer, side_of_first in zip(answers, SIDES, strict=True):
            side, probability = answer.extra["fields"][VERDICT]
            chooses_first.append(side == side_of_first)
            first_probabilities.append(probability if side == side_of_first else 1 - probability)
        first, second = task.compare
        winner = {2: first, 1: TIE, 0: second}[sum(chooses_first)]
        mean = fmean(first_probabilities)
        return Answer(extra={"cells": [winner, round(max(mean, 1 - mean), DECIMALS)]})

    name = value_name(task, VERDICT)
    options = (*task.compare, TIE)
    winner = OutputColumn(name=name, type=str, getter=_cell(0), binning="values", is_value=True, options=options)
    return Vote([winner, OutputColumn(name=f"{name}_prob", type=float, getter=_cell(1))], count)


def _cell(index: int) -> CellGetter:
    return lambda answer: answer.extra["cells"][index]
