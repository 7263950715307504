"""Writing Excel workbooks, through XlsxWriter, a row at a time."""

import io
import math
import tempfile
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, BinaryIO

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from gpuplan.errors import GpuplanError
from gpuplan.job.table.cells import cell_text, is_missing
from gpuplan.job.table.table import MAX_COLUMNS, MAX_SHEET_ROWS

_MAX_DIGITS = 15
# A datetime is also a date, so it comes first.
_TIME_FORMATS = {datetime: "yyyy-mm-dd h:mm:ss", date: "yyyy-mm-dd", time: "h:mm:ss", timedelta: "[hh]:mm:ss"}


def write_xlsx(file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Write a workbook to `file`, and return notes for the user."""
    if len(columns) > MAX_COLUMNS:
        raise GpuplanError(f"xlsx holds {MAX_COLUMNS:,} columns, not {len(columns):,}. Write a .csv file.")
    # XlsxWriter removes its temporary files only when it succeeds.
    with tempfile.TemporaryDirectory() as tmpdir, _LentFile(file) as lent_file:
        book = xlsxwriter.Workbook(lent_file, {"constant_memory": True, "tmpdir": tmpdir, "use_zip64": True})
        writer = _RowWriter(book, columns)
        for row in rows:
            writer.append(row)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError that it wraps
    return writer.notes()


class _RowWriter:
    """Appends rows to a workbook. When a sheet is full, it starts another with the same header."""

    def __init__(self, book: xlsxwriter.Workbook, columns: Sequence[str]) -> None:
        self._book = book
        self._columns = columns
        self._time_formats = {kind: book.add_format({"num_format": code}) for kind, code in _TIME_FORMATS.items()}
        self._quoted_format = book.add_format({"quote_prefix": True})  # still text after someone edits the cell
        self._start_sheet()

    def append(self, row: Sequence[object]) -> None:
        if self._row_index == MAX_SHEET_ROWS:
            self._start_sheet()
        for column_index, value in enumerate(row):
            if not is_missing(value):
                self._write_cell(column_index, value)
        self._row_index += 1

    def notes(self) -> list[str]:
        notes = []
        num_sheets = len(self._book.worksheets())
        if num_sheets > 1:
            notes.append(f"A sheet holds {MAX_SHEET_ROWS:,} rows, so the table runs over {num_sheets} sheets.")
        return notes

    def _start_sheet(self) -> None:
        self._sheet = self._book.add_worksheet()
        self._row_index = 0
        self.append(self._columns)

    def _write_cell(self, column_index: int, value: Any) -> None:
        """Write with the method for the value's type. The generic `write` takes some text for formulas and links."""
        cell = (self._row_index, column_index)
        if not _has_excel_type(value):
            text = cell_text(value)
            cell_format = self._quoted_format if text.startswith(("=", "+", "-", "@")) else None
            if text:  # it cuts a text to `MAX_SHEET_CELL_CHARS`
                self._sheet.write_string(*cell, text, cell_format)
        elif isinstance(value, bool):
            self._sheet.write_boolean(*cell, value)
        elif isinstance(value, float):
            self._sheet.write_number(*cell, _ExactFloat(value))
        elif isinstance(value, int | Decimal):
            self._sheet.write_number(*cell, value)
        else:
            kind = next(kind for kind in _TIME_FORMATS if isinstance(value, kind))
            self._sheet.write_datetime(*cell, value, self._time_formats[kind])


def _has_excel_type(value: object) -> bool:
    """Whether Excel has a number or time type that holds `value` without loss."""
    if isinstance(value, int):
        return abs(value) < 10**_MAX_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, Decimal):
        return value.is_finite() and math.isfinite(value) and len(value.as_tuple().digits) <= _MAX_DIGITS
    if isinstance(value, datetime | time) and (value.tzinfo is not None or value.microsecond % 1000):
        return False
    if isinstance(value, date):
        return value.year > 1900
    return isinstance(value, time | timedelta)


class _ExactFloat(float):
    """A float that keeps all its digits. XlsxWriter formats 16, and a float can need 17."""

    def __format__(self, format_spec: str) -> str:
        return repr(self)


class _LentFile:
    """Stands for `file` inside a `with` block, and for a throwaway buffer after it.

    When a write fails, XlsxWriter leaves its zip archive open. The archive writes again when it is collected,
    and on a closed file or a full disk that would print a traceback.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_LentFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._file = io.BytesIO()
