"""SIGTERM and SIGINT in the supervisor: at once where nothing can be lost, else at the next safe point."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    """Raised by a stop signal, where nothing can be lost."""


class RunControl:
    """Whether the user has asked the run to stop or to pause. Signals and viewers set it; the main thread reads it."""

    def __init__(self) -> None:
        self.stop_requested = False
        self.paused = False  # while set, no further row is begun; the model stays loaded
        self._deferring = False

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._handle)

    @contextmanager
    def deferred(self, deferring: bool = True) -> Iterator[None]:
        """While deferring, a signal only sets `stop_requested`."""
        before = self._deferring
        self._deferring = deferring
        try:
            if self.stop_requested and not deferring:
                raise Stopped
            yield
        finally:
            self._deferring = before

    def _handle(self, *_: object) -> None:
        first = not self.stop_requested
        self.stop_requested = True
        if first and not self._deferring:
            raise Stopped
