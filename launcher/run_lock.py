"""The lock that keeps a second run out of a run's folder, even where `flock` does not reach other hosts."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from gpuplan.errors import GpuplanError

WAIT_SECONDS = 3  # a run that has just been told to stop may still be writing its table
BEAT_SECONDS = 0.5
SILENT_SECONDS = 3  # after which a holder that cannot be seen is taken for dead


class RunLock:
    """An `flock` on a file that names its holder, whose time a thread keeps touching until `release`.

    Lustre's `localflock` grants a lock on every host at once, and some file systems have no locks. There the heartbeat
    shows that a holder lives.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = f"{os.getpid()} {socket.gethostname()}"
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take()
        except BaseException:
            os.close(self._descriptor)
            raise
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def is_in_place(self) -> bool:
        """False if the file has been removed, or moved away."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except OSError:
            return False

    def check(self) -> None:
        """Raise if another host has taken the lock, as it may while this process is suspended."""
        with contextlib.suppress(OSError):
            if (holder := self._holder()) not in (self._name, ""):
                raise _held_by(holder)

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._heart.join()
        with contextlib.suppress(OSError):
            if self._holder() == self._name:
                os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _take(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._try_flock():
            if time.monotonic() > deadline:
                raise _held_by(self._holder())
            time.sleep(0.1)
        if self._holder_lives():
            raise _held_by(self._holder())
        os.pwrite(self._descriptor, self._name.encode(), 0)
        os.ftruncate(self._descriptor, len(self._name.encode()))

    def _try_flock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)  # any other error means that there are no locks
        return True

    def _holder_lives(self) -> bool:
        return _lives(self.path, self._holder)

    def _holder(self) -> str:
        return os.pread(self._descriptor, 1024, 0).decode(errors="replace")

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)


def refuse_if_held(path: Path) -> None:
    """Raise if a run holds this lock. It is not taken, so many may ask at once."""

    def holder() -> str:
        return path.read_text(errors="replace")

    with contextlib.suppress(OSError):
        if _lives(path, holder):
            raise _held_by(holder())


def _lives(path: Path, holder: Callable[[], str]) -> bool:
    name = holder()
    pid, _, host = name.partition(" ")
    if not name or (host == socket.gethostname() and not (pid.isdigit() and psutil.pid_exists(int(pid)))):
        return False
    touched_at = path.stat().st_mtime_ns
    time.sleep(SILENT_SECONDS)
    return bool(holder()) and path.stat().st_mtime_ns != touched_at


def _held_by(holder: str) -> GpuplanError:
    pid, _, host = holder.partition(" ")
    return GpuplanError(
        f"another run (pid {pid} on {host}) is writing this output. "
        "Wait for it or stop it, or choose another output with -o."
    )
