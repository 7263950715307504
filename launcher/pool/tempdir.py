"""A replica's temporary folder, for its ranks' rendezvous file and the layers that accelerate offloads to disk."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path

PREFIX = f"gpuplan-{socket.gethostname()}@"  # on a shared disk, another host's lock on a folder may not show
YOUNG_SECONDS = 60  # it may be about to be locked


class ReplicaTempDir:
    """Locked while its supervisor lives, so that the next run can remove what a killed one has left."""

    def __init__(self) -> None:
        for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
            _remove_if_abandoned(folder)
        self.path = tempfile.mkdtemp(prefix=PREFIX)
        self._lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(lock)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > YOUNG_SECONDS:
                shutil.rmtree(folder)
        finally:
            os.close(lock)
