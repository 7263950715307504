"""Reading CSV, TSV and plain text, and writing CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO

from gpuplan.errors import BadInput
from gpuplan.job.table.cells import cell_text
from gpuplan.job.table.decoding import TextFile
from gpuplan.job.table.formats.dialect import DELIMITER_NAMES, Detection, detect_dialect
from gpuplan.job.table.header import num_filled
from gpuplan.job.table.records import NO_DELIMITER, split_records
from gpuplan.job.table.table import ReadOptions, Row, Style, Table
from gpuplan.units import count

# Spreadsheets skip white space before they look for a formula.
_FORMULA = re.compile(r"\s*[-=+@]")
_NUMBER = re.compile(r"\s*[-+](\d+([.,]\d+)*|\.\d+)([eE][-+]?\d+)?%?\s*")
Records = Iterator[tuple[int, list[str]]]


def read_delimited(text: TextFile, extension: str, options: ReadOptions, wanted: Sequence[str]) -> Table:
    """Detect the delimiter and the header, and stream the rows below it."""
    detection = detect_dialect(text, options, wanted)
    if _is_plain_text(detection, extension, options, wanted):
        return _read_plain_text(text, wanted[0] if wanted else "text")
    lines = islice(text.lines(), detection.header_line - 1, None)
    records = split_records(text.name, lines, detection.dialect, detection.header_line)
    _, header = next(records)
    delimiter = detection.dialect.delimiter
    # A tab goes with its extension, and does not follow the table into a .csv file.
    keeps_delimiter = delimiter != NO_DELIMITER and (delimiter != "\t" or extension == ".csv")
    style = Style(delimiter=delimiter if keeps_delimiter else ",", bom=_needs_bom(text), line_end=detection.line_end)
    notes = text.notes + tuple(_describe(detection, extension, options))
    warnings: list[str] = []
    if options.quoting is None and (delimiter == "\t" or len(header) > 2):
        records = _watched_for_swallowed_rows(text.name, records, delimiter, len(header), warnings)
    return Table(tuple(header), _even_rows(text.name, records, len(header)), notes, style, warnings)


def _watched_for_swallowed_rows(
    name: str, records: Records, delimiter: str, width: int, warnings: list[str]
) -> Records:
    """Refuse a quoted cell whose lines would each be a whole row, if quotes were plain text.

    Commas and semicolons are in prose too, so there it happens by chance, and only the first gets a warning.
    """
    is_found = False
    for line, cells in records:
        if not is_found and "\n" in (record := delimiter.join(cells)):
            lines = record.split("\n")
            is_found = all(text.count(delimiter) == width - 1 for text in lines)
            span = f"{line} to {line + len(lines) - 1}"
            if is_found and delimiter not in ",;":
                raise BadInput(
                    f"{name}, lines {span}: these are {len(lines)} rows if quotes are plain text, and one row if a "
                    "quote opens a cell. Say which, with --quoting none or --quoting minimal."
                )
            if is_found:
                warnings.append(
                    f"Lines {span} are read as one row, because a quote opens a cell there. "
                    "If the file's quotes are plain text, pass --quoting none."
                )
        yield line, cells


def _needs_bom(text: TextFile) -> bool:
    """Whether the output gets a byte-order mark. Other encodings mostly come from Excel, which needs one."""
    return not text.is_plain_utf8


def _is_plain_text(detection: Detection, extension: str, options: ReadOptions, wanted: Sequence[str]) -> bool:
    """Whether the file is one prompt a line, with no header."""
    if extension in (".csv", ".tsv", ".tab") or options.delimiter or options.header_row or len(wanted) > 1:
        return False
    # Sentences have commas, so it takes a regular shape as well as a name to make a header.
    if detection.matches and len(detection.header) == 1:
        return detection.has_titles
    if detection.matches:
        return detection.fit < 0.5 and detection.dialect.delimiter != "\t"
    regular = num_filled(detection.header) > 1 and detection.fit == 1
    return not (regular and (detection.dialect.delimiter == "\t" or extension != ".txt"))


def _read_plain_text(text: TextFile, column: str) -> Table:
    rows = ((line.rstrip("\r\n"),) for line in text.lines() if not line.isspace())
    note = f"Read as plain text with no header: each line is one `{column}`."
    return Table((column,), rows, (*text.notes, note), Style(bom=_needs_bom(text)))


def _describe(detection: Detection, extension: str, options: ReadOptions) -> Iterator[str]:
    """Yield a note for each detected thing that the user might not expect."""
    delimiter = detection.dialect.delimiter
    usual = "\t" if extension in (".tsv", ".tab") else ","
    if delimiter == NO_DELIMITER and detection.fit < 1:
        yield "The header names one column, so each line is one cell, commas and all."
    if delimiter not in (usual, NO_DELIMITER) and options.delimiter is None:
        yield f"Cells are separated by a {DELIMITER_NAMES.get(delimiter, repr(delimiter))}."
    if detection.dialect.spaced:
        yield "Spaces after each delimiter are not part of the cells."
    if detection.short_line:
        yield f"Line {detection.short_line} has fewer cells than the header; missing cells are read as empty."
    if detection.has_titles:
        yield f"The header is on line {detection.header_line}; the lines above it are skipped."


def _even_rows(name: str, records: Records, width: int) -> Iterator[Row]:
    """Yield rows of exactly `width` cells: skip blank ones, pad short ones and refuse long ones."""
    for line, cells in records:
        # In one column, `""` is how a writer tells an empty cell from a blank line.
        if not "".join(cells).strip() and not (width == 1 and cells == [""]):
            continue
        if len(cells) != width:
            if num_filled(cells[width:]):
                raise BadInput(
                    f"{name}, line {line}: the row has {len(cells)} cells, but the header has {width}. "
                    'Put quotes (") round any cell that holds the delimiter; or, if the header was '
                    "misread, pass --delimiter or --header-row."
                )
            cells = cells[:width] + [""] * (width - len(cells))
        yield tuple(cells)


class _Utf8Lines:
    """Encodes `csv.writer`'s lines, and replaces their CRLF with `line_end`.

    The writer keeps CRLF because it quotes only the line breaks that it ends lines with, and both need quotes.
    """

    def __init__(self, file: BinaryIO, line_end: str) -> None:
        self._file = file
        self._line_end = line_end

    def write(self, line: str) -> None:
        self._file.write(cell_text(line.removesuffix("\r\n") + self._line_end).encode())


def write_delimited(
    file: BinaryIO,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Style,
    guarded: Sequence[int],
) -> list[str]:
    """Write UTF-8 in the input's style, and return notes. In `guarded` columns, a formula gets an apostrophe."""
    if style.bom:
        file.write("\ufeff".encode())
    writer = csv.writer(_Utf8Lines(file, style.line_end), delimiter=style.delimiter)
    writer.writerow(columns)
    num_guarded = 0
    for row in rows:
        cells = [cell if type(cell) is str else cell_text(cell) for cell in row]
        for i in guarded:
            if _FORMULA.match(cells[i]) and not _NUMBER.fullmatch(cells[i]):
                cells[i] = "'" + cells[i]
                num_guarded += 1
        writer.writerow(cells)
    if not num_guarded:
        return []
    return [
        f"Put an apostrophe before {count(num_guarded, 'answer')} starting with =, +, - or @, so that "
        "spreadsheets see text. For the exact text, pass --no-formula-guard or write another format."
    ]
