"""One step's work items, in a temporary database: one for each row, task and sample."""

import hashlib
import json
import pickle
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from gpuplan.job.answers import stored_extras
from gpuplan.job.inputs import REQUEST_CELL, RowInput
from gpuplan.job.outputs import Outputs
from gpuplan.job.table.table import Row
from gpuplan.job.task import Task
from gpuplan.launcher.offline.prefix_order import BlockHasher, write_prefix_order
from gpuplan.launcher.offline.row_store import RowStore, disk_errors, scratch_database

_PIXELS_A_BYTE = 200  # of text, that takes about as many tokens
_TO_RUN = "q.open AND q.original IS NULL"  # a repeat never runs
_ITEM = """
    q.id, q.row, q.task, q.slot, q.key, q.size,
    (SELECT cells FROM earlier WHERE id = q.row),
    (SELECT count(*) FROM items WHERE original = q.key AND open)
"""
_IN_PREFIX_ORDER = "prefix_order p CROSS JOIN items q ON q.id = p.item"  # CROSS fixes the order of SQLite's loops


@dataclass(frozen=True)
class WorkItem:
    """One task's prompt for one row."""

    id: int
    row: int
    task: int
    slot: int  # which of the row's answers it is
    key: bytes  # of its prompt, its settings, and how many equal ones came before
    size: int  # of its cells, in bytes
    input: RowInput
    repeats: int  # other open items that take this one's answer


class Earlier(NamedTuple):
    """What earlier steps have made of a row."""

    cells: Row = ()  # one for each of `Outputs.columns`
    missing_slots: Collection[int] = ()  # with no answer. A task that needs one gets no item


