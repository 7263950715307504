"""How fast a count has been growing lately."""

import time
from collections import deque

RATE_SECONDS = 20


class ThroughputMeter:
    def __init__(self) -> None:
        self._history: deque[tuple[float, int]] = deque()

    def update(self, total: int) -> float:
        """Note the count, and return its growth a second over the last `RATE_SECONDS`."""
        now = time.monotonic()
        self._history.append((now, total))
        while len(self._history) > 2 and self._history[1][0] < now - RATE_SECONDS:
            self._history.popleft()
        then, total_then = self._history[0]
        return (total - total_then) / max(now - then, 1e-3)
