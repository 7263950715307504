"""One step's work items, in a temporary database."""

import pickle
import sqlite3
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.spec.task import Task
from gpuplan.job.table.table import Row
from gpuplan.launcher.offline.storage.prefix_order import write_prefix_order
from gpuplan.launcher.offline.storage.row_store import disk_errors, scratch_database

_TO_RUN = "q.open AND q.original IS NULL"  # a repeat never runs
_ITEM = """
    q.id, q.row, q.task, q.answer_index, q.key, q.size,
    (SELECT cells FROM earlier WHERE id = q.row),
    (SELECT count(*) FROM items WHERE original = q.key AND open)
"""
_IN_PREFIX_ORDER = "prefix_order p CROSS JOIN items q ON q.id = p.item"  # CROSS fixes the order of SQLite's loops


class WorkItem(NamedTuple):
    """One task's prompt for one row."""

    id: int
    row: int
    task: int
    answer_index: int  # which of the row's answers it is
    key: bytes  # of its prompt, its settings, and how many equal ones came before
    size: int  # of its cells, in bytes
    input: RowInput
    repeats: int  # other open items that take this one's answer


class Earlier(NamedTuple):
    """What earlier steps have made of a row."""

    cells: Row = ()  # one for each of `Outputs.columns`
    missing_answers: Collection[int] = ()  # with no answer. A task that needs one gets no item


class Found(NamedTuple):
    """An item, before it is numbered and keyed."""

    row: int | None  # None: it is not to run, and only takes its number among equal items
    answer_index: int
    task: int
    digest: str  # of its prompt and settings
    greedy_digest: str | None  # if equal items have equal answers: that of the row's first sample
    size: int
    hashes: bytes = b""  # of its prompt's blocks


