"""The supervisor's end of watching. On the socket it sends lines of JSON, and a viewer sends one action a line."""

import contextlib
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpuplan.launcher.ipc.events import Notice
from gpuplan.launcher.monitor import registry, serialization
from gpuplan.launcher.monitor.run_state import RunState

logger = logging.getLogger(__name__)

MAX_VIEWERS = 32
MAX_ACTION_BYTES = 64
SEND_SECONDS = 0.5
RECORD_SECONDS = 3
RECORDS_PER_DETAILS = 10
CLOSE_SECONDS = 2  # for a cache on a network mount
LAST_SEND_SECONDS = 0.2
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def is_own_user(connection: socket.socket) -> bool:
    """True if the kernel says that the peer is this user. Some file systems ignore a folder's mode."""
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


class Publisher:
    """Owns a run's state in the supervisor, with its files and its socket.

    `publish` only replaces one immutable state, and never blocks or raises. One thread writes the files and one accepts
    viewers. Each viewer has a thread that reads its actions, and one that sends what has changed since its last send.
    So a viewer that stops reading has no queue to fill, and holds up nobody else.
    """

    def __init__(self, state: RunState, handle_action: Callable[[str], None], emit: Callable[[Notice], None]) -> None:
        self.state = state
        self._handle_action = handle_action
        self._emit = emit
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._senders: list[threading.Thread] = []
        self._recorder = threading.Thread(target=self._record, daemon=True)

    def start(self) -> None:
        with _logging_errors("start a thread"):
            self._recorder.start()

    def publish(self, event: object) -> None:
        with self._lock, _logging_errors("apply an event"):
            self.state = self.state.after(event, time.time())

    def close(self) -> None:
        self._closing.set()
        if self._recorder.is_alive():
            self._recorder.join(CLOSE_SECONDS)
        deadline = time.monotonic() + LAST_SEND_SECONDS
        for sender in self._senders:
            sender.join(max(0.0, deadline - time.monotonic()))

    def _record(self) -> None:
        """Open the socket, and save the state until the run ends. All disk access is here, since a mount can hang."""
        with _logging_errors("remove the socket"), contextlib.ExitStack() as stack:
            try:
                self._listen(stack)
            except (OSError, RuntimeError) as error:
                why = getattr(error, "strerror", None) or error
                self._emit(Notice(f"`gpuplan watch` cannot attach to this run: {registry.registry_folder()}: {why}."))
            saves = 0
            while not self._closing.is_set():
                self._save(details=saves % RECORDS_PER_DETAILS == 0)
                saves += 1
                self._closing.wait(RECORD_SECONDS)
            self._save(details=True)
        with _logging_errors("remove old records"):
            if self.state.output:
                registry.prune()
            else:
                registry.remove(self.state.id)

    def _save(self, details: bool) -> None:
        state = replace(self.state, updated_at=time.time())
        if details and state.output:
            with _logging_errors("save watch.json"):
                registry.save_details(state)
        with _logging_errors("save the record"):
            registry.save_record(state)

    def _listen(self, stack: contextlib.ExitStack) -> None:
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
        with _logging_errors("accept viewers"), contextlib.suppress(OSError):  # raised by the listener's shutdown
            while True:
                connection, _ = listener.accept()
                self._senders = [sender for sender in self._senders if sender.is_alive()]
                if len(self._senders) >= MAX_VIEWERS or not is_own_user(connection):
                    connection.close()
                    continue
                gone = threading.Event()
                threading.Thread(target=self._read_actions, args=(connection, gone), daemon=True).start()
                sender = threading.Thread(target=self._send_states, args=(connection, gone), daemon=True)
                sender.start()
                self._senders.append(sender)

    def _send_states(self, connection: socket.socket, gone: threading.Event) -> None:
        sent = None
        with connection, _logging_errors("send to a viewer"):
            while not gone.is_set() and not (sent and sent.ended):
                state = self.state
                if state is not sent:
                    connection.sendall(serialization.dumps(state, since=sent).encode() + b"\n")
                    sent = state
                if self._closing.wait(SEND_SECONDS) and self.state is sent:
                    break
            connection.shutdown(socket.SHUT_RDWR)

    def _read_actions(self, connection: socket.socket, gone: threading.Event) -> None:
        with _logging_errors("read from a viewer"), connection.makefile("rb") as lines:
            while line := lines.readline(MAX_ACTION_BYTES):
                self._handle_action(line.decode(errors="replace").strip())
        gone.set()


@contextlib.contextmanager
def _logging_errors(what: str) -> Iterator[None]:
    """Log an error and go on, since no fault in watching may stop the run. A full disk or a closed socket is no bug."""
    try:
        yield
    except OSError as error:
        logger.debug("cannot %s: %s", what, error)
    except Exception:
        logger.exception("cannot %s", what)
