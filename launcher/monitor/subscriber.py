"""A viewer's end of a run: of one that it started, or of one that it found."""

import contextlib
import json
import socket
import threading
import time
from collections import deque
from typing import Protocol

from gpuplan.launcher.client import SupervisorClient
from gpuplan.launcher.ipc.commands import RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Detached, Downloading, Failed, Finished, Progress
from gpuplan.launcher.monitor import registry
from gpuplan.launcher.monitor.codec import MALFORMED, decode
from gpuplan.launcher.monitor.run_state import VERSION, Action, RunState
from gpuplan.launcher.monitor.wire import is_own_user

CONNECT_SECONDS = 2
RETRY_SECONDS = 1
KEPT_EVENTS = 40


class Feed(Protocol):
    state: RunState
    owned: bool  # the run stops with this process, unless it is detached first
    connected: bool  # it hears `ask`
    released: bool  # the viewer has no more to do

    def ask(self, action: Action) -> None: ...

    def close(self) -> None: ...


class OwnedRun:
    """Takes a client's events until it is closed, and keeps those that belong in the scrollback."""

    owned = connected = True

    def __init__(self, client: SupervisorClient, order: RunConfig | ServeConfig) -> None:
        self.state = RunState.of(order, client.process.pid)
        self.released = False
        self.unshown: deque[object] = deque(maxlen=KEPT_EVENTS)
        self._client = client
        self._closing = False
        self._reader = threading.Thread(target=self._read, daemon=True)

    def note(self, event: object) -> None:
        self.state = self.state.after(event, time.time())

    def start(self) -> None:
        self._reader.start()

    def ask(self, action: Action) -> None:
        self._client.stop() if action == "stop" else self._client.send(action)

    def close(self) -> None:
        self._closing = True
        self._reader.join()

    def _read(self) -> None:
        while not self._closing and not self.released:
            event = self._client.next_event(RETRY_SECONDS)
            if event is not None and not isinstance(event, Progress | Downloading):
                self.unshown.append(event)
            self.released = isinstance(event, Finished | Failed | Detached)
            self.note(event)


class FoundRun:
    """Follows the run's socket. Where that cannot be reached, as from another host, it follows the files."""

    owned = released = False

    def __init__(self, run: RunState) -> None:
        self.state = registry.stored(run)
        self.connected = False
        self._connection: socket.socket | None = None
        self._closing = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def ask(self, action: Action) -> None:
        with contextlib.suppress(OSError):
            if self._connection:
                self._connection.send(f"{action}\n".encode(), socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(OSError):
            if self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)

    def _follow(self) -> None:
        while not self.state.ended and not self._closing.is_set():
            if registry.is_local(self.state):
                with contextlib.suppress(OSError, *MALFORMED), socket.socket(socket.AF_UNIX) as connection:
                    self._listen(connection)
                self.connected = False
            if not self.state.ended and not self._closing.wait(RETRY_SECONDS):
                self.state = registry.stored(self.state)

    def _listen(self, connection: socket.socket) -> None:
        connection.settimeout(CONNECT_SECONDS)
        with registry.socket_address(self.state.id) as address:
            connection.connect(address)
        connection.settimeout(None)
        self._connection = connection
        if not is_own_user(connection):
            return
        with connection.makefile("rb") as lines:
            for message in map(json.loads, lines):
                if message["version"] != VERSION or self._closing.is_set():
                    return
                changes = message["run"]
                self.state = self.state.with_changes(changes) if self.connected else decode(RunState, changes)
                self.connected = True