class WorkItems(ABC):
    """Holds a work item for each prompt. An item is open until the journal answers it.

    A greedy prompt that equals an earlier one is a repeat. It is not run, and takes the answer of its original.
    """

    has_media = False

    def __init__(self, num_rows: int, tasks: Mapping[int, Task], rows: Iterator[tuple[Row, Earlier]]) -> None:
        self.num_rows = num_rows
        self.tasks = tasks
        self.db = scratch_database()
        with disk_errors():
            self._fill(rows)

    def close_answered(self, answered: Callable[[bytes], bool]) -> None:
        """Leave open only the items that are not `answered`."""
        self.db.create_function("answered", 1, answered)
        # A repeat has an answer of its own in a journal from a release that ran every row.
        self.db.execute("UPDATE items SET borrows = NOT answered(key) WHERE original IS NOT NULL")
        self.db.execute("UPDATE items SET open = NOT answered(CASE WHEN borrows THEN original ELSE key END)")

    def open_count(self) -> int:
        """Open items, repeats included."""
        return int(self._one("SELECT count(*) FROM items WHERE open"))

    def open_by_row(self) -> "array[int]":
        """How many open items each row has."""
        counts = array("I", bytes(4 * self.num_rows))
        for row, num_open in self.db.execute("SELECT row, count(*) FROM items WHERE open GROUP BY row"):
            counts[row] = num_open
        return counts

    def count_rows(self) -> int:
        """The rows that have items."""
        return int(self._one("SELECT count(DISTINCT row) FROM items"))

    def finished_rows(self) -> bytearray:
        """For each row, 1 if it has items and none is open."""
        finished = bytearray(self.num_rows)
        for (row,) in self.db.execute("SELECT row FROM items GROUP BY row HAVING NOT max(open)"):
            finished[row] = 1
        return finished

    def sampling_identity(self, item: WorkItem, run_seed: int) -> bytes:
        """What an item's samples depend on, besides the seed."""
        return item.key

    def journal_key(self, item: WorkItem) -> bytes:
        return item.key

    def rows_answered_by(self, item: WorkItem) -> list[int]:
        """The row of an item, and of each of its open repeats."""
        repeats = (
            self.db.execute("SELECT row FROM items WHERE original = ? AND open", (item.key,)) if item.repeats else ()
        )
        return [item.row, *(row for (row,) in repeats)]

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

    def closed(self) -> Iterator[list[WorkItem]]:
        """The items that have answers of their own, a page at a time."""
        after = 0
        while page := self._items(
            "items q WHERE NOT q.open AND q.borrows IS NOT 1 AND q.id > ? ORDER BY q.id LIMIT 64", after
        ):
            yield page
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

    def keys(self) -> sqlite3.Cursor:
        """Each item's row, answer index and journal key, in the order of the rows."""
        return self.db.execute(
            "SELECT row, answer_index, CASE WHEN borrows THEN original ELSE key END FROM items ORDER BY row"
        )

    def keys_by_row(self) -> Iterator[dict[int, bytes]]:
        """For each row, the journal keys of its answers by their index in the row."""
        items = self.keys()
        item = items.fetchone()
        for row in range(self.num_rows):
            keys = {}
            while item and item[0] == row:
                keys[item[1]] = item[2]
                item = items.fetchone()
            yield keys

    def _fill(self, rows: Iterator[tuple[Row, Earlier]]) -> None:
        self.db.executescript(
            """
            CREATE TABLE earlier (id INTEGER PRIMARY KEY, cells BLOB);
            CREATE TABLE found (row, answer_index, task, digest TEXT, greedy_digest TEXT, size, hashes BLOB);
            CREATE TABLE items (
                id INTEGER PRIMARY KEY, row, answer_index, task, size, open,
                key BLOB,
                original BLOB, -- of a repeat: the key of the first item with its prompt
                borrows, -- it takes the answer of `original`
                found -- its rowid there
            );
            BEGIN;
            """
        )
        for id, (row, earlier) in enumerate(rows):
            if earlier.cells:
                self.db.execute("INSERT INTO earlier VALUES (?, ?)", (id, pickle.dumps(earlier.cells)))
            self.db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", self._found(id, row, earlier))
        self.db.executescript(
            """
            WITH keyed AS (
                SELECT rowid AS found, row, answer_index, task, size,
                       CAST(digest || row_number() OVER (PARTITION BY digest ORDER BY rowid) AS BLOB)
                           AS key,
                       CAST(greedy_digest || 1 AS BLOB) AS first_key,
                       max(size) OVER (PARTITION BY row) AS row_size
                FROM found
            )
            INSERT INTO items (row, answer_index, task, size, open, key, original, borrows, found)
            SELECT row, answer_index, task, size, 1, key, nullif(first_key, key), first_key != key, found
            FROM keyed WHERE row IS NOT NULL ORDER BY row_size DESC, row, answer_index;
            CREATE INDEX by_row ON items (row);
            CREATE INDEX repeats ON items (original) WHERE original IS NOT NULL;
            """
        )
        by_hashes = "SELECT id, hashes FROM items JOIN found f ON f.rowid = found WHERE original IS NULL ORDER BY 2, 1"
        write_prefix_order(self.db, self.db.execute(by_hashes))
        self.db.execute("DROP TABLE found")

    @abstractmethod
    def _found(self, id: int, row: Row, earlier: Earlier) -> Iterator[Found]:
        """A row's items."""

    @abstractmethod
    def _input(self, row: int, task: int, answer_index: int, earlier: Row) -> RowInput:
        """The cells of one of them."""

    def _items(self, source: str, parameter: int) -> list[WorkItem]:
        """`source` is the query from FROM on, in which `q` is `items`."""
        items = []
        for id, row, task, answer_index, key, size, earlier, repeats in self.db.execute(
            f"SELECT {_ITEM} FROM {source}", (parameter,)
        ):
            given = self._input(row, task, answer_index, pickle.loads(earlier) if earlier else ())
            items.append(WorkItem(id, row, task, answer_index, key, size, given, repeats))
        return items

    def _position(self, item: WorkItem) -> int:
        return int(self._one(f"SELECT position FROM prefix_order WHERE item = {item.id}"))

    def _one(self, query: str) -> Any:
        return self.db.execute(query).fetchone()[0]
