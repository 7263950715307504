"""A caller's DataFrame or list, to rows and back."""

import datetime
import decimal
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gpuplan.api.options import Options
from gpuplan.errors import BadInput
from gpuplan.job.spec import Job
from gpuplan.job.table import cell_text, find_column
from gpuplan.launcher.ipc.commands import Data, InMemoryTable
from gpuplan.launcher.ipc.events import Finished

# The supervisor could not unpickle a class from the caller's script, so others travel as their text.
_PLAIN = (str, int, float, bool, type(None), bytes, decimal.Decimal, datetime.date, datetime.datetime)


def is_frame(data: Any) -> bool:
    return hasattr(data, "itertuples")


def as_records(job: Job, data: Any) -> Any:
    """A path or a DataFrame as it is; anything else as a list of dicts."""
    if isinstance(data, str | os.PathLike) or is_frame(data):
        return data
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise BadInput("the data must be a path, a DataFrame, or a list of dicts or of strings.")
    items = list(data)
    if all(isinstance(item, Mapping) for item in items):
        return items
    if len(job.columns) != 1 or any(isinstance(item, Mapping | list | tuple) for item in items):
        raise BadInput("a list of strings needs a prompt with exactly one {column}; otherwise pass a list of dicts.")
    return [{job.columns[0]: item} for item in items]


def to_data(job: Job, data: Any, options: Options) -> Data:
    if isinstance(data, str | os.PathLike):
        return Data(os.fspath(data), options.reading, options.limit)
    if is_frame(data):
        columns, rows = list(data.columns), data.itertuples(index=False, name=None)
    else:
        columns = list(dict.fromkeys(key for record in data for key in record)) or [*job.columns, *(job.keep or ())]
        rows = (tuple(record.get(key) for key in columns) for record in data)
    cells = [tuple(cell if type(cell) in _PLAIN else cell_text(cell) for cell in row) for row in rows]
    return Data(InMemoryTable(tuple(map(str, columns)), cells), limit=options.limit)


def with_answers(job: Job, data: Any, finished: Finished) -> Any:
    """The caller's own cells come back as the objects that they were."""
    start = len(finished.kept)
    answers = [dict(zip(finished.columns, row[start:], strict=True)) for row in finished.rows]
    if is_frame(data):
        frame = data.iloc[: len(answers)]
        if job.keep is not None:
            frame = frame.iloc[:, [find_column(list(map(str, data.columns)), name) for name in job.keep]]
        frame = frame.copy()
        for name in finished.columns:
            frame[name] = [answer[name] for answer in answers]
        return frame
    if isinstance(data, list):
        kept = ({key: cell for key, cell in record.items() if str(key) in finished.kept} for record in data)
    else:
        kept = (dict(zip(finished.kept, row, strict=False)) for row in finished.rows)
    return [cells | answer for cells, answer in zip(kept, answers, strict=False)]
