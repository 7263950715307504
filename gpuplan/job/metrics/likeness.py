"""How alike the answers of two runs are, where neither is the truth."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuplan.job.metrics.agreement import Codes, LabelRows
from gpuplan.job.metrics.intervals import Interval, mean_figures, share_interval
from gpuplan.job.metrics.lexical import words
from gpuplan.job.output.answers import Likeness
from gpuplan.job.table import cell_text

CellPair = tuple[object, object]


class Alike(NamedTuple):
    """Two runs' agreement in one column."""

    value: float | None  # None where it is not defined
    interval: Interval
    distances: Sequence[float]  # by row: 0 for equal cells, and more for less alike ones


def compare(likeness: Likeness, pairs: Sequence[CellPair]) -> Alike:
    """A cell that is None, as in a row that has failed, is like no other."""
    if likeness == "pearson":
        return _correlated(pairs)
    if likeness == "exact":
        is_equal = [one == other for one, other in pairs]
        share = sum(is_equal) / len(pairs) if pairs else None
        return Alike(share, share_interval(sum(is_equal), len(pairs)), [1 - equal for equal in is_equal])
    score = {"cosine": _cosine, "word F1": _word_f1, "entities": _entity_f1}[likeness]
    scores = np.array([0.0 if None in pair else 1.0 if pair[0] == pair[1] else score(*pair) for pair in pairs])
    figures = mean_figures(scores)
    return Alike(figures["mean"], figures["intervals"]["mean"], np.nan_to_num(1 - scores).tolist())


def _word_f1(one: object, other: object) -> float:
    """The F1 of two texts' words, whatever their case and order."""
    return _f1(*(Counter(words(cell_text(text).casefold())) for text in (one, other)))


def _entity_f1(one: Any, other: Any) -> float:
    return _f1(*(Counter((found["start"], found["end"], found["label"]) for found in side) for side in (one, other)))


def _f1(first: Counter[Any], second: Counter[Any]) -> float:
    total = first.total() + second.total()
    return 2 * (first & second).total() / total if total else 1.0


def _cosine(one: object, other: object) -> float:
    """NaN for vectors of different lengths."""
    first, second = np.array(one, dtype=np.float64), np.array(other, dtype=np.float64)
    if first.shape != second.shape:
        return np.nan
    return float(first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30))


def _correlated(pairs: Sequence[CellPair]) -> Alike:
    codes = Codes()
    whole = [[codes.of(cell) for cell in pair] for pair in pairs if None not in pair]
    figures = LabelRows(list(np.array(whole, dtype=np.int64).reshape(-1, 2).T), codes.numbers()).measure(["pearson"])
    numbers = np.array(pairs, dtype=np.float64).reshape(-1, 2)
    distances = np.nan_to_num(np.abs(numbers[:, 0] - numbers[:, 1]), nan=np.inf)
    return Alike(figures["pearson"], figures["intervals"]["pearson"], distances.tolist())
