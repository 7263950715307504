"""The supervisor's end of watching.

The run only replaces one immutable state. Each viewer has a thread that sends what has changed since it last
got through, so a viewer that stops reading has no queue to fill, and holds up nobody else.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpuplan.launcher.ipc.events import Notice
from gpuplan.launcher.monitor import registry
from gpuplan.launcher.monitor.run_state import VERSION, RunState
from gpuplan.launcher.monitor.wire import is_own_user

MAX_VIEWERS = 32
SEND_SECONDS = 0.5
RECORD_SECONDS = 3
RECORDS_TO_DETAILS = 10
CLOSE_SECONDS = 2  # for a cache on a network mount
FAREWELL_SECONDS = 0.2


class Publisher:
    def __init__(self, state: RunState, obey: Callable[[str], None], tell: Callable[[Notice], None]) -> None:
        self.state, self._obey, self._tell = state, obey, tell
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._senders: list[threading.Thread] = []
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # no more threads are allowed
            self._keeper.start()

    def publish(self, event: object) -> None:
        with self._lock, contextlib.suppress(Exception):
            self.state = self.state.after(event, time.time())

    def close(self) -> None:
        self._closing.set()
        if self._keeper.is_alive():
            self._keeper.join(CLOSE_SECONDS)
        deadline = time.monotonic() + FAREWELL_SECONDS
        for sender in self._senders:
            sender.join(max(0.0, deadline - time.monotonic()))

    def _keep(self) -> None:
        """All that touches a disk is here, since a mount can hang."""
        with contextlib.ExitStack() as stack:
            try:
                self._listen(stack)
            except (OSError, RuntimeError) as error:
                why = getattr(error, "strerror", None) or error
                self._tell(Notice(f"`gpuplan watch` cannot attach to this run: {registry.registry_folder()}: {why}."))
            saves = 0
            while not self._closing.is_set():
                self._save(details=saves % RECORDS_TO_DETAILS == 0)
                saves += 1
                self._closing.wait(RECORD_SECONDS)
            self._save(details=True)
        with contextlib.suppress(Exception):
            registry.prune() if self.state.output else registry.forget(self.state.id)

    def _save(self, details: bool) -> None:
        state = replace(self.state, updated_at=time.time())
        with contextlib.suppress(Exception):
            if details and state.output:
                registry.save_details(state)
        with contextlib.suppress(Exception):
            registry.save_record(state)

    def _listen(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(contextlib.suppress(OSError))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        address = stack.enter_context(registry.socket_address(self.state.id))
        with contextlib.suppress(FileNotFoundError):  # left by a killed run; the output's lock is ours now
            os.unlink(address)
        listener.bind(address)
        stack.callback(os.unlink, address)
        listener.listen()
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while True:
                connection, _ = listener.accept()
                self._senders = [sender for sender in self._senders if sender.is_alive()]
                if len(self._senders) >= MAX_VIEWERS or not is_own_user(connection):
                    connection.close()
                    continue
                gone = threading.Event()
                sender = threading.Thread(target=partial(self._send, connection, gone), daemon=True)
                threading.Thread(target=partial(self._hear, connection, gone), daemon=True).start()
                sender.start()
                self._senders.append(sender)

    def _send(self, connection: socket.socket, gone: threading.Event) -> None:
        sent = None
        with connection, contextlib.suppress(Exception):
            while not gone.is_set() and not (sent and sent.ended):
                if (state := self.state) is not sent:
                    message = {"version": VERSION, "run": state.changes_since(sent)}
                    connection.sendall(json.dumps(message).encode() + b"\n")
                    sent = state
                if self._closing.wait(SEND_SECONDS) and self.state is sent:
                    break
            connection.shutdown(socket.SHUT_RDWR)

    def _hear(self, connection: socket.socket, gone: threading.Event) -> None:
        with contextlib.suppress(OSError), connection.makefile("rb") as lines:
            while line := lines.readline(64):
                self._obey(line.decode(errors="replace").strip())
        gone.set()
