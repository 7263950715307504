"""The table and its work items, in a temporary database: memory does not grow with the row count.

Reading it all first also finds a broken line before any model loads, and frees the input file.
"""

import hashlib
import json
import pickle
import sqlite3
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.outputs import Outputs
from gpuplan.job.spec import Job, Task
from gpuplan.job.table import cell_text, find_column, open_table
from gpuplan.job.table.cells import is_media
from gpuplan.launcher.ipc.commands import Data, InMemoryTable
from gpuplan.launcher.offline.prefix_order import BlockHasher, write_prefix_order

Row = tuple[object, ...]
_PAGE = 1000
_TO_RUN = "q.open AND q.original IS NULL"  # a repeat never runs
_ITEM = """
    q.id, q.row, q.task, q.key, q.size,
    (SELECT cells FROM rows WHERE id = q.row),
    (SELECT count(*) FROM items WHERE original = q.key AND open)
"""
_IN_PREFIX_ORDER = "prefix_order p CROSS JOIN items q ON q.id = p.item"  # CROSS fixes the order of SQLite's loops


@dataclass(frozen=True)
class WorkItem:
    """One task's prompt for one row."""

    id: int
    row: int
    task: int
    key: bytes  # of its prompt, its settings, and how many equal ones came before
    size: int  # of its cells, in bytes
    cells: dict[str, str]
    repeats: int  # other open items that take this one's answer


