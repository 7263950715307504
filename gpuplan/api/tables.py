"""A caller's table or list, to rows and back."""

import datetime
import decimal
import os
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from gpuplan.api.frames import Frame, as_frame
from gpuplan.api.options import Options
from gpuplan.errors import BadInput
from gpuplan.job.prompt.audio import as_wav
from gpuplan.job.prompt.images import as_png
from gpuplan.job.spec.job import Job
from gpuplan.job.table import cell_text, find_column
from gpuplan.job.table.cells import Media, is_media, is_missing
from gpuplan.job.table.columns import fold
from gpuplan.job.table.files import is_table_name
from gpuplan.launcher.ipc.commands import Data, InMemoryTable, source_of
from gpuplan.launcher.ipc.events import Finished

_PLAIN = (str, int, float, bool, type(None), bytes, decimal.Decimal, datetime.date, datetime.datetime)


Records = Data | Frame | list[Mapping[Any, Any]]


def as_records(job: Job, data: Any) -> Records:
    """Files, a library's table, or else a list of dicts. Raises `BadInput` for what is not rows."""
    if isinstance(data, str | os.PathLike):
        return Data(str(os.fspath(data)))
    if isinstance(data, Data):
        return data
    if frame := as_frame(data):
        return frame
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        raise BadInput("the data must be a path, a DataFrame, a Dataset, or a list of dicts or of strings.")
    items = list(data)
    if all(isinstance(item, Mapping) for item in items):
        return items
    if all(isinstance(item, os.PathLike) and is_table_name(os.fspath(item)) for item in items):
        return Data(source_of(list(map(os.fspath, items))))
    columns = job.input_columns
    if len(columns) == 1 and any(task.messages_column or task.media_columns for task in job.named_tasks.values()):
        return [{columns[0]: item} for item in items]  # each is a chat, or an image
    for number, item in enumerate(items, 1):
        if not _is_one_value(item):
            raise BadInput(
                f"item {number} of the data is a {type(item).__name__}. Pass a list of dicts, or a list of strings."
            )
    if len(columns) != 1:
        raise BadInput("a list of strings needs a prompt with exactly one {column}; otherwise pass a list of dicts.")
    return [{columns[0]: item} for item in items]


def _is_one_value(item: Any) -> bool:
    """False for a collection, and for an object whose text would only be its class's name."""
    if isinstance(item, _PLAIN) or is_missing(item):
        return True
    return not isinstance(item, Iterable) and type(item).__str__ is not object.__str__


def to_data(job: Job, data: Records, options: Options) -> Data:
    if isinstance(data, Data):
        return options.data(data.source)
    if isinstance(data, Frame):
        columns, rows = data.columns, data.rows()
    else:
        columns = list(dict.fromkeys(key for record in data for key in record)) or [
            *job.input_columns,
            *(job.keep or ()),
        ]
        rows = (tuple(record.get(key) for key in columns) for record in data)
    tasks = job.named_tasks.values()
    pictured = {fold(name) for task in tasks for name in (*task.media_columns, task.messages_column or "")}
    converters = [_with_media_files if fold(str(column)) in pictured else _picklable for column in columns]
    cells = [tuple(convert(cell) for convert, cell in zip(converters, row, strict=True)) for row in rows]
    return options.data(InMemoryTable(tuple(map(str, columns)), cells))


def _picklable(cell: Any) -> Any:
    """The supervisor could not unpickle a class from the caller's script, so others travel as their text."""
    if type(cell) in _PLAIN:
        return cell
    return Media(cell_text(cell)) if is_media(cell) else cell_text(cell)


def _with_media_files(cell: Any) -> Any:
    """A cell of media or of messages, with each image or recording in it as a file's bytes."""
    if type(cell).__module__.startswith("PIL.") or getattr(cell, "ndim", 0) >= 2:
        return as_png(cell)
    if isinstance(cell, Mapping) and cell.get("array") is not None:
        return as_wav(cell)
    if isinstance(cell, Mapping):
        return {str(key): _with_media_files(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1:
        return list(map(_with_media_files, cell))
    return _picklable(cell)


def with_answers(job: Job, data: Records, finished: Finished) -> Any:
    """The caller's own cells come back as the objects that they were."""
    start = len(finished.kept)
    new_cells = ([cell.tolist() if isinstance(cell, array) else cell for cell in row[start:]] for row in finished.rows)
    answers = [dict(zip(finished.columns, cells, strict=True)) for cells in new_cells]
    if isinstance(data, Frame):
        names = list(map(str, data.columns))
        indices = list(range(len(names))) if job.keep is None else [find_column(names, name) for name in job.keep]
        new = {name: [answer[name] for answer in answers] for name in finished.columns}
        return data.joined(indices, finished.chosen, new)
    if isinstance(data, list):
        kept = (
            {key: cell for key, cell in record.items() if str(key) in finished.kept}
            for record in map(data.__getitem__, finished.chosen)
        )
    else:
        kept = (dict(zip(finished.kept, row, strict=False)) for row in finished.rows)
    return [cells | answer for cells, answer in zip(kept, answers, strict=False)]
