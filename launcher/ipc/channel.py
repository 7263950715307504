"""A connection to another process that never blocks its owner, even if that process has frozen."""

import contextlib
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue


class Closed:
    """Delivered last, once the other end has gone."""


class Channel:
    def __init__(self, connection: Connection, deliver: Callable[[object], None]) -> None:
        self._connection = connection
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def flush(self, timeout_seconds: float = 5) -> None:
        """Send what is queued, and nothing after it."""
        self._outbox.put(Closed)
        self._writer.join(timeout_seconds)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not Closed:
                self._connection.send(message)

    def _read(self, deliver: Callable[[object], None]) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    deliver(self._connection.recv())
        finally:
            self._outbox.put(Closed)
            deliver(Closed())
