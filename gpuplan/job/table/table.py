"""The types and the limits that all readers and writers share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gpuplan.errors import BadInput

if TYPE_CHECKING:
    import pyarrow as pa

MAX_CELL_CHARS = 16_000_000
MAX_LINE_CHARS = 64_000_000
MAX_COLUMNS = 16_384  # as in Excel
MAX_SHEET_ROWS = 1_048_576  # as in Excel
MAX_SHEET_CELL_CHARS = 32_767  # as in Excel
MAX_NESTING = 100

Row = tuple[object, ...]


class RowInFolder(tuple[object, ...]):
    """A row of a shard that is not in the table's own folder."""

    folders: tuple[Path, ...]  # where its images' paths may start


class FailedRow(tuple[object, ...]):
    """The row of a file or a page that could not be read. Every task fails on it."""

    cause: str

    @classmethod
    def of(cls, cells: Row, cause: str) -> "FailedRow":
        row = cls(cells)
        row.cause = cause
        return row


class EmptyFile(BadInput):
    """A file with nothing in it. That is an error alone, and none among shards."""


@dataclass(frozen=True)
class ReadOptions:
    """The flags that overrule detection. `header_row` counts from 1."""

    delimiter: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    quoting: Literal["minimal", "none"] | None = None


@dataclass(frozen=True)
class Style:
    """How the input was saved, so that the output opens wherever the input did."""

    delimiter: str = ","
    bom: bool = False
    line_end: str = "\n"
    arrow_types: Mapping[str, "pa.DataType"] = field(default_factory=dict)  # of a Parquet input's columns


@dataclass(frozen=True)
class Table:
    """An open table. `rows` can be read once, `notes` tell the user what was detected, `style` is for `write_table`."""

    columns: tuple[str, ...]
    rows: Iterator[Row]
    notes: tuple[str, ...]
    style: Style
    warnings: list[str] = field(default_factory=list)  # it grows as the rows are read


def check_width(name: str, num_columns: int) -> None:
    """Refuse a table with more than `MAX_COLUMNS` columns."""
    if num_columns > MAX_COLUMNS:
        raise BadInput(
            f"{name} has more than {MAX_COLUMNS:,} columns, which is the limit. "
            "Save a copy with only the columns that you need."
        )
