"""How well two columns agree over a whole table, with intervals.

Each measure is a function of weighted rows, so that a bootstrap costs no more for a million rows than for their
distinct pairs. The tests hold the values to scikit-learn's and SciPy's.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gpuplan.job.metrics.intervals import Interval, bootstrap_interval, share_interval
from gpuplan.job.table import cell_text

CORRELATIONS = ("pearson", "spearman")
Label = str | float
BLANK = ""  # a prediction that is missing. It equals no reference
_BLANK_CODE = 0


def as_label(cell: object) -> Label | None:
    """A cell as it is compared: a number by its value, and text whatever its case. None if it is empty."""
    if type(cell) is float and math.isfinite(cell):
        return cell
    text = cell_text(cell).strip()
    try:
        number = float(text)
    except ValueError:
        return text.casefold() or None
    return number if math.isfinite(number) else text.casefold()


class Codes:
    """Numbers labels in the order in which they are met, so that a row costs an integer."""

    def __init__(self) -> None:
        self._codes: dict[Label, int] = {BLANK: _BLANK_CODE}

    def of(self, cell: object) -> int:
        if type(cell) is str and cell in self._codes:  # it is its own label
            return self._codes[cell]
        label = as_label(cell)
        return _BLANK_CODE if label is None else self._codes.setdefault(label, len(self._codes))

    def labels(self) -> list[Label]:
        return list(self._codes)

    def numbers(self) -> np.ndarray:
        """By code. NaN for text."""
        return np.array([math.nan if isinstance(label, str) else label for label in self._codes])


class LabelRows:
    """Rows of a reference and of its predictions. A blank prediction is wrong, but a correlation leaves it out."""

    def __init__(self, columns: Sequence[np.ndarray], numbers: np.ndarray) -> None:
        """`columns` hold codes, the reference's first. `numbers` are `Codes.numbers()`."""
        identities = columns[0].astype(np.int64) * len(numbers) + columns[1]
        for column in columns[2:]:  # numbered afresh, so that the product cannot overflow
            identities = np.unique(identities, return_inverse=True)[1] * len(numbers) + column
        _, firsts, self._counts = np.unique(identities, return_index=True, return_counts=True)
        self._reference, *self._predictions = (column[firsts] for column in columns)
        self._numbers = numbers

    def measure(self, names: Collection[str]) -> dict[str, Any]:
        """Of the first prediction: each measure, `count` and `intervals`. What is not defined is None."""
        is_counted = self._is_answered if set(names) <= set(CORRELATIONS) else slice(None)
        values = {name: self._value(name, 0) for name in names}
        intervals = {name: None if value is None else self._interval(name, value) for name, value in values.items()}
        return values | {"count": int(self._counts[is_counted].sum()), "intervals": intervals}

    def difference(self, name: str) -> tuple[float, Interval] | None:
        """The first prediction's measure less the second's, with the interval of rows that are resampled in pairs."""
        first, second = self._value(name, 0), self._value(name, 1)
        if first is None or second is None:
            return None

        def difference(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return self._weighted(name, 0, rows, weights) - self._weighted(name, 1, rows, weights)

        return first - second, bootstrap_interval(difference, self._counts, first - second)

    def doubt(self, names: Collection[str], labels: Sequence[Label]) -> str | None:
        """What makes these measures meaningless, if anything does. `labels` are `Codes.labels()`."""
        sides = [side[self._is_answered] for side in (self._reference, self._predictions[0])]
        if not len(sides[0]):
            return "no row has a value in both columns"
        codes = np.concatenate(sides)
        texts = codes[np.isnan(self._numbers[codes])]
        if set(names) & set(CORRELATIONS) and len(texts):
            return f"`{str(labels[texts[0]])[:40]}` is not a number, so there is no correlation"
        if set(names) - set(CORRELATIONS) and not np.isin(sides[1], self._reference).any():
            other, one = (str(labels[side[0]])[:40] for side in sides)
            return f"the two columns have no label in common (`{one}` beside `{other}`)"
        return None

    @property
    def _is_answered(self) -> np.ndarray:
        return self._predictions[0] != _BLANK_CODE

    def _value(self, name: str, prediction: int) -> float | None:
        if not len(self._counts):
            return None
        (value,) = self._weighted(name, prediction, np.arange(len(self._counts)), self._counts[None])
        return float(value) if math.isfinite(value) else None

    def _interval(self, name: str, value: float) -> Interval:
        if name == "accuracy":
            hits = self._counts[self._reference == self._predictions[0]].sum()
            return share_interval(int(hits), int(self._counts.sum()))
        return bootstrap_interval(lambda rows, weights: self._weighted(name, 0, rows, weights), self._counts, value)

    def _weighted(self, name: str, prediction: int, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The measure under each line of `weights`, which has a column for each of `rows`."""
        expected, predicted = self._reference[rows], self._predictions[prediction][rows]
        with np.errstate(all="ignore"):
            if name not in CORRELATIONS:
                return _of_labels(name, expected, predicted, weights)
            is_answered = predicted != _BLANK_CODE
            sides = [self._numbers[side[is_answered]] for side in (expected, predicted)]
            weights = weights[:, is_answered]
            if not all(len(side) and side.min() < side.max() for side in sides):
                return np.full(len(weights), math.nan)
            if name == "spearman":
                sides = [_ranks(side, weights) for side in sides]
            return _correlation(sides[0], sides[1], weights)


def _of_labels(name: str, expected: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Accuracy, Cohen's kappa, or the macro average of F1."""
    total = weights.sum(axis=1)
    is_hit = expected == predicted
    accuracy = weights[:, is_hit].sum(axis=1) / total
    if name == "accuracy":
        return accuracy
    codes, classes = np.unique([expected, predicted], return_inverse=True)
    expected, predicted = classes.reshape(2, -1)
    num_expected, num_predicted = (_totals(side, weights, len(codes)) for side in (expected, predicted))
    if name == "kappa":
        by_chance = (num_expected * num_predicted).sum(axis=1) / total**2
        return (accuracy - by_chance) / (1 - by_chance)
    f1 = 2 * _totals(expected[is_hit], weights[:, is_hit], len(codes)) / (num_expected + num_predicted)
    return np.nanmean(f1[:, codes != _BLANK_CODE], axis=1)  # over the classes that either side has


def _totals(classes: np.ndarray, weights: np.ndarray, num_classes: int) -> np.ndarray:
    """Each class's weight, in each line."""
    return np.stack([np.bincount(classes, line, num_classes) for line in weights])


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each value's rank in each line. Equal values share the mean of theirs."""
    distinct, classes = np.unique(values, return_inverse=True)
    totals = _totals(classes, weights, len(distinct))
    return (totals.cumsum(axis=1) - totals / 2)[:, classes]


def _correlation(one: np.ndarray, other: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(axis=1, keepdims=True)
    one, other = (side - (shares * side).sum(axis=1, keepdims=True) for side in (one, other))
    spreads = (shares * one**2).sum(axis=1) * (shares * other**2).sum(axis=1)
    return np.clip((shares * one * other).sum(axis=1) / np.sqrt(spreads), -1, 1)
