"""Estimate the time that a table has left, from the work that is done."""

import time

# Work is counted in bytes of prompt: about 4 a token, and a new token costs two of a prompt's.
BYTES_A_NEW_TOKEN = 8


class TimeLeft:
    def __init__(self, items: int, prompt_bytes: int, max_new_tokens: int) -> None:
        self._answer_work = BYTES_A_NEW_TOKEN * max_new_tokens
        self._total_work = prompt_bytes + items * self._answer_work
        self._done_work = 0
        self._paused_seconds = 0.0
        self._estimated_at: float | None = None

    def finish(self, prompt_bytes: int) -> None:
        """Count one work item as done."""
        self._done_work += prompt_bytes + self._answer_work

    def estimate(self, ready_at: float, in_flight: int, unfinished_tokens: int, paused: bool) -> float | None:
        """Seconds left at the pace since `ready_at`, pauses left out. None until an item is done."""
        now = time.monotonic()
        if paused and self._estimated_at is not None:
            self._paused_seconds += now - self._estimated_at
        self._estimated_at = now
        if not self._done_work:
            return None
        # Long answers all end late, so what has been written of them counts too.
        work = self._done_work + min(BYTES_A_NEW_TOKEN * unfinished_tokens, in_flight * self._answer_work)
        seconds = max(1e-3, now - ready_at - self._paused_seconds)
        return (self._total_work - work) / (work / seconds)
