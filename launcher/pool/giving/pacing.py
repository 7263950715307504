"""How soon memory that was given is taken back."""

import time

MIN_SECONDS = 2.0
MAX_SECONDS = 120.0


class Pacing:
    """Each change of size empties the KV cache. So the wait doubles whenever memory is wanted again soon after."""

    def __init__(self) -> None:
        self._wait_seconds = MIN_SECONDS
        self._gave_at = -MAX_SECONDS
        self._took_at: float | None = None  # since it last gave

    @property
    def may_take_back(self) -> bool:
        return time.monotonic() >= self._gave_at + self._wait_seconds

    def gave(self) -> None:
        self._gave_at = time.monotonic()
        if self._took_at is not None:
            was_soon = self._gave_at < self._took_at + MAX_SECONDS
            self._wait_seconds = min(2 * self._wait_seconds, MAX_SECONDS) if was_soon else MIN_SECONDS
        self._took_at = None

    def took_back(self) -> None:
        self._took_at = time.monotonic()
