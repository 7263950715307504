"""What earlier runs have measured, as corrections to the time model."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, geometric_mean

MAX_SIZE_RATIO = 4  # a run says something of other models up to so many times larger or smaller
QUANTILES = 32
NEW_WEIGHT = 0.7  # of a new measurement, against the earlier ones together


@dataclass(frozen=True)
class Setting:
    device: str  # its name
    backend: str
    precision: str
    parameters: int  # which tell the model


@dataclass(frozen=True)
class MeasuredSpeed:
    """A setting's time to load, and its steps' measured time over the predicted."""

    setting: Setting
    load_seconds: float
    factors: dict[float, float]  # by log2 of a step's tokens

    def factor(self, tokens: float) -> float:
        """The factor for a step of any size: interpolated between the measured sizes, and constant beyond them."""
        points = sorted(self.factors.items())
        size = min(max(math.log2(max(1.0, tokens)), points[0][0]), points[-1][0])
        for (low, low_factor), (high, high_factor) in pairwise(points):
            if size <= high:
                return low_factor + (high_factor - low_factor) * (size - low) / (high - low)
        return points[0][1]

    def updated(self, later: "MeasuredSpeed") -> "MeasuredSpeed":
        """With a later run's measurements. Sizes that it did not run move as far as its others have, on average."""
        drift = geometric_mean(factor / self.factor(2**size) for size, factor in later.factors.items())
        kept = {
            size: factor * drift**NEW_WEIGHT
            for size, factor in self.factors.items()
            if all(abs(size - other) >= 0.5 for other in later.factors)
        }
        blended = {size: _blend(self.factor(2**size), factor) for size, factor in later.factors.items()}
        return MeasuredSpeed(self.setting, _blend(self.load_seconds, later.load_seconds), kept | blended)


@dataclass(frozen=True)
class AnswerLengths:
    """How long one task's answers were, in tokens."""

    limit: int
    quantiles: tuple[int, ...]

    @classmethod
    def of(cls, counts: Mapping[int, int], limit: int) -> "AnswerLengths":
        """`counts` has the number of answers of each length."""
        lengths = sorted(counts)
        totals = list(accumulate(counts[length] for length in lengths))
        ranks = ((i + 0.5) / QUANTILES * totals[-1] for i in range(QUANTILES))
        return cls(limit, tuple(lengths[bisect_left(totals, rank)] for rank in ranks))

    def mean(self, limit: int) -> float:
        """The mean under any limit. An answer that was cut off is taken to run to the new one."""
        return fmean(limit if length >= self.limit else min(length, limit) for length in self.quantiles)


def closest(measured: Iterable[MeasuredSpeed], wanted: Setting) -> MeasuredSpeed | None:
    """The measurement of this setting, or else of the model nearest in size on the same device and backend.

    Failing one in the same precision, another's stands in. Or a slow device would look quick in all that it never ran.
    """

    def distance(speed: MeasuredSpeed) -> float:
        return abs(math.log(speed.setting.parameters / wanted.parameters))

    alike = (
        speed
        for speed in measured
        if (speed.setting.device, speed.setting.backend) == (wanted.device, wanted.backend)
        and distance(speed) <= math.log(MAX_SIZE_RATIO)
    )
    return min(alike, key=lambda speed: (speed.setting.precision != wanted.precision, distance(speed)), default=None)


def _blend(old: float, new: float) -> float:
    return float(old ** (1 - NEW_WEIGHT) * new**NEW_WEIGHT)
