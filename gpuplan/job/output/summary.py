"""A column's mean, spread, histogram and intervals, in constant memory."""

import math
from collections import Counter
from typing import Any

from gpuplan.job.metrics.intervals import MANY_ROWS, Interval, mean_interval, normal_interval, share_interval
from gpuplan.job.output.answers import Binning

BINS = 10  # of a metric's histogram, from 0 to 1
MAX_RANGE_BINS = 20
NARROWEST_BIN = 2.0**-10
MAX_LABEL_INTERVALS = 20


class Summary:
    """Running statistics of one output column, whose values are all numbers or all labels."""

    def __init__(self, binning: Binning) -> None:
        self._binning = binning
        self._width = NARROWEST_BIN  # of the bins that follow the values' range
        self.count = 0
        self._mean = 0.0
        self._squared_deviations = 0.0
        self._histogram: Counter[Any] = Counter()
        self._first_numbers: list[float] = []  # as many as a bootstrap is used for

    def add(self, value: object) -> None:
        if value is None or (isinstance(value, float) and not math.isfinite(value * value)):
            return
        if isinstance(value, bool):
            value = str(value).lower()
        self.count += 1
        self._histogram[self._bin_of(value)] += 1
        while self._binning == "range" and max(self._histogram) - min(self._histogram) >= MAX_RANGE_BINS:
            self._widen()
        if isinstance(value, int | float):  # Welford's method
            delta = value - self._mean
            self._mean += delta / self.count
            self._squared_deviations += delta * (value - self._mean)
            if self.count < MANY_ROWS:
                self._first_numbers.append(value)

    def intervals(self) -> dict[str, Interval]:
        """Of the mean; or for labels, of the share of each of the commonest."""
        if not self._first_numbers:
            commonest = self._histogram.most_common(MAX_LABEL_INTERVALS)
            return {label: share_interval(rows, self.count) for label, rows in commonest}
        if self._binning == "values" and self._histogram.keys() <= {0, 1}:
            return {"mean": share_interval(self._histogram[1], self.count)}
        if self.count < MANY_ROWS:
            return {"mean": mean_interval(self._first_numbers)}
        return {"mean": normal_interval(self._mean, self._deviation, self.count)}

    @property
    def _deviation(self) -> float:
        return math.sqrt(self._squared_deviations / max(1, self.count - 1))

    def to_json(self) -> dict[str, Any]:
        bins = sorted(self._histogram)
        mean = None
        std = None
        if bins and not isinstance(bins[0], str):
            mean = self._mean
            std = self._deviation
            bins = list(range(BINS) if self._binning == "tenths" else range(bins[0], bins[-1] + 1))
        histogram = {self._name_of(key): self._histogram[key] for key in bins}
        return {"count": self.count, "mean": mean, "std": std, "histogram": histogram}

    def _bin_of(self, value: Any) -> Any:
        """A bin's number, or with `values` the value itself."""
        if self._binning == "tenths":
            return min(max(int(value * BINS), 0), BINS - 1)
        return int(value // self._width) if self._binning == "range" else value

    def _name_of(self, key: Any) -> str:
        """A bin is named for its lower edge."""
        if self._binning == "tenths":
            return str(key / BINS)
        return f"{key * self._width:.10g}" if self._binning == "range" else str(key)

    def _widen(self) -> None:
        self._width *= 2
        narrow, self._histogram = self._histogram, Counter()
        for key, count in narrow.items():
            self._histogram[key // 2] += count
