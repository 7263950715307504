"""Save the input's rows and each step's journal keys in the run's folder. The answers stay in the journal alone."""

import contextlib
import json
import os
import pickle
import secrets
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuplan.job.table import Style
from gpuplan.job.table.table import FailedRow
from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.ipc.events import Emit, Notice
from gpuplan.launcher.offline.browsing.layout import LAYOUT, Layout, SavedStyle, StepFile
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.output.columns import Agreement, Comparison
from gpuplan.launcher.offline.storage.task_items import TaskItems
from gpuplan.privacy import create, make_private_folder, write_file

MAX_DISK_SHARE = 0.25  # of what is free: the journal and the output need the rest
_ROWS = "CREATE TABLE saved (position INTEGER PRIMARY KEY, row INTEGER, cells BLOB)"
_KEYS = "CREATE TABLE saved (position, answer_index, key, PRIMARY KEY (position, answer_index)) WITHOUT ROWID"


class SavedStep(NamedTuple):
    items: TaskItems
    section: str  # of the journal


class TableSaver:
    """Runs in the supervisor. If it cannot save, it says so once, and the run goes on."""

    def __init__(self, folder: Path, emit: Emit) -> None:
        self._folder = folder
        self._emit = emit
        self._files: dict[object, str] = {}  # by the row store or the items that each holds
        self._has_failed = False

    def save(self, chain: Chain, steps: Sequence[SavedStep], config: RunConfig) -> None:
        """Bring the folder up to date. What is there already is not written again."""
        if self._has_failed:
            return
        try:
            make_private_folder(self._folder)
            layout = self._layout(chain, steps, config)
            write_file(self._folder / LAYOUT, json.dumps(layout.model_dump()).encode())
            named = {LAYOUT, layout.rows, *(step.keys for step in layout.steps)}
            self._files = {source: name for source, name in self._files.items() if name in named}
            for path in self._folder.iterdir():
                if path.name not in named:
                    path.unlink()
        except (OSError, sqlite3.Error) as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._has_failed = self._folder.parent.exists()  # a folder that was removed will be made again
            self._emit(Notice(f"`gpuplan show` cannot open this run: its copy of the table was not saved ({error})."))

    def _layout(self, chain: Chain, steps: Sequence[SavedStep], config: RunConfig) -> Layout:
        row_store, processors = chain.row_store, chain.processors.values()
        sources = None
        if row_store.paths is not None and "-" not in row_store.paths:
            paths = [*row_store.paths, *([str(config.job_file)] if config.job_file else [])]
            sources = [os.path.abspath(os.path.expanduser(path)) for path in paths]
        tasks = (processor.task.model_dump(mode="json", exclude_defaults=True) for processor in processors)
        return Layout(
            job=chain.job.model_dump(mode="json", exclude_unset=True),
            tasks=dict(zip(chain.task_names, tasks, strict=True)),
            thinking=chain.thinking,
            unasked_limits=[processor.unasked_limit for processor in processors],
            inputs=list(row_store.columns),
            sources=sources,
            style=SavedStyle.of(row_store.style or Style()),
            formula_guard=config.formula_guard,
            num_rows=row_store.n_rows,
            rows=self._file(row_store, _ROWS, self._rows(chain)),
            steps=[
                StepFile(tasks=list(items.tasks), section=section, keys=self._file(items, _KEYS, _keys(items)))
                for items, section in steps
            ],
        )

    def _file(self, source: object, schema: str, rows: Iterable[Sequence[object]]) -> str:
        if source not in self._files or not (self._folder / self._files[source]).exists():
            path = self._folder / f"{secrets.token_hex(6)}.sqlite"
            create(path).close()
            with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)) as db, db:
                db.executescript(f"PRAGMA journal_mode = OFF; {schema};")
                db.executemany("INSERT INTO saved VALUES (?, ?, ?)", rows)
            self._files[source] = path.name
        return self._files[source]

    def _rows(self, chain: Chain) -> Iterator[tuple[int, int, bytes]]:
        """Each row's position, its index in the input, and those of its cells that the output is made from."""
        row_store, outputs = chain.row_store, chain.outputs
        measures: list[Agreement | Comparison] = [*outputs.comparisons, *outputs.agreements]
        needed = {*outputs.kept, *(side for one in measures for side in (one.reference, one.prediction))}
        needed |= {path.column for layout in outputs.layouts for path, _ in layout.row_filter.tests.values()}
        is_whole = needed >= set(range(len(row_store.columns)))
        room = MAX_DISK_SHARE * shutil.disk_usage(self._folder).free
        for position, (index, cells) in enumerate(zip(row_store.chosen, row_store.pickled_rows(), strict=True)):
            if not is_whole and not isinstance(row := pickle.loads(cells), FailedRow):
                cells = pickle.dumps(tuple(cell if column in needed else None for column, cell in enumerate(row)))
            room -= len(cells)
            if room < 0:
                raise OSError("the disk has too little room")
            yield position, index, cells


def _keys(items: TaskItems) -> Iterator[tuple[int, int, bytes]]:
    """Asks for them only once they are wanted."""
    yield from items.keys()
