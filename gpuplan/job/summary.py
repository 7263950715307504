"""A column's mean, spread and histogram, in constant memory."""

import math
from collections import Counter
from typing import Any

BINS = 10  # from 0 to 1, for a metric


class Summary:
    def __init__(self) -> None:
        self.count = 0
        self._mean = self._squares = 0.0
        self._bars: Counter[Any] = Counter()

    def add(self, value: object) -> None:
        if value is None:
            return
        self.count += 1
        self._bars[min(max(int(value * BINS), 0), BINS - 1) / BINS if isinstance(value, float) else value] += 1
        if isinstance(value, int | float):  # Welford's method
            step = value - self._mean
            self._mean += step / self.count
            self._squares += step * (value - self._mean)

    def to_json(self) -> dict[str, Any]:
        bars = sorted(self._bars)
        numeric = bool(bars) and not isinstance(bars[0], str)
        if numeric:
            bars = [n / BINS for n in range(BINS)] if isinstance(bars[0], float) else list(range(bars[0], bars[-1] + 1))
        return {
            "count": self.count,
            "mean": self._mean if numeric else None,
            "std": math.sqrt(self._squares / max(1, self.count - 1)) if numeric else None,
            "histogram": {str(bar): self._bars[bar] for bar in bars},
        }
