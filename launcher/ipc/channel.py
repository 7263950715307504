"""A connection to another process that never blocks its owner, even if that process has frozen."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Generic, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Closed:
    """Delivered last, once the other end has gone."""


@dataclass(frozen=True)
class WorkerPipes:
    """A worker's ends of its pipes. The dictionaries are by the rank at the other end."""

    supervisor: Connection
    commands: dict[int, Connection]  # the driver rank's to each other rank; another rank's to the driver
    tensors: dict[int, Connection]  # to every other rank, where the route is through host memory


class Channel(Generic[Sent, Received]):
    """Pickles messages both ways, with a thread for each direction. `deliver` is called on the reading one."""

    def __init__(self, connection: Connection, deliver: Callable[[Received | Closed], None]) -> None:
        self._connection = connection
        self._outbox: SimpleQueue[Sent | threading.Event | Closed] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()

    def send(self, message: Sent) -> None:
        self._outbox.put(message)

    def send_and_wait(self, message: Sent, timeout_seconds: float = 60) -> None:
        """Return only once the message is in the pipe, where it outlasts this process."""
        written = threading.Event()
        self._outbox.put(message)
        self._outbox.put(written)
        written.wait(timeout_seconds)

    def flush(self, timeout_seconds: float = 5) -> None:
        """Send what is queued, and nothing after it."""
        self._outbox.put(Closed())
        self._writer.join(timeout_seconds)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while not isinstance(message := self._outbox.get(), Closed):
                if isinstance(message, threading.Event):
                    message.set()
                else:
                    self._connection.send(message)

    def _read(self, deliver: Callable[[Received | Closed], None]) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    deliver(self._connection.recv())
        finally:
            self._outbox.put(Closed())
            deliver(Closed())
