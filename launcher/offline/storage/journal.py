"""Every finished answer, on disk before it counts as done."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuplan.errors import GpuplanError
from gpuplan.job.output.answers import Answer
from gpuplan.launcher.offline.storage.journal_reader import ANSWER_QUERY, JournalReader, as_answer
from gpuplan.privacy import create

VERSION = 1
METRICS = "metrics"  # the metrics' section: a score does not depend on which model wrote its texts
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS answers (
    experiment TEXT NOT NULL, key BLOB NOT NULL,
    text TEXT, finish_reason TEXT, prompt_tokens INTEGER, new_tokens INTEGER, error TEXT, extra TEXT,
    UNIQUE (experiment, key)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_WRITE_ATTEMPTS = 5  # `rm -r` may remove what has just been made again
_PAGE_ANSWERS = 10_000
_SALVAGE_GAP = 100_000  # unreadable rows in a run, after which the table is taken to have ended


class Journal:
    """The run's SQLite file: notes, and answers in sections. Only the supervisor writes it, under the folder's lock."""

    def __init__(
        self, path: Path, keep_folder: Callable[[], bool] = lambda: True, base: JournalReader | None = None
    ) -> None:
        """`keep_folder` is called before each write. It makes the folder again if need be, and says if it is there.

        What a shard's journal lacks is looked for in `base`, the journal of the whole run.
        """
        self.path = path
        self._base = base
        self._keep_folder = keep_folder
        self.repair: str | None = None
        self.was_cleared = False
        with self.errors_explained():
            try:
                self.db = self._open()
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):
                    raise
                self._salvage()

    def write(self, *statements: tuple[str, Sequence[tuple[object, ...]]]) -> None:
        """Run each statement on its rows, in one transaction. A file that is removed meanwhile is written again."""
        with self.errors_explained():
            for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
                try:
                    self._restore()
                    with self.db:
                        for statement, rows in statements:
                            self.db.executemany(statement, rows)
                    return
                except (sqlite3.OperationalError, FileNotFoundError):
                    if self.path.exists() or not attempts_left:
                        raise

    def keep(self) -> None:
        """Write the file again if it has been removed."""
        self.write()

    def _restore(self) -> None:
        """Copy a removed file from its connection, which stays open until the copy is whole."""
        if not self._keep_folder() or self.path.exists():
            return
        with contextlib.ExitStack() as undo:
            undo.callback(self.path.unlink, missing_ok=True)
            copy = undo.enter_context(contextlib.closing(self._open()))
            self.db.backup(copy)
            undo.pop_all()
        self.db.close()
        self.db = copy

    def first(self, query: str, *parameters: object) -> tuple[Any, ...] | None:
        """A query's first row."""
        row = self.db.execute(query, parameters).fetchone()
        return self._base.first(query, *parameters) if row is None and self._base else row

    def note(self, name: str) -> Any:
        row = self.first("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(row[0]) if row else None

    def set_note(self, name: str, value: Any) -> None:
        self.write(("REPLACE INTO notes VALUES (?, ?)", [(name, json.dumps(value))]))

    def section(self, name: str) -> "JournalSection":
        return JournalSection(self, name)

    def is_empty(self) -> bool:
        return self.first("SELECT 1 FROM answers LIMIT 1") is None

    def take_over(self, other: "Journal") -> int:
        """Copy another journal's notes, and its answers that have not failed. Returns how many those are."""
        for (name,) in other.db.execute("SELECT name FROM notes").fetchall():
            own, theirs = self.note(name), other.note(name)
            self.set_note(name, sorted({*own, *theirs}) if isinstance(own, list) else theirs)
        answers = other.db.execute("SELECT * FROM answers WHERE error IS NULL")
        num_copied = 0
        while page := answers.fetchmany(_PAGE_ANSWERS):
            self.write(("REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", page))
            num_copied += len(page)
        return num_copied

    def clear(self) -> None:
        self.write(("DELETE FROM answers", [()]), ("DELETE FROM notes", [()]))
        self.was_cleared = True

    def _open(self) -> sqlite3.Connection:
        db = _connect(self.path)
        try:
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise GpuplanError(
                    f"{self.path} is a version {version} journal, from a newer gpuplan. Upgrade gpuplan."
                )
            if db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
                raise sqlite3.DatabaseError("integrity check failed")
            # Not WAL: it needs shared memory, which a network file system does not have.
            db.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;" + _SCHEMA)
            # Exclusive, or each look-up would first ask the file system whether another process has written.
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = -32000;")
        except BaseException:
            db.close()
            raise
        return db

    def _salvage(self) -> None:
        """Put a damaged file aside, and start a new one with all that can be read from it."""
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        self.path.rename(aside)
        self.path.with_name(f"{self.path.name}-journal").unlink(missing_ok=True)
        self.db = self._open()
        with contextlib.closing(_connect(aside)) as old, self.db:
            with contextlib.suppress(sqlite3.DatabaseError):
                old.execute("PRAGMA writable_schema = ON")  # lets a file that was cut short be read
            self.db.executemany("REPLACE INTO notes VALUES (?, ?)", _readable(old, "notes", 2, 100))
            rows = _readable(old, "answers", 8, _SALVAGE_GAP)
            saved = self.db.executemany("REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows).rowcount
        self.repair = (
            f"The journal was damaged. {max(0, saved):,} answers were read from it, and the others will be redone. "
            f"The damaged file is kept as {aside}."
        )

    @contextlib.contextmanager
    def errors_explained(self) -> Iterator[None]:
        """Turn a failure to write into an error for the user."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise GpuplanError(
                f"cannot write the journal {self.path}: {error}. The rows recorded so far are safe. "
                "Free some space or mend the folder, then run the same command."
            ) from None


@dataclass(frozen=True)
class JournalSection:
    """One step's answers, by key. A model's section is named by its `RunFingerprint`, so answers never mix."""

    journal: Journal
    name: str  # stored in the column `experiment`

    def record(self, answers: Iterable[tuple[bytes, Answer]]) -> None:
        """Write these answers in one transaction, and sync."""
        rows = (
            (
                self.name,
                key,
                answer.text,
                answer.finish_reason,
                answer.prompt_tokens,
                answer.new_tokens,
                answer.error and answer.error.encode(errors="replace").decode(),  # it may quote a cell
                json.dumps(answer.extra) if answer.extra else None,
            )
            for key, answer in answers
        )
        self.journal.write(("REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", list(rows)))

    def answer(self, key: bytes) -> Answer | None:
        return as_answer(self.journal.first(ANSWER_QUERY, self.name, key))

    def answered(self, key: bytes) -> bool:
        """True if the key has an answer with no error. A failed row is tried again."""
        query = "SELECT 1 FROM answers WHERE experiment = ? AND key = ? AND error IS NULL"
        return self.journal.first(query, self.name, key) is not None

    def forget(self, keys: Iterable[bytes]) -> None:
        rows = [(self.name, key) for key in keys]
        self.journal.write(("DELETE FROM answers WHERE experiment = ? AND key = ?", rows))

    def has_answers(self) -> bool:
        query = "SELECT 1 FROM answers WHERE experiment = ? AND error IS NULL LIMIT 1"
        return self.journal.first(query, self.name) is not None


def _connect(path: Path) -> sqlite3.Connection:
    """Open the file with SQLite's own locks off: many network file systems lack them, and ours is already held."""
    with contextlib.suppress(FileExistsError):
        create(path).close()
    return sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)


def _readable(db: sqlite3.Connection, table: str, width: int, gap: int) -> Iterator[tuple[Any, ...]]:
    """The rows on either side of damaged pages."""
    after = misses = 0
    while misses < gap:
        try:
            row = db.execute(
                f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 1", (after,)
            ).fetchone()
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            after, misses = after + 1, misses + 1
            continue
        if row is None:
            return
        after, misses = max(row[0], after + 1), 0
        if len(row) == width + 1 and None not in row[1:3]:
            yield row[1:]
