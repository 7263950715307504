"""The folder beside a run's output: its lock, its log, and the record of what gpuplan wrote."""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpuplan.errors import BadInput, GpuplanError

LOCK_SECONDS = 3  # a run that has just been told to stop may still be writing its table
LOG = "log.txt"
_WRITING = "writing"


class RunDir:
    """Locked from its making until it is closed or its process ends, so that one run at a time uses it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal.sqlite"
        self.log = path / LOG
        self._written = path / "written"  # the digest of the output that gpuplan last wrote
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)  # answers are for their owner only
            self._lock = (path / "lock").open("a+")
            self._take_lock()
        except OSError as error:
            raise BadInput(f"cannot write in {path}: {error.strerror}. Choose another output with -o.") from None

    def close(self) -> None:
        self._lock.close()

    def check_replaceable(self, output: Path) -> None:
        """Raise unless the output is absent, empty, or as gpuplan left it."""
        recorded = self._recorded()
        if output.exists() and output.stat().st_size and recorded not in (_WRITING, _digest(output)):
            how = "has been changed since gpuplan wrote it" if recorded else "exists, and gpuplan did not write it"
            raise BadInput(f"{output} {how}. Choose another output with -o, or pass --overwrite.")

    @contextlib.contextmanager
    def writing(self, output: Path) -> Iterator[None]:
        """Record the output that the block writes. It counts as ours even if the run is killed before the record."""
        before = self._recorded()
        self._record(_WRITING)
        try:
            yield
        except GpuplanError:
            self._record(before)
            raise
        self._record(_digest(output))

    def _recorded(self) -> str:
        return self._written.read_text(errors="replace") if self._written.exists() else ""

    def _record(self, text: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the table's own write says so
            draft = self._written.with_suffix(".new")
            draft.write_text(text)
            draft.replace(self._written)

    def _take_lock(self) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                pid, host = self._holder()
                raise GpuplanError(
                    f"another run (pid {pid} on {host}) is writing this output. "
                    "Wait for it or stop it, or choose another output with -o."
                )
            time.sleep(0.1)
        self._lock.truncate(0)
        self._lock.write(f"{os.getpid()} {socket.gethostname()}")
        self._lock.flush()

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            # A file system without locks: only a holder on this host can be seen.
            pid, host = self._holder()
            return not (host == socket.gethostname() and pid.isdigit() and psutil.pid_exists(int(pid)))
        return True

    def _holder(self) -> tuple[str, str]:
        self._lock.seek(0)
        pid, _, host = self._lock.read().partition(" ")
        return pid, host


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
