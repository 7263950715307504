"""A column's mean, spread and histogram, in constant memory."""

import math
from collections import Counter
from typing import Any

BINS = 10  # of a metric's histogram, from 0 to 1


class Summary:
    """Running statistics of one output column, whose values are all scores, all integers or all choices."""

    def __init__(self) -> None:
        self.count = 0
        self._mean = 0.0
        self._squared_deviations = 0.0
        self._histogram: Counter[Any] = Counter()

    def add(self, value: object) -> None:
        if value is None:
            return
        self.count += 1
        self._histogram[_bin_of(value)] += 1
        if isinstance(value, int | float):  # Welford's method
            delta = value - self._mean
            self._mean += delta / self.count
            self._squared_deviations += delta * (value - self._mean)

    def to_json(self) -> dict[str, Any]:
        bins = sorted(self._histogram)
        mean = None
        std = None
        if bins and not isinstance(bins[0], str):
            mean = self._mean
            std = math.sqrt(self._squared_deviations / max(1, self.count - 1))
            bins = _with_empty_bins(bins)
        histogram = {str(key): self._histogram[key] for key in bins}
        return {"count": self.count, "mean": mean, "std": std, "histogram": histogram}


def _with_empty_bins(bins: list[Any]) -> list[Any]:
    """Every bin of a numeric histogram: from 0 to 1 for scores, and from the least to the greatest for integers."""
    if isinstance(bins[0], float):
        return [i / BINS for i in range(BINS)]
    return list(range(bins[0], bins[-1] + 1))


def _bin_of(value: object) -> object:
    """The lower edge of a score's bin. An integer or a choice is its own bin."""
    if not isinstance(value, float):
        return value
    index = min(max(int(value * BINS), 0), BINS - 1)
    return index / BINS
