"""Writing Excel workbooks, through openpyxl."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.writer.excel import ExcelWriter

from gpuplan.errors import GpuplanError
from gpuplan.job.table.cells import cell_text, is_missing
from gpuplan.job.table.table import MAX_COLUMNS
from gpuplan.job.table.xlsx_reader import MAX_SHEET_ROWS
from gpuplan.units import count

_MAX_CELL_UNITS = 32_767  # of UTF-16
_MAX_DIGITS = 15
# What XML cannot hold or would change, and the underscore of text that looks like an escape.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def write_xlsx(file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    if len(columns) > MAX_COLUMNS:
        raise GpuplanError(f"xlsx holds {MAX_COLUMNS:,} columns, not {len(columns):,}. Write a .csv file.")
    book = _Book(columns)
    try:
        for row in rows:
            book.append(row)
        book.save(file)
    finally:
        book.close()
    return book.notes()


class _Book:
    def __init__(self, columns: Sequence[str]) -> None:
        self._book = openpyxl.Workbook(write_only=True)
        self._columns = columns
        self._n_cut = 0
        self._start_sheet()

    def append(self, row: Sequence[object]) -> None:
        if self._n_rows == MAX_SHEET_ROWS:
            self._start_sheet()
        self._sheet.append([self._cell(value) for value in row])
        self._n_rows += 1

    def save(self, file: BinaryIO) -> None:
        # Unlike `Workbook.save`, this closes the archive when the disk is full.
        with ZipFile(file, "w", ZIP_DEFLATED) as archive:
            ExcelWriter(self._book, archive).save()

    def close(self) -> None:
        """A sheet that is left open prints a traceback when it is collected."""
        for sheet in self._book.worksheets:
            if not sheet.closed:
                with suppress(Exception):
                    sheet.close()

    def notes(self) -> list[str]:
        notes = []
        if self._n_cut:
            notes.append(
                f"Cut {count(self._n_cut, 'cell')} to xlsx's limit of {_MAX_CELL_UNITS:,} characters. "
                "Write .csv, .jsonl or .parquet for the whole text."
            )
        if (n_sheets := len(self._book.worksheets)) > 1:
            notes.append(f"A sheet holds {MAX_SHEET_ROWS:,} rows, so the table runs over {n_sheets} sheets.")
        return notes

    def _start_sheet(self) -> None:
        self._sheet = self._book.create_sheet(f"Sheet{len(self._book.worksheets) + 1}")
        self._n_rows = 0
        self.append(self._columns)

    def _cell(self, value: object) -> object:
        if is_missing(value):
            return None
        if _is_native(value):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return self._spelt(str(value), "n")  # openpyxl itself would round it to 16 digits
        text = cell_text(value)
        stored = _stored_text(text)
        if not _fits(stored):
            stored = _cut(text)
            self._n_cut += 1
        return self._spelt(stored, "s") if stored else None

    def _spelt(self, text: str, data_type: str) -> object:
        """A cell of a stated type, where openpyxl would take `=1+1` for a formula."""
        cell = WriteOnlyCell(self._sheet, text)
        cell.data_type = data_type
        if data_type == "s" and text[0] in "=+-@":
            cell.quotePrefix = True  # still text after someone edits it
        return cell


def _is_native(value: object) -> bool:
    """Whether Excel has a type that holds `value` without loss."""
    if isinstance(value, int):
        return abs(value) < 10**_MAX_DIGITS
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.as_tuple().digits) <= _MAX_DIGITS
    if isinstance(value, datetime | time) and (value.tzinfo is not None or value.microsecond % 1000):
        return False
    return value.year > 1900 if isinstance(value, date) else isinstance(value, time | timedelta)


def _stored_text(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _fits(stored: str) -> bool:
    return len(stored.encode("utf-16-le")) <= 2 * _MAX_CELL_UNITS


def _cut(text: str) -> str:
    """The longest start of `text` that fits once it is escaped."""
    lengths = range(1, _MAX_CELL_UNITS + 1)
    return _stored_text(text[: bisect_left(lengths, True, key=lambda n: not _fits(_stored_text(text[:n])))])
