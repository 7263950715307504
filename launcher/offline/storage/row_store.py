"""The input's rows, in a temporary database: memory does not grow with the row count.

Reading it all first also finds a broken line before any model loads, and frees the input file.
"""

import contextlib
import hashlib
import heapq
import pickle
import random
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.template import doubled_names
from gpuplan.job.table import ReadOptions, TableFiles, open_files
from gpuplan.job.table.table import Row
from gpuplan.launcher.ipc.commands import Data, InMemoryTable
from gpuplan.launcher.offline.output.columns import check_columns, refuse_doubled_braces
from gpuplan.launcher.offline.storage.cell_checks import CellChecks


class RowStore:
    """Holds the input's rows, and gives those of the sample or the shard. It refuses a table unfit for the job."""

    def __init__(self, job: Job, data: Data, files: TableFiles | None = None) -> None:
        """`files` are the data's, if they have been found already."""
        tasks = job.named_tasks.values()
        if not all((task.turns and task.columns) or task.media_columns for task in tasks):
            for task in tasks:
                refuse_doubled_braces(task, [name for text in task.prompt_sources for name in doubled_names(text)])
            raise BadInput("the job needs a `prompt` that names a column, such as --prompt 'Summarise: {text}'")
        self.db = scratch_database()
        self._data = data
        self._num_read = 0
        source = data.source if isinstance(data.source, InMemoryTable) else files or TableFiles.find(data.source)
        self.paths = source.paths if isinstance(source, TableFiles) else None  # None for a table in memory
        self.folder = source.folder if isinstance(source, TableFiles) else data.folder.absolute()  # of image paths
        wanted = job.input_columns or [metric.reference for metric in job.metrics]
        with _opened(source, data.options, wanted) as table, disk_errors():
            self.columns: Sequence[str] = table.columns
            self.style = getattr(table, "style", None)  # a table in memory has neither
            self.notes = getattr(table, "notes", ())
            check_columns(job, self.columns)
            checks = CellChecks(job, self.columns)
            self._fill(islice(table.rows, data.limit), checks)
            checks.finish(self._num_read)
            self.warnings = tuple(getattr(table, "warnings", ()))
        self.choose(job.seed or 0)

    def choose(self, seed: int) -> None:
        """Set `chosen`, the indices in the table of the rows to run. Any other index here is one into those."""
        self._seed = seed
        chosen = self._sampled(self._data.sample) if self._data.sample else range(self._num_read)
        shard = self._data.shard
        self.chosen: Sequence[int] = chosen[shard.number :: shard.total] if shard else chosen
        self.n_rows = len(self.chosen)

    def rows(self) -> Iterator[Row]:
        return map(pickle.loads, self.pickled_rows())

    def pickled_rows(self) -> Iterator[bytes]:
        if self.n_rows < self._num_read:
            return map(self._pickled, self.chosen)
        return (cells for (cells,) in self.db.execute("SELECT cells FROM rows ORDER BY id"))

    def row(self, index: int) -> Row:
        return pickle.loads(self._pickled(self.chosen[index]))

    def unchosen_before(self, index: int) -> Iterator[Row]:
        """The table's rows between this one and the chosen row before it."""
        start = self.chosen[index - 1] + 1 if index else 0
        return (pickle.loads(self._pickled(id)) for id in range(start, self.chosen[index]))

    def digests(self, num_rows: int) -> Iterator[str]:
        """A digest of the columns and the first rows; then one of the sample of that size, if that is smaller."""
        yield self._digest(islice(self.pickled_rows(), num_rows))
        if num_rows < self.n_rows:
            yield self._digest(map(self._pickled, self._sampled(num_rows)))

    def _digest(self, rows: Iterable[bytes]) -> str:
        digest = hashlib.sha256(ascii(self.columns).encode())
        for cells in rows:
            digest.update(cells)
        return digest.hexdigest()

    def _sampled(self, size: int) -> list[int]:
        """The rows that draw the lowest numbers, so that a larger sample holds every smaller one."""
        draw = random.Random(self._seed).random  # the same in every release of Python
        return sorted(id for _, id in heapq.nsmallest(size, ((draw(), id) for id in range(self._num_read))))

    def _pickled(self, id: int) -> bytes:
        return self.db.execute("SELECT cells FROM rows WHERE id = ?", (id,)).fetchone()[0]

    def _fill(self, rows: Iterator[Row], checks: CellChecks) -> None:
        self.db.executescript("CREATE TABLE rows (id INTEGER PRIMARY KEY, cells BLOB); BEGIN;")
        for index, row in enumerate(rows):
            checks.add(index, row)
            self.db.execute("INSERT INTO rows VALUES (?, ?)", (index, pickle.dumps(row)))
            self._num_read += 1
        self.db.execute("COMMIT")


def scratch_database() -> sqlite3.Connection:
    """A file that the system deletes, however we end."""
    db = sqlite3.connect("", isolation_level=None)
    db.executescript("PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -8000;")
    return db


@contextlib.contextmanager
def _opened(source: InMemoryTable | TableFiles, options: ReadOptions, wanted: Sequence[str]) -> Iterator[Any]:
    if isinstance(source, InMemoryTable):
        yield source
    else:
        with open_files(source, options, wanted) as table:
            yield table


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise GpuplanError(
            f"cannot write the scratch copy of the table ({error}). Point TMPDIR at a disk with room."
        ) from None
