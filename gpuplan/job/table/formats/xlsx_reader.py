"""Reading Excel workbooks, through openpyxl."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, Protocol

import openpyxl
from openpyxl.utils import get_column_letter

from gpuplan.errors import BadInput, first_line, nearest
from gpuplan.job.table.cells import cell_text
from gpuplan.job.table.columns import fold
from gpuplan.job.table.formats.xlsx_formulas import unsaved_formulas
from gpuplan.job.table.header import SAMPLE_ROWS, find_header
from gpuplan.job.table.source import Source
from gpuplan.job.table.table import MAX_SHEET_ROWS, ReadOptions, Row, Style, Table
from gpuplan.units import GIB, size

_MAX_PART_BYTES = GIB
_READ_ROWS = 256
_CELLS_NAMED = 5
# How xlsx spells a character that XML cannot hold.
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")


class _Sheet(Protocol):
    """A sheet of a read-only workbook, whose class openpyxl does not export."""

    title: str
    sheet_state: str

    def reset_dimensions(self) -> None: ...

    def _get_source(self) -> BinaryIO: ...

    def iter_rows(self, *, min_row: int, values_only: bool) -> Iterator[Row]: ...


@dataclass(frozen=True, kw_only=True)
class _SheetHeader:
    """A sheet's header, and how many of the wanted names it holds."""

    sheet: _Sheet
    header_row: int
    columns: tuple[str, ...]
    matches: int
    has_titles: bool


@contextmanager
def _xlsx_errors(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about styles and charts
            yield
    except BadInput:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip, XML and number parsers raise
        raise BadInput(
            f"{name} cannot be read as an xlsx workbook ({first_line(error)}). "
            "Unpack it if it is a zip archive, or save it again as .xlsx or .csv."
        ) from error


def read_xlsx(source: Source, options: ReadOptions, wanted: Sequence[str]) -> Table:
    """Stream the first sheet whose header holds most of the `wanted` names."""
    with _xlsx_errors(source.name):
        _check_unpacked_size(source)
        book = openpyxl.load_workbook(source.stream, read_only=True, data_only=True, keep_links=False)
        sheets = _candidates(source.name, book.worksheets, options.sheet)
        headers = [_find_sheet_header(source.name, sheet, options, wanted) for sheet in sheets]
    found = [header for header in headers if header]
    if not found:
        where = f"on row {options.header_row}" if options.header_row else f"in its first {SAMPLE_ROWS} rows"
        raise BadInput(f"{source.name} has no header {where}. Check --sheet and --header-row.")
    best = max(found, key=lambda header: header.matches)
    notes = []
    if len(book.worksheets) > 1 and options.sheet is None:
        notes.append(f"Read the sheet `{best.sheet.title}`; --sheet picks another.")
    if best.has_titles:
        notes.append(f"The header is on row {best.header_row}; the rows above it are skipped.")
    with _xlsx_errors(source.name):
        unsaved = _check_formulas(source.name, best, wanted)
    return Table(best.columns, _even_rows(source.name, best), tuple(notes), Style(bom=True), unsaved)


def _check_formulas(name: str, found: _SheetHeader, wanted: Sequence[str]) -> list[str]:
    """Refuse formulas with no saved value in a wanted column. For any in the others, return a warning."""
    names = set(map(fold, wanted))
    letters = {get_column_letter(number) for number, column in enumerate(found.columns, 1) if fold(column) in names}
    in_wanted: list[str] = []
    in_others: list[str] = []
    with found.sheet._get_source() as sheet_xml:
        for column, row in unsaved_formulas(sheet_xml):
            cells = in_wanted if column in letters else in_others
            if row > found.header_row and len(cells) <= _CELLS_NAMED:
                cells.append(f"{column}{row}" if len(cells) < _CELLS_NAMED else "and more")
    cure = "Save the workbook again from a spreadsheet; if they are text that begins with =, store them as text."
    if in_wanted:
        raise BadInput(f"{name} has formulas with no saved value, in {', '.join(in_wanted)}. {cure}")
    return [f"Formulas with no saved value are read as empty: {', '.join(in_others)}. {cure}"] if in_others else []


def _check_unpacked_size(source: Source) -> None:
    """Refuse a huge part that is not a sheet. Sheets stream, but openpyxl holds the rest in memory."""
    with zipfile.ZipFile(source.stream) as archive:
        for part in archive.infolist():
            if part.file_size > _MAX_PART_BYTES and "worksheets/" not in part.filename:
                raise BadInput(
                    f"{source.name} unpacks to {size(part.file_size)} of {part.filename}; "
                    f"the limit is {size(_MAX_PART_BYTES)}. Save it as .csv."
                )


def _candidates(name: str, sheets: list[_Sheet], title: str | None) -> list[_Sheet]:
    """The sheet that `--sheet` names or numbers, or else all visible ones."""
    if title is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    named = [sheet for sheet in sheets if fold(sheet.title) == fold(title)]
    numbered = [sheet for number, sheet in enumerate(sheets, 1) if str(number) == title]
    if not named and not numbered:
        raise BadInput(f"{name} has no sheet `{title}`. {nearest(title, [sheet.title for sheet in sheets])}")
    return named or numbered


def _find_sheet_header(name: str, sheet: _Sheet, options: ReadOptions, wanted: Sequence[str]) -> _SheetHeader | None:
    first_row = options.header_row or 1
    rows = [[cell_text(cell) for cell in row] for row in islice(_values(name, sheet, first_row), SAMPLE_ROWS)]
    header = find_header(rows[:1] if options.header_row else rows, wanted)
    if header is None:
        return None
    names = rows[header.index]
    width = max(map(len, rows[header.index :]))
    columns = (*names, *[""] * (width - len(names)))
    return _SheetHeader(
        sheet=sheet,
        header_row=first_row + header.index,
        columns=columns,
        matches=header.matches,
        has_titles=any(rows[: header.index]),
    )


def _values(name: str, sheet: _Sheet, first_row: int) -> Iterator[list[object]]:
    """Yield each row from `first_row`, without its trailing empty cells."""
    sheet.reset_dimensions()  # some programs declare too small a range
    rows = islice(sheet.iter_rows(min_row=first_row, values_only=True), MAX_SHEET_ROWS)
    while True:
        # In batches, so that the warning filter is never in force while the caller runs.
        with _xlsx_errors(name):
            batch = list(islice(rows, _READ_ROWS))
        if not batch:
            return
        for row in batch:
            cells = [_unescape(cell) if isinstance(cell, str) else cell for cell in row]
            while cells and cells[-1] in (None, ""):
                cells.pop()
            yield cells


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _even_rows(name: str, found: _SheetHeader) -> Iterator[Row]:
    """Yield rows as wide as the header: skip blank ones, pad short ones and refuse long ones."""
    width = len(found.columns)
    first_row = found.header_row + 1
    for number, cells in enumerate(_values(name, found.sheet, first_row), first_row):
        if any(cell_text(cell).strip() for cell in cells[width:]):
            raise BadInput(
                f"{name}, sheet `{found.sheet.title}`, row {number}: column {len(cells)} has a value, but "
                f"the header ends at column {width}. Name that column, or pass --header-row."
            )
        if any(cell_text(cell).strip() for cell in cells):
            yield (*cells[:width], *[None] * (width - len(cells)))
