"""A viewer's end of a run: of one that it started, or of one that it found."""

import contextlib
import logging
import socket
import threading
import time
from collections import deque
from typing import Protocol

from gpuplan.launcher.client import SupervisorClient
from gpuplan.launcher.ipc.commands import RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Detached, Downloading, Failed, Finished, Progress
from gpuplan.launcher.monitor import registry, serialization
from gpuplan.launcher.monitor.publisher import is_own_user
from gpuplan.launcher.monitor.run_state import Action, RunState

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 2
RETRY_SECONDS = 1
MAX_SCROLLBACK_EVENTS = 40


class Feed(Protocol):
    """A run's latest state, and a way to steer it. A thread replaces `state`, and the screen polls it."""

    state: RunState
    owned: bool  # the run stops with this process, unless it is detached first
    connected: bool  # `send` reaches the run
    released: bool  # the viewer has no more to do

    def send(self, action: Action) -> None: ...

    def close(self) -> None: ...


class OwnedRun:
    """A run that this process started. Reads the client's events, and keeps in `unshown` those for the scrollback."""

    owned = True
    connected = True

    def __init__(self, client: SupervisorClient, config: RunConfig | ServeConfig) -> None:
        self.state = RunState.of(config, client.process.pid)
        self.released = False
        self.unshown: deque[object] = deque(maxlen=MAX_SCROLLBACK_EVENTS)
        self._client = client
        self._closing = False
        self._reader = threading.Thread(target=self._read, daemon=True)

    def note(self, event: object) -> None:
        self.state = self.state.after(event, time.time())

    def start(self) -> None:
        self._reader.start()

    def send(self, action: Action) -> None:
        if action == "stop":
            self._client.stop()
        else:
            self._client.send(action)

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
    """A run from the registry. Follows its socket, or polls its files if that is out of reach, as on another host."""

    owned = False
    released = False

    def __init__(self, run: RunState) -> None:
        self.state = registry.reload(run)
        self.connected = False
        self._connection: socket.socket | None = None
        self._closing = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def send(self, action: Action) -> None:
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
                try:
                    with socket.socket(socket.AF_UNIX) as connection:
                        self._read_states(connection)
                except (OSError, ValueError) as error:
                    logger.debug("cannot follow the socket of run %s: %s", self.state.id, type(error).__name__)
                self.connected = False
            if not self.state.ended and not self._closing.wait(RETRY_SECONDS):
                self.state = registry.reload(self.state)

    def _read_states(self, connection: socket.socket) -> None:
        connection.settimeout(CONNECT_SECONDS)
        with registry.socket_address(self.state.id) as address:
            connection.connect(address)
        connection.settimeout(None)
        self._connection = connection
        if not is_own_user(connection):
            return
        with connection.makefile("rb") as lines:
            for line in lines:
                if self._closing.is_set():
                    return
                # The first line is the whole state, and the rest are changes.
                self.state = serialization.loads(line, onto=self.state if self.connected else None)
                self.connected = True
