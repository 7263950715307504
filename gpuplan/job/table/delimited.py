"""CSV, TSV and plain text."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import BinaryIO

from gpuplan.errors import BadInput
from gpuplan.job.table.cells import cell_text
from gpuplan.job.table.decoding import TextFile
from gpuplan.job.table.dialect import DELIMITER_NAMES, TableLayout, detect_layout
from gpuplan.job.table.header import n_filled
from gpuplan.job.table.records import NO_DELIMITER, split_records
from gpuplan.job.table.table import ReadOptions, Row, Style, Table
from gpuplan.units import count

# Spreadsheets skip white space before they look for a formula.
_FORMULA = re.compile(r"\s*[-=+@]")


def read_delimited(text: TextFile, extension: str, options: ReadOptions, wanted: Sequence[str]) -> Table:
    layout = detect_layout(text, options, wanted)
    if _is_plain_text(layout, extension, options, wanted):
        return _read_plain_text(text, wanted[0] if wanted else "text")
    lines = islice(text.lines(), layout.header_line - 1, None)
    records = split_records(text.name, lines, layout.dialect, layout.header_line)
    _, header = next(records)
    delimiter = layout.dialect.delimiter
    # A tab goes with its extension, and does not follow the table into a .csv file.
    keeps_delimiter = delimiter != NO_DELIMITER and (delimiter != "\t" or extension == ".csv")
    style = Style(delimiter if keeps_delimiter else ",", _needs_bom(text), layout.line_end)
    notes = text.notes + tuple(_describe(layout, extension, options))
    return Table(tuple(header), _even_rows(text.name, records, len(header)), notes, style)


def _needs_bom(text: TextFile) -> bool:
    """Other encodings mostly come from Excel, which knows UTF-8 only by its byte-order mark."""
    return not text.is_plain_utf8


def _is_plain_text(layout: TableLayout, extension: str, options: ReadOptions, wanted: Sequence[str]) -> bool:
    if extension in (".csv", ".tsv", ".tab") or options.delimiter or options.header_row or len(wanted) > 1:
        return False
    # Sentences have commas, so it takes a regular shape as well as a name to make a header.
    if layout.matches and len(layout.header) == 1:
        return layout.has_titles
    if layout.matches:
        return layout.fit < 0.5 and layout.dialect.delimiter != "\t"
    regular = n_filled(layout.header) > 1 and layout.fit == 1
    return not (regular and (layout.dialect.delimiter == "\t" or extension != ".txt"))


def _read_plain_text(text: TextFile, column: str) -> Table:
    rows = ((line.rstrip("\r\n"),) for line in text.lines() if not line.isspace())
    note = f"Read as plain text with no header: each line is one `{column}`."
    return Table((column,), rows, (*text.notes, note), Style(bom=_needs_bom(text)))


def _describe(layout: TableLayout, extension: str, options: ReadOptions) -> Iterator[str]:
    delimiter = layout.dialect.delimiter
    usual = "\t" if extension in (".tsv", ".tab") else ","
    if delimiter == NO_DELIMITER and layout.fit < 1:
        yield "The header names one column, so each line is one cell, commas and all."
    if delimiter not in (usual, NO_DELIMITER) and options.delimiter is None:
        yield f"Cells are separated by a {DELIMITER_NAMES.get(delimiter, repr(delimiter))}."
    if layout.dialect.spaced:
        yield "Spaces after each delimiter are not part of the cells."
    if layout.short_line:
        yield f"Line {layout.short_line} has fewer cells than the header; missing cells are read as empty."
    if layout.has_titles:
        yield f"The header is on line {layout.header_line}; the lines above it are skipped."


def _even_rows(name: str, records: Iterator[tuple[int, list[str]]], width: int) -> Iterator[Row]:
    for line, cells in records:
        # In one column, `""` is how a writer tells an empty cell from a blank line.
        if not "".join(cells).strip() and not (width == 1 and cells == [""]):
            continue
        if len(cells) != width:
            if n_filled(cells[width:]):
                raise BadInput(
                    f"{name}, line {line}: the row has {len(cells)} cells, but the header has {width}. "
                    'Put quotes (") round any cell that holds the delimiter; or, if the header was '
                    "misread, pass --delimiter or --header-row."
                )
            cells = cells[:width] + [""] * (width - len(cells))
        yield tuple(cells)


class _Utf8Lines:
    """Lets `csv` believe that lines end in CRLF: it quotes only the line breaks that it ends lines with."""

    def __init__(self, file: BinaryIO, line_end: str) -> None:
        self._file, self._line_end = file, line_end

    def write(self, line: str) -> None:
        self._file.write(cell_text(line[:-2] + self._line_end).encode())


def write_delimited(
    file: BinaryIO,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Style,
    generated: Mapping[int, type],
) -> list[str]:
    if style.bom:
        file.write("\ufeff".encode())
    writer = csv.writer(_Utf8Lines(file, style.line_end), delimiter=style.delimiter)
    writer.writerow(columns)
    answers = [position for position, kind in generated.items() if kind is str]
    n_guarded = 0
    for row in rows:
        cells = [cell if type(cell) is str else cell_text(cell) for cell in row]
        for position in answers:
            if _FORMULA.match(cells[position]):
                cells[position] = "'" + cells[position]
                n_guarded += 1
        writer.writerow(cells)
    if not n_guarded:
        return []
    return [
        f"Put an apostrophe before {count(n_guarded, 'answer')} starting with =, +, - or @, so that "
        "spreadsheets see text. Write .jsonl, .parquet or .xlsx for the exact text."
    ]
