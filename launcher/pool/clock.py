"""A clock that stands still while the process is suspended."""

import time

MAX_GAP_SECONDS = 0.5  # the pool polls more often than this


class AwakeClock:
    """Counts the time between readings, but for long gaps. A scheduler that suspends a job stops its workers too."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        read_at = time.monotonic()
        self._seconds += min(read_at - self._read_at, MAX_GAP_SECONDS)
        self._read_at = read_at
        return self._seconds
