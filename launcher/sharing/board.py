"""The board: a folder that all of a machine's users share, with a file for each entry.

An entry counts only while its file is locked, so it ends with its process. Entries are advice: if the folder cannot be
used, everything goes on without it.
"""

import contextlib
import fcntl
import functools
import json
import os
import pwd
import stat
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from gpuplan.launcher.sharing.entries import Ask, Claims, Offer, Waiter

if TYPE_CHECKING:
    from pydantic import TypeAdapter

LOCK_SECONDS = 10.0  # planning takes under one; a run that was suspended with the lock must not block others
MAX_NAMES = 20_000  # that are looked at, and
MAX_ENTRIES = 200  # of one kind that are opened: a flood of files must not stall a run
MAX_ENTRY_BYTES = 2**16
PAGE_BYTES = 4096

Entry = TypeVar("Entry", Ask, Claims, Offer, Waiter)


@dataclass(frozen=True)
class Posted(Generic[Entry]):
    entry: Entry
    name: str
    user: str  # the file's owner, which cannot be forged
    age_seconds: float  # since it was last written

    @property
    def pid(self) -> int:
        digits = self.name.partition("-")[0]
        return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else 0

    @property
    def label(self) -> str:
        return f"{self.user} (pid {self.pid})"


class Board:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get("GPUPLAN_CLAIMS_DIR") or "/tmp/gpuplan-claims")

    def make(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir()
            self.folder.chmod(0o1777)

    @contextlib.contextmanager
    def locked(self, patience_seconds: float = LOCK_SECONDS) -> Iterator[None]:
        """Hold the machine-wide lock, so that one process at a time reads what is free and posts what it takes."""
        self.make()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                deadline = time.monotonic() + patience_seconds
                while not _try_lock(folder, fcntl.LOCK_EX) and time.monotonic() < deadline:
                    time.sleep(0.02)
            yield

    def read(self, kind: type[Entry]) -> list[Posted[Entry]]:
        """The live and valid entries of one kind."""
        names: list[str] = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            names = [file.name for file in islice(files, MAX_NAMES) if file.name.endswith(kind.suffix)]
        found = (_read_if_live(self.folder / name, kind) for name in names[:MAX_ENTRIES])
        return [posted for posted in found if posted]


class Post:
    """One entry of this process's own."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.name: str | None = None  # while it is on the board
        self._descriptor = -1

    def write(self, entry: Ask | Claims | Offer | Waiter) -> None:
        """Post the entry, or replace it. If its file has been removed, it gets a new one."""
        with contextlib.suppress(OSError):
            if self.name is None or not os.fstat(self._descriptor).st_nlink:
                self._create(entry.suffix)
            length = max(PAGE_BYTES, os.fstat(self._descriptor).st_size)
            text = json.dumps(entry.bytes_by_key if isinstance(entry, Claims) else asdict(entry))
            os.pwrite(self._descriptor, text.encode().ljust(length), 0)  # one write, over all of it

    def remove(self) -> None:
        if self.name:
            with contextlib.suppress(OSError):
                os.unlink(self.board.folder / self.name)
            os.close(self._descriptor)
            self.name = None

    def _create(self, suffix: str) -> None:
        self.remove()
        self.board.make()
        self._descriptor, path = tempfile.mkstemp(suffix, f"{os.getpid()}-", self.board.folder)
        self.name = os.path.basename(path)
        _try_lock(self._descriptor, fcntl.LOCK_EX)
        os.fchmod(self._descriptor, 0o644)  # only now, or another user could take the lock first


def _read_if_live(path: Path, kind: type[Entry]) -> Posted[Entry] | None:
    with contextlib.suppress(OSError, ValueError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or not status.st_mode & stat.S_IROTH:  # or it is still being made
                return None
            if not _try_lock(descriptor, fcntl.LOCK_SH):
                entry = _parsed(os.read(descriptor, MAX_ENTRY_BYTES), kind)
                return Posted(entry, path.name, _user_name(status.st_uid), time.time() - status.st_ctime)
            path.unlink()  # its process has gone
        finally:
            os.close(descriptor)
    return None


def _parsed(text: bytes, kind: type[Entry]) -> Entry:
    """Raises `ValueError` unless the text is a valid entry."""
    if kind is Claims:
        text = b'{"bytes_by_key": %b}' % text
    return _adapter(cast(type, kind)).validate_json(text, strict=True)


@functools.cache
def _adapter(kind: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # only now, so that `inspect` starts quickly on a quiet machine

    return TypeAdapter(kind)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
