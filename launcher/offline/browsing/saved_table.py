"""Read any of a run's rows as they stand now. Opening costs the same for any number of rows."""

import io
import json
import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from gpuplan.errors import BadInput, first_line
from gpuplan.job.output.answers import EMPTY, NOT_REACHED, UNANSWERED, Answer, judged
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.task import ModelTask
from gpuplan.job.table.table import Row
from gpuplan.launcher.ipc.commands import folder_for
from gpuplan.launcher.offline.browsing.layout import LAYOUT, Layout
from gpuplan.launcher.offline.output.assembly import AnsweredRow
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.storage.journal import METRICS
from gpuplan.launcher.offline.storage.journal_reader import ANSWER_QUERY, JournalReader, as_answer, open_unchanging
from gpuplan.launcher.offline.storage.shards import shard_folders
from gpuplan.launcher.run_dir import JOURNAL, SAVED_TABLE

PAGE_ROWS = 200  # read between two of the writer's transactions
NOT_YET = "not reached yet"
# All that readers make cells of. Any other class is refused, so that a run's folder cannot make a viewer run code.
_CELL_CLASSES = {
    "builtins": {"getattr"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
    "pathlib": {"PosixPath", "Path"},
    "pathlib._local": {"PosixPath"},
    "zoneinfo": {"ZoneInfo"},
    "pytz": {"_p", "_UTC", "FixedOffset"},
    "pyarrow.lib": {"MonthDayNano"},
    "pandas._libs.tslibs.timestamps": {"_unpickle_timestamp"},
    "pandas._libs.tslibs.timedeltas": {"_timedelta_unpickle"},
    "gpuplan.job.table.cells": {"Media", "Struct"},
    "gpuplan.job.table.table": {"RowInFolder", "FailedRow"},
}


class ShownRow(NamedTuple):
    number: int  # in the input, from 1
    cells: Row  # as in the output
    state: Literal["done", "failed", "waiting"]
    is_cut: bool


class _CellUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _CELL_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"a cell is a {module}.{name}")
        if name == "getattr":  # which only a time zone may use
            return lambda zone_class, _: zone_class._unpickle
        return super().find_class(module, name)


class _Part:
    """The rows of one run: the whole table's, or one shard's."""

    def __init__(self, folder: Path, whole_run: Path) -> None:
        saved = folder / SAVED_TABLE
        self.text = (saved / LAYOUT).read_text()
        self.layout = layout = Layout.model_validate(json.loads(self.text))
        tasks = {name: ModelTask.model_validate(keys) for name, keys in layout.tasks.items()}
        self.outputs = Outputs(Job.model_validate(layout.job), layout.inputs, tasks, layout.thinking)
        self._rows = open_unchanging(saved / layout.rows)
        self._keys = [(step.section, open_unchanging(saved / step.keys)) for step in layout.steps]
        self._journals = [JournalReader(one / JOURNAL) for one in dict.fromkeys([folder, whole_run])]
        begun = {task for step in layout.steps for task in step.tasks}
        self._not_begun = {
            index: UNANSWERED for index, (task, _) in enumerate(self.outputs.samples) if task not in begun
        }
        self._limits = [layout.unasked_limits[task] for task, _ in self.outputs.samples]

    def input_indices(self) -> np.ndarray:
        return np.fromiter((row for (row,) in self._rows.execute("SELECT row FROM saved ORDER BY position")), np.int64)

    def rows(self, positions: Sequence[int]) -> list[ShownRow]:
        return self._journals[0].steadily(lambda: list(map(self._row, positions)))

    def _row(self, position: int) -> ShownRow:
        index, cells = self._rows.execute("SELECT row, cells FROM saved WHERE position = ?", (position,)).fetchone()
        found = dict(self._not_begun)
        for section, keys in self._keys:
            for answer_index, key in keys.execute(
                "SELECT answer_index, key FROM saved WHERE position = ?", (position,)
            ):
                found[answer_index] = judged(self._answer(section, key) or UNANSWERED, self._limits[answer_index])
        answered = AnsweredRow(self.outputs, _CellUnpickler(io.BytesIO(cells)).load(), found)
        answered.add_scores(partial(self._answer, METRICS))
        errors = answered.errors
        *output, error = answered.output()
        state: Literal["done", "failed", "waiting"] = "waiting" if NOT_REACHED in errors else "done"
        if set(errors) - {EMPTY, NOT_REACHED}:
            state = "failed"
        is_cut = any(answered.cells[column] for column in self.outputs.cut_columns)
        return ShownRow(index + 1, (*output, error and str(error).replace(NOT_REACHED, NOT_YET)), state, is_cut)

    def _answer(self, section: str, key: bytes) -> Answer | None:
        return as_answer(next(filter(None, (one.first(ANSWER_QUERY, section, key) for one in self._journals)), None))


class SavedTable:
    """An output's rows; or, until they are gathered, those of its shards. One thread may use it at a time."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self._whole_run = folder_for(output)
        self._folders = self._find_folders()
        if not self._folders:
            why = "Its run has not begun to answer yet, or was made by an earlier release: then run its command again"
            if not self._whole_run.is_dir():
                why = f"There is no {self._whole_run}. Name a run's output, as given to -o"
            raise BadInput(f"{output} has no table to show. {why}.")
        try:
            self._parts = [_Part(folder, self._whole_run) for folder in self._folders]
            self._places = self._interleaved() if len(self._parts) > 1 else None
        except (OSError, ValueError, sqlite3.Error) as error:
            raise self._unreadable(error) from None
        self.layout, self.outputs = self._parts[0].layout, self._parts[0].outputs
        self.columns = (*self.outputs.kept_names, *self.outputs.names)

    def __len__(self) -> int:
        return self.layout.num_rows if self._places is None else len(self._places)

    def is_outdated(self) -> bool:
        """True if a step or a shard has begun since it was opened, or another run has."""
        try:
            texts = [(folder / SAVED_TABLE / LAYOUT).read_text() for folder in self._find_folders()]
        except OSError:
            return False
        return bool(texts) and texts != [part.text for part in self._parts]

    def rows(self, positions: Sequence[int]) -> list[ShownRow]:
        """A page of rows."""
        try:
            if self._places is None:
                return self._parts[0].rows(positions)
            return [self._parts[part].rows([own])[0] for part, own in self._places[list(positions)].tolist()]
        except (pickle.UnpicklingError, EOFError, TypeError, ValueError, sqlite3.Error) as error:
            raise self._unreadable(error) from None

    def all_rows(self) -> Iterator[ShownRow]:
        positions = range(len(self))
        for start in positions[::PAGE_ROWS]:
            yield from self.rows(positions[start : start + PAGE_ROWS])

    def _find_folders(self) -> list[Path]:
        for folders in (shard_folders(self._whole_run), [self._whole_run]):
            if saved := [folder for folder in folders if (folder / SAVED_TABLE / LAYOUT).exists()]:
                return saved
        return []

    def _interleaved(self) -> np.ndarray:
        """For each row that a shard has, in input order: that shard, and its position there."""
        indices = [part.input_indices() for part in self._parts]
        places = [np.stack([np.full(len(own), part), np.arange(len(own))], axis=1) for part, own in enumerate(indices)]
        return np.concatenate(places)[np.unique(np.concatenate(indices), return_index=True)[1]]

    def _unreadable(self, error: Exception) -> BadInput:
        return BadInput(
            f"cannot read the table that is saved in {self._whole_run} ({first_line(error)}). "
            "Run the job's command again, which saves it anew and redoes no row."
        )
