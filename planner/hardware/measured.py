"""What earlier runs have measured, as corrections to the time model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

MAX_SIZE_RATIO = 4  # a run says something of other models up to so many times larger or smaller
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
    factors: dict[int, float]  # by log2 of a step's tokens

    def factor(self, tokens: float) -> float:
        """The factor for a step of any size: between two measured sizes it is interpolated, and beyond them constant."""
        points = sorted(self.factors.items())
        size = min(max(math.log2(max(1.0, tokens)), points[0][0]), points[-1][0])
        for (low, low_factor), (high, high_factor) in pairwise(points):
            if size <= high:
                return low_factor + (high_factor - low_factor) * (size - low) / (high - low)
        return points[0][1]

    def updated(self, load_seconds: float, factors: Mapping[int, float]) -> "MeasuredSpeed":
        """With a later run's measurements."""
        drift = math.exp(sum(math.log(factor / self.factor(2**size)) for size, factor in factors.items()) / len(factors))
        drifted = {size: factor * drift**NEW_WEIGHT for size, factor in self.factors.items()}
        blended = {size: _blend(self.factor(2**size), factor) for size, factor in factors.items()}
        return MeasuredSpeed(self.setting, _blend(self.load_seconds, load_seconds), drifted | blended)


def closest(measured: Iterable[MeasuredSpeed], wanted: Setting) -> MeasuredSpeed | None:
    """The measurement of this setting, or else of the model nearest in size, with all else the same."""

    def distance(speed: MeasuredSpeed) -> float:
        return abs(math.log(speed.setting.parameters / wanted.parameters))

    alike = (
        speed
        for speed in measured
        if (speed.setting.device, speed.setting.backend, speed.setting.precision)
        == (wanted.device, wanted.backend, wanted.precision)
        and distance(speed) <= math.log(MAX_SIZE_RATIO)
    )
    return min(alike, key=distance, default=None)


def _blend(old: float, new: float) -> float:
    return float(old ** (1 - NEW_WEIGHT) * new**NEW_WEIGHT)
