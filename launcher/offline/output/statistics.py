"""The summary's figures: each score's mean and each agreement, with intervals, by group, and in paired differences."""

import math
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, islice
from typing import Any, TypeVar, cast

import numpy as np

from gpuplan.job.metrics.agreement import Codes, LabelRows, as_label
from gpuplan.job.metrics.intervals import mean_figures
from gpuplan.job.metrics.spec import COLUMNS, MAX_GROUPS
from gpuplan.job.output.summary import Summary
from gpuplan.job.table import cell_text
from gpuplan.launcher.ipc.report import Difference, ScoreSummary
from gpuplan.launcher.offline.output.assembly import AnsweredRow
from gpuplan.launcher.offline.output.columns import Agreement, Comparison, Outputs

MAX_ALL_PAIRED = 4  # predictions of one reference. With more, each is paired with the first alone
_LEFT_OUT = -1  # in place of a row's codes
Measured = TypeVar("Measured", Agreement, Comparison)


class _Groups:
    """The group of each row, by its cell in one column."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._by_row = array("H")

    def add(self, cell: object) -> None:
        name = cell_text(cell).strip() or "(empty)"
        if name not in self._numbers and len(self._numbers) >= MAX_GROUPS:
            name = "(others)"
        self._by_row.append(self._numbers.setdefault(name, len(self._numbers)))

    def masks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each group's name and rows. Numbers come first, in their order."""
        by_row = np.asarray(self._by_row)
        for name in sorted(self._numbers, key=lambda name: (isinstance(label := as_label(name), str), label)):
            yield name, by_row == self._numbers[name]


class Statistics:
    """Takes all of the output's rows before it is asked. It keeps a few bytes of each, for what metrics compare."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._summaries = {outputs.names.index(name): Summary(binning) for name, binning in outputs.summarised.items()}
        self._scores = {
            name: (outputs.names.index(name), array("d")) for one in outputs.comparisons for name in one.columns
        }
        self._codes = Codes()
        self._labels = {agreement: (array("i"), array("i")) for agreement in outputs.agreements}
        measured: list[Agreement | Comparison] = [*outputs.comparisons, *outputs.agreements]
        self._groups = {index: _Groups() for one in measured for index in one.by.values()}

    def add(self, answered: AnsweredRow) -> None:
        cells = answered.cells
        for index, summary in self._summaries.items():
            summary.add(cells[index])
        for index, scores in self._scores.values():
            scores.append(math.nan if cells[index] is None else cast(float, cells[index]))
        for agreement, (references, predictions) in self._labels.items():
            sides = answered.sides(agreement)
            references.append(self._codes.of(sides[0]) if sides else _LEFT_OUT)
            predictions.append(self._codes.of(sides[1]) if sides else _LEFT_OUT)
        for index, groups in self._groups.items():
            groups.add(answered.cell(index))

    def scores(self) -> dict[str, ScoreSummary]:
        names = self._outputs.names
        found = {names[index]: one.to_json() | {"intervals": one.intervals()} for index, one in self._summaries.items()}
        for comparison in (one for one in self._outputs.comparisons if one.by):
            for name in comparison.columns:
                scores = np.asarray(self._scores[name][1])
                found[name]["by"] = {
                    column: {group: mean_figures(scores[rows]) for group, rows in masks}
                    for column, masks in self._masks(comparison.by)
                }
        return cast(dict[str, ScoreSummary], found)

    def agreement(self) -> dict[str, dict[str, Any]]:
        found = {}
        for one, all_rows in self._all_rows.items():
            found[one.title] = all_rows.measure(one.measures)
            if one.by:
                found[one.title]["by"] = {
                    column: {group: self._label_rows([one], rows).measure(one.measures) for group, rows in masks}
                    for column, masks in self._masks(one.by)
                }
        return found

    def differences(self) -> list[Difference]:
        """Of each two predictions of one reference, on the rows that both have."""
        found = []
        for first, second in _paired(
            ((one.reference, one.name, one.encoder), one) for one in self._outputs.comparisons
        ):
            for measure, *names in zip(COLUMNS[first.name], first.columns, second.columns, strict=True):
                minuend, subtrahend = (np.asarray(self._scores[name][1]) for name in names)
                figures = mean_figures(minuend - subtrahend)
                if figures["count"]:
                    found.append(_difference(measure, first, second, figures["mean"], figures["intervals"]["mean"]))
        for one, other in _paired((one.reference, one) for one in self._outputs.agreements):
            rows = self._label_rows([one, other])
            for measure in (name for name in one.measures if name in other.measures):
                if difference := rows.difference(measure):
                    found.append(_difference(measure, one, other, *difference))
        return found

    def doubts(self) -> Iterator[str]:
        """What makes an agreement meaningless."""
        for one, all_rows in self._all_rows.items():
            if doubt := all_rows.doubt(one.measures, self._codes.labels()):
                yield f"Agreement of `{one.title}`: {doubt}."

    @cached_property
    def _numbers(self) -> np.ndarray:
        return self._codes.numbers()

    @cached_property
    def _all_rows(self) -> dict[Agreement, LabelRows]:
        return {one: self._label_rows([one]) for one in self._labels}

    def _masks(self, by: Mapping[str, int]) -> Iterator[tuple[str, Iterator[tuple[str, np.ndarray]]]]:
        return ((column, self._groups[index].masks()) for column, index in by.items())

    def _label_rows(self, agreements: Sequence[Agreement], rows: np.ndarray | slice = slice(None)) -> LabelRows:
        """Those of `rows` that none of the agreements leaves out. The agreements have one reference."""
        codes = [self._labels[agreements[0]][0], *(self._labels[one][1] for one in agreements)]
        columns = np.stack([np.asarray(column)[rows] for column in codes])
        return LabelRows(list(columns[:, (columns != _LEFT_OUT).all(axis=0)]), self._numbers)


def _paired(measured: Iterable[tuple[Hashable, Measured]]) -> Iterator[tuple[Measured, Measured]]:
    """Pairs of those that come with equal keys, and have different predictions."""
    alike: dict[Hashable, dict[int, Measured]] = {}
    for key, one in measured:
        alike.setdefault(key, {}).setdefault(one.prediction, one)
    for by_prediction in alike.values():
        pairs = combinations(by_prediction.values(), 2)  # those with the first come first
        yield from islice(pairs, None if len(by_prediction) <= MAX_ALL_PAIRED else len(by_prediction) - 1)


def _difference(
    measure: str, first: Measured, second: Measured, value: float, interval: list[float] | None
) -> Difference:
    low, high = interval or (None, None)
    return Difference(measure=measure, first=first.title, second=second.title, difference=value, low=low, high=high)
