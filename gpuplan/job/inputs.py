"""What a task takes from a row: input columns, paths into nested cells, and earlier tasks' columns."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpuplan.errors import BadPrompt
from gpuplan.job.chats import Chat
from gpuplan.job.images import ImageSource, image_sources, with_data_urls
from gpuplan.job.table.cells import cell_text
from gpuplan.job.table.columns import NoSuchColumn, find_column
from gpuplan.job.task import Task

ABSENT = object()


class RowInput(NamedTuple):
    """One row, as one task sees it."""

    cells: dict[str, str]  # by the names that the task uses
    images: tuple[ImageSource, ...] = ()  # of its `images` columns
    folder: Path | None = None  # where the paths in its messages start


@dataclass(frozen=True)
class CellPath:
    """A column, or a place inside its cells."""

    column: int
    keys: tuple[str, ...] = ()

    def value(self, row: Sequence[object], default: object = None) -> object:
        value = row[self.column]
        for key in self.keys:
            value = _inside(value, key)
        return default if value is ABSENT else value


def _inside(value: object, key: str) -> object:
    if isinstance(value, str):  # as CSV holds a list or an object
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        return value.get(key, ABSENT)
    if isinstance(value, list | tuple) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
        return value[int(key)]
    return ABSENT


def find_path(inputs: Sequence[str], earlier: Sequence[str], name: str) -> CellPath:
    """Where `name` is, among the input's columns and then earlier tasks'. An input column wins."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        for offset, columns in ((0, inputs), (len(inputs), earlier)):
            with contextlib.suppress(NoSuchColumn):
                return CellPath(offset + find_column(columns, ".".join(parts[:length])), tuple(parts[length:]))
    raise NoSuchColumn(name, [*inputs, *earlier])


class TaskInputs:
    """One task, bound to a table. A row is its input cells, followed by those that answers add."""

    def __init__(self, task: Task, inputs: Sequence[str], earlier: Sequence[str], folder: Path) -> None:
        self.texts = {name: find_path(inputs, earlier, name) for name in task.columns}
        self.images = [find_path(inputs, earlier, name) for name in task.images]
        self.folder = folder
        self._messages_column = task.messages_column
        columns = {path.column for path in (*self.texts.values(), *self.images)}
        self.earlier_columns = sorted(column - len(inputs) for column in columns if column >= len(inputs))

    def of(self, row: Sequence[object]) -> RowInput:
        values = {name: path.value(row) for name, path in self.texts.items()}
        if self._messages_column:
            values[self._messages_column] = with_data_urls(values[self._messages_column])
        cells = {name: cell_text(value) for name, value in values.items()}
        images = tuple(source for path in self.images for source in image_sources(path.value(row), self.folder))
        return RowInput(cells, images, self.folder)

    def all_images(self, row: RowInput) -> Sequence[ImageSource]:
        """The row's images, with those that its messages name."""
        if not self._messages_column or "image" not in (text := row.cells[self._messages_column]):
            return row.images
        try:
            return [*row.images, *filter(None, Chat.of_cell(text, self.folder).images)]
        except BadPrompt:  # the row will fail when its turn comes
            return row.images
