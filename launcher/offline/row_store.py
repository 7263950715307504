"""The table and its work items, in a temporary database: memory does not grow with the row count.

Reading it all first also finds a broken line before any model loads, and frees the input file.
"""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.outputs import Outputs
from gpuplan.job.spec import Job, Task
from gpuplan.job.table import cell_text, find_column, open_table
from gpuplan.launcher.ipc.commands import Data, InMemoryTable

Row = tuple[object, ...]
_PAGE = 1000
_OPEN = "SELECT q.id, q.row, q.task, q.key, q.size, r.cells FROM items q JOIN rows r ON r.id = q.row WHERE q.open"


@dataclass(frozen=True)
class WorkItem:
    """One task's prompt for one row."""

    id: int
    row: int
    task: int
    key: bytes  # of its prompt, its settings, and how many equal ones came before
    size: int  # of its cells, in bytes
    cells: dict[str, str]


class RowStore:
    """Holds the input's rows, and a work item for each prompt. An item is open until the journal answers it."""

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

    def cells(self, task: int, row: Row) -> dict[str, str]:
        return {name: cell_text(row[index]) for name, index in self._column_indices[task].items()}

    def close_answered(self, answered: Callable[[bytes], bool]) -> int:
        """Leave open only the items that are not `answered`. Returns how many rows have items, and none open."""
        self.db.create_function("answered", 1, answered)
        self.db.execute("UPDATE items SET open = NOT answered(key)")
        return int(self._one("SELECT count(DISTINCT row) - count(DISTINCT CASE WHEN open THEN row END) FROM items"))

    def reopen_all(self) -> None:
        self.db.execute("UPDATE items SET open = 1")

    def open_count(self) -> int:
        return int(self._one("SELECT count(*) FROM items WHERE open"))

    def open_size(self) -> int:
        return int(self._one("SELECT total(size) FROM items WHERE open"))

    def sample(self, count: int) -> list[WorkItem]:
        """A fair sample of the open items, and the same each time: those whose keys hold the smallest hashes."""
        smallest = "SELECT id FROM items WHERE open ORDER BY substr(key, 9) LIMIT ?"
        return self._items(f"{_OPEN} AND q.id IN ({smallest})", count)

    def longest(self, count: int) -> list[WorkItem]:
        return self._items(f"{_OPEN} ORDER BY q.id LIMIT ?", count)

    def longest_first(self) -> Iterator[WorkItem]:
        after = 0
        while page := self._items(f"{_OPEN} AND q.id > ? ORDER BY q.id LIMIT 64", after):
            yield from page
            after = page[-1].id

    def in_order(self) -> Iterator[tuple[Row, dict[int, bytes]]]:
        """Each row, with the keys of its items by their slot."""
        items = self.db.execute("SELECT row, slot, key FROM items ORDER BY row")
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
            CREATE TABLE found (row INTEGER, slot INTEGER, task INTEGER, digest TEXT, size INTEGER);
            CREATE TABLE items (id INTEGER PRIMARY KEY, row, slot, task, key BLOB, size, open);
            BEGIN;
            """
        )
        settings = [_settings(task) for task in self.tasks]
        while page := list(enumerate(islice(rows, _PAGE), self.n_rows)):
            self.n_rows += len(page)
            self.db.executemany("INSERT INTO rows VALUES (?, ?)", ((id, pickle.dumps(row)) for id, row in page))
            self.db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", self._found(page, settings))
        self.db.executescript(
            """
            INSERT INTO items (row, slot, task, key, size, open)
            SELECT row, slot, task,
                   CAST(digest || row_number() OVER (PARTITION BY digest ORDER BY row, slot) AS BLOB), size, 1
            FROM found ORDER BY max(size) OVER (PARTITION BY row) DESC, row, slot;
            DROP TABLE found;
            CREATE INDEX by_row ON items (row);
            """
        )

    def _found(self, page: Iterable[tuple[int, Row]], settings: Sequence[bytes]) -> Iterator[tuple[Any, ...]]:
        for id, row in page:
            any_empty = False
            for slot, (task, sample) in enumerate(self.slots):
                cells = [cell.encode() for cell in self.cells(task, row).values()]
                filled = [bool(cell.strip()) for cell in cells]
                any_empty |= not all(filled)
                if any(filled):
                    text = b"\xff".join([settings[task], b"%d" % sample, *cells])  # 0xff is never UTF-8
                    size = sum(map(len, cells))
                    # Rows are asked in order of size, so with that in front their keys lie together in the journal.
                    yield id, slot, task, f"{size:08x}{hashlib.blake2b(text, digest_size=16).hexdigest()}", size
            self.rows_with_empty_cells += any_empty

    def _items(self, query: str, parameter: int) -> list[WorkItem]:
        return [
            WorkItem(id, row, task, key, size, self.cells(task, pickle.loads(cells)))
            for id, row, task, key, size, cells in self.db.execute(query, (parameter,))
        ]

    def _one(self, query: str) -> Any:
        return self.db.execute(query).fetchone()[0]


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
