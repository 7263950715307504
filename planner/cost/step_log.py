"""A replica's forward passes and their times, summed by size, for the time model to learn from."""

import time
from dataclasses import dataclass
from typing import NamedTuple

MIN_STEPS_TO_TRIM = 4


class StepShape(NamedTuple):
    """The work in a forward pass."""

    tokens: float
    rows: float  # that get logits
    context: float  # the mean position of its tokens
    is_decode: bool  # each sequence has one token


@dataclass(frozen=True)
class StepTotals:
    """Sums over steps of about one size."""

    steps: int = 0
    decode_steps: int = 0
    tokens: float = 0.0
    rows: float = 0.0
    context: float = 0.0
    seconds: float = 0.0
    longest_seconds: float = 0.0

    def plus(self, step: StepShape, seconds: float) -> "StepTotals":
        return StepTotals(
            steps=self.steps + 1,
            decode_steps=self.decode_steps + step.is_decode,
            tokens=self.tokens + step.tokens,
            rows=self.rows + step.rows,
            context=self.context + step.context,
            seconds=self.seconds + seconds,
            longest_seconds=max(self.longest_seconds, seconds),
        )

    @property
    def mean_step(self) -> StepShape:
        steps = self.steps
        return StepShape(self.tokens / steps, self.rows / steps, self.context / steps, 2 * self.decode_steps > steps)

    @property
    def mean_seconds(self) -> float:
        """Without the longest step, which may have compiled a kernel, captured a graph or been suspended."""
        if self.steps < MIN_STEPS_TO_TRIM:
            return self.seconds / self.steps
        return (self.seconds - self.longest_seconds) / (self.steps - 1)


class StepLog:
    """Charges each step with the time since the last, so that the work between steps counts too."""

    def __init__(self) -> None:
        self._totals: dict[int, StepTotals] = {}  # by the bit length of a step's tokens
        self._since = time.monotonic()

    @property
    def totals(self) -> tuple[StepTotals, ...]:
        return tuple(self._totals.values())

    def restart_clock(self) -> None:
        """Call it after a time with no work."""
        self._since = time.monotonic()

    def record(self, step: StepShape) -> None:
        """Call it once the device has finished the step."""
        now = time.monotonic()
        size = int(step.tokens).bit_length()
        self._totals[size] = self._totals.get(size, StepTotals()).plus(step, now - self._since)
        self._since = now
