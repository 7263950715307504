"""Read a journal that another process may be writing, with no lock and no write."""

import json
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpuplan.job.output.answers import Answer

ANSWER_QUERY = "SELECT * FROM answers WHERE experiment = ? AND key = ?"
ATTEMPTS = 100
RETRY_SECONDS = 0.005
Read = TypeVar("Read")


def as_answer(row: tuple[Any, ...] | None) -> Answer | None:
    if row is None:
        return None
    _, _, text, finish_reason, prompt_tokens, new_tokens, error, extra = row
    return Answer(text, finish_reason, prompt_tokens, new_tokens, error, json.loads(extra) if extra else {})


def open_unchanging(path: Path) -> sqlite3.Connection:
    """Open a database as a fixed file. SQLite then takes no lock, and never rolls back a writer's transaction."""
    return sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)


class JournalReader:
    """What cannot be read, as in a file that is missing or was cut short by a kill, counts as not there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._opened_at: object = None  # the file's stamp then
        self._stuck_at: object = None  # the stamp of a transaction that never ends, since its writer was killed

    def first(self, query: str, *parameters: object) -> tuple[Any, ...] | None:
        """A query's first row. While there may be a writer, call this within `steadily`."""
        try:
            self._db = self._db or open_unchanging(self._path)
            return self._db.execute(query, parameters).fetchone()
        except sqlite3.DatabaseError:
            return None

    def steadily(self, read: Callable[[], Read]) -> Read:
        """Call `read` until no transaction has been written meanwhile. It should take milliseconds."""
        for _ in range(ATTEMPTS):
            stamp = self._stamp()
            *_, rollback_bytes = stamp
            if not rollback_bytes or stamp == self._stuck_at:
                self._forget_pages_unless(stamp)
                try:
                    result = read()
                except ValueError:  # half of an answer's JSON
                    if self._stamp() == stamp:
                        raise
                else:
                    if self._stamp() == stamp:
                        return result
            time.sleep(RETRY_SECONDS)
        self._stuck_at = self._stamp()
        self._forget_pages_unless(self._stuck_at)
        return read()

    def _forget_pages_unless(self, stamp: object) -> None:
        if stamp != self._opened_at and self._db:
            self._db.close()
            self._db = None
        self._opened_at = stamp

    def _stamp(self) -> tuple[int, ...]:
        """The times and sizes of the file and of SQLite's rollback journal, which is empty between transactions."""
        stamp: list[int] = []
        for path in (self._path, self._path.with_name(f"{self._path.name}-journal")):
            try:
                status = path.stat()
                stamp += [status.st_mtime_ns, status.st_size]
            except OSError:
                stamp += [0, 0]
        return tuple(stamp)
