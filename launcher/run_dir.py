"""The folder beside a run's output, which holds its lock, its log and its journal."""

import contextlib
import os
from collections.abc import Callable
from multiprocessing.process import ORIGINAL_DIR  # type: ignore[attr-defined]
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.launcher.run_lock import RunLock
from gpuplan.privacy import make_private_folder

LOG = "log.txt"
LOCK = "lock"
JOURNAL = "journal.sqlite"
REPORT = "report.json"
SAVED_TABLE = "table"  # what `gpuplan show` reads


class RunDir:
    """Locked from its making until it is closed or its process ends, so that one run at a time uses it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / JOURNAL
        self.log = path / LOG
        self.on_remade: Callable[[], None] = lambda: None
        try:
            self._lock = self._make()
        except OSError as error:
            raise BadInput(f"cannot write in {path}: {error.strerror}. Choose another output with -o.") from None

    def close(self) -> None:
        self._lock.release()

    def keep(self) -> bool:
        """Make the folder again if it has been removed, and say whether it is there. Raises if another run has it."""
        if self._lock.is_in_place():
            self._lock.check()
            return True
        keep_working_folder()
        try:
            lock = self._make()
        except OSError:
            return False
        self._lock.release()
        self._lock = lock
        self.on_remade()
        return True

    def _make(self) -> RunLock:
        make_private_folder(self.path)
        return RunLock(self.path / LOCK)


def keep_working_folder() -> None:
    """If the current folder has been removed, make it again. Relative paths need it, and so does starting a worker."""
    try:
        os.getcwd()
    except FileNotFoundError:
        with contextlib.suppress(OSError, TypeError):
            os.makedirs(ORIGINAL_DIR, exist_ok=True)
            os.chdir(ORIGINAL_DIR)
