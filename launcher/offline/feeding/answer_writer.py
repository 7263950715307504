"""Sync answers to the journal in batches. At thousands of rows a second, a sync for each would be the bottleneck."""

import time

from gpuplan.job.output.answers import Answer
from gpuplan.launcher.offline.storage.journal import JournalSection

SAVING_SHARE = 0.1  # of the time
MAX_UNSAVED_SECONDS = 1.0


class AnswerWriter:
    def __init__(self, section: JournalSection) -> None:
        self._section = section
        self.unsaved: list[tuple[bytes, Answer]] = []
        self._save_at = 0.0

    def save_if_due(self) -> None:
        if time.monotonic() >= self._save_at:
            self.save()

    def save(self) -> None:
        if not self.unsaved:
            return
        started = time.monotonic()
        self._section.record(self.unsaved)
        self.unsaved.clear()
        ended = time.monotonic()
        self._save_at = ended + min(MAX_UNSAVED_SECONDS, (ended - started) / SAVING_SHARE)