class WorkItems:
    """Holds a work item for each prompt. An item is open until the journal answers it.

    A greedy prompt that equals an earlier one is a repeat. It is not run, and takes the answer of its original.
    """

    def __init__(
        self,
        row_store: RowStore,
        outputs: Outputs,
        tasks: Mapping[int, Task],
        include: Sequence[str] = (),
        earlier: Iterable[Earlier] | None = None,
    ) -> None:
        """`tasks` are the step's, by their index in the job. `earlier` has an entry for each row, if any is needed."""
        self.row_store = row_store
        self.outputs = outputs
        self.tasks = tasks
        self.has_images = False
        self.has_empty_cell = bytearray(row_store.n_rows)  # by row
        self._settings = {index: _settings(task, include) for index, task in tasks.items()}
        self._include = include
        self._changed_settings: dict[tuple[object, ...], bytes] = {}
        self._hashers = {index: BlockHasher(task) for index, task in tasks.items()}
        self._needed_slots = {index: outputs.needed_slots(index) for index in tasks}
        self._slots = [(slot, *pair) for slot, pair in enumerate(outputs.slots) if pair[0] in tasks]
        self.db = scratch_database()
        with disk_errors():
            self._fill(zip(row_store.rows(), earlier or repeat(Earlier()), strict=False))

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
        counts = array("I", bytes(4 * self.row_store.n_rows))
        for row, num_open in self.db.execute("SELECT row, count(*) FROM items WHERE open GROUP BY row"):
            counts[row] = num_open
        return counts

    def finished_rows(self) -> bytearray:
        """For each row, 1 if it has items and none is open."""
        finished = bytearray(self.row_store.n_rows)
        for (row,) in self.db.execute("SELECT row FROM items GROUP BY row HAVING NOT max(open)"):
            finished[row] = 1
        return finished

    def sampling_identity(self, item: WorkItem, run_seed: int) -> bytes:
        """What an item's samples depend on, besides the seed: the key that it would have if its task named the seed.

        So a job with no `seed` is repeated by giving it the one in its report.
        """
        task = self.tasks[item.task]
        is_keyed_as_it_is = task.seed is not None or not task.temperature
        return item.key if is_keyed_as_it_is else self.key_with(item, "seed", run_seed)

    def key_with(self, item: WorkItem, name: str, value: object) -> bytes:
        """The key that an item would have, if one of its task's keys had this value."""
        change = (item.task, name, value)
        if change not in self._changed_settings:
            changed = self.tasks[item.task].model_copy(update={name: value})
            self._changed_settings[change] = _settings(changed, self._include)
        images = [image.identity()[0] for image in self.outputs.inputs[item.task].all_images(item.input)]
        cells = [text.encode() for text in item.input.cells.values()]
        digest = _digest(self._changed_settings[change], self.outputs.slots[item.slot][1], cells + images).encode()
        return digest + item.key[len(digest) :]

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

    def keys_by_row(self) -> Iterator[dict[int, bytes]]:
        """For each row, the journal keys of its answers by their slot."""
        items = self.db.execute(
            "SELECT row, slot, CASE WHEN borrows THEN original ELSE key END FROM items ORDER BY row"
        )
        item = items.fetchone()
        for row in range(self.row_store.n_rows):
            keys = {}
            while item and item[0] == row:
                keys[item[1]] = item[2]
                item = items.fetchone()
            yield keys

    def _fill(self, rows: Iterator[tuple[Row, Earlier]]) -> None:
        self.db.executescript(
            """
            CREATE TABLE earlier (id INTEGER PRIMARY KEY, cells BLOB);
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
        for id, (row, earlier) in enumerate(rows):
            if earlier.cells:
                self.db.execute("INSERT INTO earlier VALUES (?, ?)", (id, pickle.dumps(earlier.cells)))
            self.db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", self._found(id, row, earlier))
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

    def _found(self, id: int, row: Row, earlier: Earlier) -> Iterator[tuple[Any, ...]]:
        """A line of the table `found` for each of a row's prompts that has a cell with text, or an image."""
        for slot, task, sample in self._slots:
            if not self._needed_slots[task].isdisjoint(earlier.missing_slots):
                continue
            if not sample:
                inputs = self.outputs.inputs[task]
                given = inputs.of(row, earlier.cells)
                images = [image.identity() for image in inputs.all_images(given)]
                image_digests = [digest for digest, _ in images]
                self.has_images |= bool(images)
                cells = [text.encode() for text in given.cells.values()]
                filled = [bool(cell.strip()) for cell in cells]
                self.has_empty_cell[id] |= not all(filled)
                size = sum(map(len, cells)) + sum(pixels for _, pixels in images) // _PIXELS_A_BYTE
                hashes = self._hashers[task].hashes(given.cells, image_digests)
                first_digest = _digest(self._settings[task], 0, cells + image_digests)
            if any(filled) or images or (inputs.images and not cells):  # a row that lacks its image is to fail
                digest = _digest(self._settings[task], sample, cells + image_digests) if sample else first_digest
                # Then all of a row's samples equal its first. A request in a batch file may have its own temperature.
                is_greedy = not self.tasks[task].temperature and not _may_sample(given)
                yield id, slot, task, digest, first_digest if is_greedy else None, size, hashes

    def _items(self, source: str, parameter: int) -> list[WorkItem]:
        """`source` is the query from FROM on, in which `q` is `items`."""
        items = []
        for id, row, task, slot, key, size, earlier, repeats in self.db.execute(
            f"SELECT {_ITEM} FROM {source}", (parameter,)
        ):
            given = self.outputs.inputs[task].of(self.row_store.row(row), pickle.loads(earlier) if earlier else ())
            items.append(WorkItem(id, row, task, slot, key, size, given, repeats))
        return items

    def _position(self, item: WorkItem) -> int:
        return int(self._one(f"SELECT position FROM prefix_order WHERE item = {item.id}"))

    def _one(self, query: str) -> Any:
        return self.db.execute(query).fetchone()[0]


def _may_sample(row: RowInput) -> bool:
    return REQUEST_CELL in row.cells and bool(json.loads(row.cells[REQUEST_CELL]).get("temperature"))


def _digest(settings: bytes, sample: int, cells: Sequence[bytes]) -> str:
    """A journal key, but for the count of equal ones before it. This is part of the stored format."""
    text = b"\xff".join([settings, b"%d" % sample, *cells])  # 0xff is never UTF-8
    # Rows run roughly in order of size, so with that in front their keys lie together in the journal.
    return f"{sum(map(len, cells)):08x}{hashlib.blake2b(text, digest_size=16).hexdigest()}"


def _settings(task: Task, include: Sequence[str]) -> bytes:
    """A task's part of its items' keys: only what differs from the default, so that a new job key changes none."""
    unkeyed = {"n", "output", "kind"} if task.generates else {"n", "output"}
    settings = task.model_dump(mode="json", include=set(Task.model_fields) - unkeyed, exclude_defaults=True)
    if task.fields:
        settings["fields"] = list(settings["fields"].items())  # their order matters
    if task.schema is not None:
        settings["schema"] = json.dumps(task.schema)  # and that of its properties
    if extras := stored_extras(task, include):
        settings["include"] = extras
    return json.dumps(settings, sort_keys=True).encode()
