"""The input's rows, in a temporary database: memory does not grow with the row count.

Reading it all first also finds a broken line before any model loads, and frees the input file.
"""

import contextlib
import hashlib
import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.metrics.agreement import CORRELATIONS, as_label
from gpuplan.job.prompt.inputs import ABSENT, CellPath, find_path
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.template import doubled_names
from gpuplan.job.table import ReadOptions, TableFiles, open_files
from gpuplan.job.table.cells import is_media
from gpuplan.job.table.columns import NoSuchColumn
from gpuplan.job.table.table import Row
from gpuplan.launcher.ipc.commands import Data, InMemoryTable
from gpuplan.launcher.offline.output.columns import check_columns, refuse_doubled_braces


class RowStore:
    """Holds the input's rows. It refuses a table that does not suit the job."""

    def __init__(self, job: Job, data: Data, files: TableFiles | None = None) -> None:
        """`files` are the data's, if they have been found already."""
        tasks = job.named_tasks.values()
        if not all(task.turns and (task.columns or task.images) for task in tasks):
            for task in tasks:
                refuse_doubled_braces(task, [name for text in task.prompt_sources for name in doubled_names(text)])
            raise BadInput("the job needs a `prompt` that names a column, such as --prompt 'Summarise: {text}'")
        self.db = scratch_database()
        self.n_rows = 0
        source = data.source if isinstance(data.source, InMemoryTable) else files or TableFiles.find(data.source)
        self.paths = source.paths if isinstance(source, TableFiles) else None  # None for a table in memory
        self.folder = source.folder if isinstance(source, TableFiles) else data.folder.absolute()  # of image paths
        wanted = job.input_columns or [metric.reference for metric in job.metrics]
        with _opened(source, data.options, wanted) as table, disk_errors():
            self.columns: Sequence[str] = table.columns
            self.style = getattr(table, "style", None)  # a table in memory has neither
            self.notes = getattr(table, "notes", ())
            check_columns(job, self.columns)
            checks = _CellChecks(job, self.columns)
            self._fill(islice(table.rows, data.limit), checks)
            checks.finish(self.n_rows)
            self.warnings = tuple(getattr(table, "warnings", ()))

    def rows(self) -> Iterator[Row]:
        return (pickle.loads(cells) for (cells,) in self.db.execute("SELECT cells FROM rows ORDER BY id"))

    def row(self, index: int) -> Row:
        return pickle.loads(self.db.execute("SELECT cells FROM rows WHERE id = ?", (index,)).fetchone()[0])

    def digest(self, num_rows: int) -> str:
        """A digest of the columns and the first rows."""
        digest = hashlib.sha256(ascii(self.columns).encode())
        for (cells,) in self.db.execute("SELECT cells FROM rows ORDER BY id LIMIT ?", (num_rows,)):
            digest.update(cells)
        return digest.hexdigest()

    def _fill(self, rows: Iterator[Row], checks: "_CellChecks") -> None:
        self.db.executescript("CREATE TABLE rows (id INTEGER PRIMARY KEY, cells BLOB); BEGIN;")
        for index, row in enumerate(rows):
            checks.add(index, row)
            self.db.execute("INSERT INTO rows VALUES (?, ?)", (index, pickle.dumps(row)))
            self.n_rows += 1
        self.db.execute("COMMIT")


class _CellChecks:
    """What can be wrong with the input cells that a job uses."""

    def __init__(self, job: Job, columns: Sequence[str]) -> None:
        def paths(names: list[str]) -> dict[str, CellPath]:
            found = {}
            for name in names:
                with contextlib.suppress(NoSuchColumn):  # then a task makes it
                    found[name] = find_path(columns, (), name)
            return found

        tasks = job.named_tasks.values()
        self._texts = paths([name for task in tasks for name in task.columns if name != task.messages_column])
        messages = paths([task.messages_column for task in tasks if task.messages_column])
        every = self._texts | messages | paths([name for task in tasks for name in task.images])
        self._unseen = {name: path for name, path in every.items() if path.keys}
        correlated = [metric for metric in job.metrics if set(metric.use) & set(CORRELATIONS)]
        self._numbers = paths([metric.reference for metric in correlated]) if job.keep is None else {}

    def add(self, index: int, row: Row) -> None:
        for name, path in self._texts.items():
            if is_media(path.value(row)):
                raise BadInput(
                    f"row {index + 1} of `{name}` holds an image or other binary data, which cannot go into a prompt. "
                    f"Leave that column out of the prompt; `images: {name}` shows it to a vision-language model."
                )
        for name, path in self._numbers.items():
            if isinstance(label := as_label(path.value(row)), str):
                raise BadInput(f"row {index + 1} of `{name}` is `{label[:40]}`, and a correlation needs numbers.")
        if self._unseen:
            self._unseen = {name: path for name, path in self._unseen.items() if path.value(row, ABSENT) is ABSENT}

    def finish(self, n_rows: int) -> None:
        """Refuse a path that no row has."""
        if self._unseen and n_rows:
            name, path = next(iter(self._unseen.items()))
            raise BadInput(f"The table has no column `{name}`, and no cell has `{'.'.join(path.keys)}` inside it.")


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