class RowStore:
    """Holds the input's rows, and a work item for each prompt. An item is open until the journal answers it.

    A greedy prompt that equals an earlier one is a repeat. It is not run, and takes the answer of its original.
    """

    def __init__(self, job: Job, data: Data) -> None:
        self.tasks = tuple(job.named_tasks.values())
        if not all(task.columns for task in self.tasks):
            raise BadInput("the job needs a `prompt` that names a column, such as: prompt: 'Summarise: {text}'")
        self.db = sqlite3.connect("", isolation_level=None)  # a file that the system deletes, however we end
        self.n_rows = self.rows_with_empty_cells = 0
        wanted = list(dict.fromkeys(column for task in self.tasks for column in task.columns))
        wanted = wanted or [metric.reference for metric in job.metrics]
        with _opened(data, wanted) as table, _disk_errors():
            self.columns = table.columns
            self.style = getattr(table, "style", None)  # a table in memory has neither
            self.notes = getattr(table, "notes", ())
            self._column_indices = [
                {name: find_column(self.columns, name) for name in task.columns} for task in self.tasks
            ]
            # Making the outputs finds a misspelt column before the whole table is read.
            self.slots = Outputs(job, self.columns).slots  # the task and sample of each item of a row
            self._fill(islice(table.rows, data.limit))
            self.warnings = getattr(table, "warnings", ())

    def cells(self, task: int, row: Row) -> dict[str, str]:
        return {name: cell_text(row[index]) for name, index in self._column_indices[task].items()}

    def close_answered(self, answered: Callable[[bytes], bool]) -> int:
        """Leave open only the items that are not `answered`. Returns how many rows have items, and none open."""
        self.db.create_function("answered", 1, answered)
        # A repeat has an answer of its own in a journal from a release that ran every row.
        self.db.execute("UPDATE items SET borrows = NOT answered(key) WHERE original IS NOT NULL")
        self.db.execute("UPDATE items SET open = NOT answered(CASE WHEN borrows THEN original ELSE key END)")
        return int(self._one("SELECT count(DISTINCT row) - count(DISTINCT CASE WHEN open THEN row END) FROM items"))

    def reopen_all(self) -> None:
        self.db.execute("UPDATE items SET open = 1")

    def open_count(self) -> int:
        """Open items, repeats included."""
        return int(self._one("SELECT count(*) FROM items WHERE open"))

    def open_by_row(self) -> "array[int]":
        """How many open items each row has."""
        counts = array("I", bytes(4 * self.n_rows))
        for row, num_open in self.db.execute("SELECT row, count(*) FROM items WHERE open GROUP BY row"):
            counts[row] = num_open
        return counts

    def rows_answered_by(self, item: WorkItem) -> list[int]:
        """The row of an item, and of each of its open repeats."""
        repeats = (
            self.db.execute("SELECT row FROM items WHERE original = ? AND open", (item.key,)) if item.repeats else ()
        )
        return [item.row, *(row for (row,) in repeats)]

    def digest(self, num_rows: int) -> str:
        """A digest of the columns and the first rows."""
        digest = hashlib.sha256(ascii(self.columns).encode())
        for (cells,) in self.db.execute("SELECT cells FROM rows ORDER BY id LIMIT ?", (num_rows,)):
            digest.update(cells)
        return digest.hexdigest()

    def count_to_run(self) -> int:
        return int(self._one(f"SELECT count(*) FROM items q WHERE {_TO_RUN}"))

    def size_to_run(self) -> int:
        return int(self._one(f"SELECT total(size) FROM items q WHERE {_TO_RUN}"))

    def sample(self, count: int) -> list[WorkItem]:
        """A fair sample of the items to run, and the same each time: those whose keys hold the smallest hashes."""
        smallest = f"SELECT id FROM items q WHERE {_TO_RUN} ORDER BY substr(key, 9) LIMIT ?"
        return self._items(f"items q WHERE q.id IN ({smallest})", count)

    def longest_first(self) -> Iterator[WorkItem]:
        """The items to run, by the size of their row."""
        after = 0
        while page := self._items(f"items q WHERE {_TO_RUN} AND q.id > ? ORDER BY q.id LIMIT 64", after):
            yield from page
            after = page[-1].id

    def by_prefix(self) -> Iterator[WorkItem]:
        """The items to run, with those that share a prefix together, and otherwise the longest first."""
        after = 0
        while page := self._items(
            f"{_IN_PREFIX_ORDER} WHERE {_TO_RUN} AND position > ? ORDER BY position LIMIT 64", after
        ):
            yield from page
            after = self._position(page[-1])

    def predecessor(self, item: WorkItem) -> WorkItem | None:
        """The item that `by_prefix` gives just before this one."""
        source = f"{_IN_PREFIX_ORDER} WHERE {_TO_RUN} AND position < ? ORDER BY position DESC LIMIT 1"
        return next(iter(self._items(source, self._position(item))), None)

    def in_order(self) -> Iterator[tuple[Row, dict[int, bytes]]]:
        """Each row, with the journal keys of its answers by their slot."""
        items = self.db.execute(
            "SELECT row, slot, CASE WHEN borrows THEN original ELSE key END FROM items ORDER BY row"
        )
        item = items.fetchone()
        for id, cells in self.db.execute("SELECT id, cells FROM rows ORDER BY id"):
            keys = {}
            while item and item[0] == id:
                keys[item[1]] = item[2]
                item = items.fetchone()
            yield pickle.loads(cells), keys

    def _fill(self, rows: Iterator[Row]) -> None:
        self.db.executescript(
            """
            PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -8000;
            CREATE TABLE rows (id INTEGER PRIMARY KEY, cells BLOB);
            CREATE TABLE found (row, slot, task, digest TEXT, greedy_digest TEXT, size, hashes BLOB);
            CREATE TABLE items (
                id INTEGER PRIMARY KEY, row, slot, task, size, open,
                key BLOB,
                original BLOB, -- of a repeat: the key of the first item with its prompt
                borrows, -- it takes the answer of `original`
                found -- its rowid there
            );
            BEGIN;
            """
        )
        settings = [_settings(task) for task in self.tasks]
        hashers = [BlockHasher(task) for task in self.tasks]
        while page := list(enumerate(islice(rows, _PAGE), self.n_rows)):
            self.n_rows += len(page)
            self.db.executemany("INSERT INTO rows VALUES (?, ?)", ((id, pickle.dumps(row)) for id, row in page))
            self.db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", self._found(page, settings, hashers))
        self.db.executescript(
            """
            WITH keyed AS (
                SELECT rowid AS found, row, slot, task, size,
                       CAST(digest || row_number() OVER (PARTITION BY digest ORDER BY row, slot) AS BLOB) AS key,
                       CAST(greedy_digest || 1 AS BLOB) AS first_key,
                       max(size) OVER (PARTITION BY row) AS row_size
                FROM found
            )
            INSERT INTO items (row, slot, task, size, open, key, original, borrows, found)
            SELECT row, slot, task, size, 1, key, nullif(first_key, key), first_key != key, found
            FROM keyed ORDER BY row_size DESC, row, slot;
            CREATE INDEX by_row ON items (row);
            CREATE INDEX repeats ON items (original) WHERE original IS NOT NULL;
            """
        )
        by_hashes = "SELECT id, hashes FROM items JOIN found f ON f.rowid = found WHERE original IS NULL ORDER BY 2, 1"
        write_prefix_order(self.db, self.db.execute(by_hashes))
        self.db.execute("DROP TABLE found")

    def _found(
        self, page: Iterable[tuple[int, Row]], settings: Sequence[bytes], hashers: Sequence[BlockHasher]
    ) -> Iterator[tuple[Any, ...]]:
        """A line of the table `found` for each prompt that has a cell with text."""
        for id, row in page:
            self._refuse_media(id, row)
            any_empty = False
            for slot, (task, sample) in enumerate(self.slots):
                texts = self.cells(task, row)
                cells = [text.encode() for text in texts.values()]
                filled = [bool(cell.strip()) for cell in cells]
                any_empty |= not all(filled)
                if not any(filled):
                    continue
                digest = _digest(settings[task], sample, cells)
                greedy_digest = None
                if not self.tasks[task].temperature:  # then all of a row's samples equal its first
                    greedy_digest = _digest(settings[task], 0, cells) if sample else digest
                yield id, slot, task, digest, greedy_digest, sum(map(len, cells)), hashers[task].hashes(texts)
            self.rows_with_empty_cells += any_empty

    def _refuse_media(self, id: int, row: Row) -> None:
        for indices in self._column_indices:
            for name, index in indices.items():
                if is_media(row[index]):
                    raise BadInput(
                        f"row {id + 1} of `{name}` holds an image or other binary data, which cannot go into a prompt. "
                        "Leave that column out of the prompt."
                    )

    def _items(self, source: str, parameter: int) -> list[WorkItem]:
        """`source` is the query from FROM on, in which `q` is `items`."""
        return [
            WorkItem(id, row, task, key, size, self.cells(task, pickle.loads(cells)), repeats)
            for id, row, task, key, size, cells, repeats in self.db.execute(
                f"SELECT {_ITEM} FROM {source}", (parameter,)
            )
        ]

    def _position(self, item: WorkItem) -> int:
        return int(self._one(f"SELECT position FROM prefix_order WHERE item = {item.id}"))

    def _one(self, query: str) -> Any:
        return self.db.execute(query).fetchone()[0]


def _digest(settings: bytes, sample: int, cells: Sequence[bytes]) -> str:
    """A journal key, but for the count of equal ones before it. This is part of the stored format."""
    text = b"\xff".join([settings, b"%d" % sample, *cells])  # 0xff is never UTF-8
    # Rows run roughly in order of size, so with that in front their keys lie together in the journal.
    return f"{sum(map(len, cells)):08x}{hashlib.blake2b(text, digest_size=16).hexdigest()}"


def _settings(task: Task) -> bytes:
    """A task's part of its items' keys: only what differs from the default, so that a new job key changes none."""
    settings = task.model_dump(mode="json", include=set(Task.model_fields) - {"n", "output"}, exclude_defaults=True)
    if task.fields:
        settings["fields"] = list(settings["fields"].items())  # their order matters
    return json.dumps(settings, sort_keys=True).encode()


@contextmanager
def _opened(data: Data, wanted: Sequence[str]) -> Iterator[Any]:
    if isinstance(data.source, InMemoryTable):
        yield data.source
    else:
        with open_table(data.source, data.options, wanted) as table:
            yield table


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise GpuplanError(
            f"cannot write the scratch copy of the table ({error}). Point TMPDIR at a disk with room."
        ) from None
