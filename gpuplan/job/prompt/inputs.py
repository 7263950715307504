"""What a task takes from a row: input columns, paths into nested cells, and earlier tasks' columns."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpuplan.errors import BadPrompt
from gpuplan.job.prompt.audio import AudioSource, audio_source
from gpuplan.job.prompt.chats import Chat
from gpuplan.job.prompt.images import Folders, ImageSource, image_sources, with_data_urls
from gpuplan.job.spec.task import SIDES, Task
from gpuplan.job.table.cells import cell_text, unpadded
from gpuplan.job.table.columns import NoSuchColumn, find_column
from gpuplan.job.table.table import Row, RowInFolder

ABSENT = object()
REQUEST_CELL = "\0request"  # holds the keys beside a row's messages in an OpenAI batch file. No column has this name
_NOT_SETTINGS = ("model", "user", "metadata", "store", "stream", "stream_options")


class RowInput(NamedTuple):
    """One row, as one task sees it."""

    cells: dict[str, str]  # by the names that the task uses
    images: tuple[ImageSource, ...] = ()  # of its `images` columns
    folders: Folders = ()  # where the paths in its messages start
    audio: AudioSource | None = None


@dataclass(frozen=True)
class CellPath:
    """A column, or a place inside its cells."""

    column: int
    keys: tuple[str, ...] = ()

    def value(self, row: Sequence[object], default: object = None) -> object:
        value = row[self.column]
        if isinstance(value, dict | list):
            value = unpadded(value)
        for key in self.keys:
            value = _inside(value, key)
        return default if value is ABSENT else value


def _parsed(value: object) -> object:
    if isinstance(value, str):  # as CSV holds a list or an object
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _inside(value: object, key: str) -> object:
    value = _parsed(value)
    if isinstance(value, dict):
        return value.get(key, ABSENT)
    if isinstance(value, list | tuple) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
        return value[int(key)]
    return ABSENT


def find_path(inputs: Sequence[str], earlier: Sequence[str], name: str) -> CellPath:
    """Where `name` is, among earlier tasks' columns as they are spelt, and then loosely among all."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        if (column := ".".join(parts[:length])) in earlier:
            return CellPath(len(inputs) + earlier.index(column), tuple(parts[length:]))
        for offset, columns in ((0, inputs), (len(inputs), earlier)):
            with contextlib.suppress(NoSuchColumn):
                return CellPath(offset + find_column(columns, column), tuple(parts[length:]))
    raise NoSuchColumn(name, [*inputs, *earlier])


class TaskInputs:
    """One task, bound to a table. A row is its input cells, followed by those that answers add."""

    def __init__(self, task: Task, inputs: Sequence[str], earlier: Sequence[str], folder: Path) -> None:
        self.texts = {name: find_path(inputs, earlier, task.source_of(name)) for name in task.columns}
        self.images = [find_path(inputs, earlier, name) for name in task.images]
        self.audio = find_path(inputs, earlier, task.audio) if task.audio else None
        self.folder = folder
        self._messages_column = task.messages_column
        self._request_messages = self.texts["body.messages"] if task.reads_a_batch_file else None
        columns = {path.column for path in (*self.texts.values(), *self.images, *filter(None, [self.audio]))}
        self.earlier_columns = sorted(column - len(inputs) for column in columns if column >= len(inputs))

    def of(self, row: Row, earlier: Sequence[object] = (), is_swapped: bool = False) -> RowInput:
        """`earlier` are the cells that answers have added. A comparison's second order `is_swapped`."""
        folders = row.folders if isinstance(row, RowInFolder) else (self.folder,)
        row = (*row, *earlier)
        values = {name: path.value(row) for name, path in self.texts.items()}
        if is_swapped:
            values |= {side: values[other] for side, other in zip(SIDES, SIDES[::-1], strict=True)}
        if self._messages_column:
            values[self._messages_column] = with_data_urls(values[self._messages_column])
        if settings := self._request_settings(row):
            values[REQUEST_CELL] = settings
        cells = {name: cell_text(value) for name, value in values.items()}
        images = tuple(source for path in self.images for source in image_sources(path.value(row), folders))
        return RowInput(cells, images, folders, audio_source(self.audio.value(row), folders) if self.audio else None)

    def _request_settings(self, row: Row) -> Mapping[str, object]:
        """The keys beside the row's messages, in a batch file."""
        messages = self._request_messages
        body = _parsed(CellPath(messages.column, messages.keys[:-1]).value(row)) if messages else None
        if not isinstance(body, dict):
            return {}
        ignored = ("messages", *_NOT_SETTINGS)
        return {key: body[key] for key in sorted(body) if key not in ignored and body[key] is not None}

    def all_media(self, row: RowInput) -> Sequence[ImageSource | AudioSource]:
        """The row's recording; or its images, with those that its messages name."""
        if row.audio:
            return [row.audio]
        if not self._messages_column or "image" not in (text := row.cells[self._messages_column]):
            return row.images
        try:
            return [*row.images, *filter(None, Chat.of_cell(text, row.folders).images)]
        except BadPrompt:  # the row will fail when its turn comes
            return row.images
