"""Splitting CSV lines into records, each with the number of the line that it starts on."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpuplan.errors import BadInput
from gpuplan.job.table.table import MAX_CELL_CHARS

# The delimiter of a one-column file: a lone surrogate, which decoded text never holds.
NO_DELIMITER = "\ud800"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool = False  # a space follows each delimiter
    quoted: bool = True  # False: quotes are plain text


def split_records(
    name: str, lines: Iterable[str], dialect: Dialect, first_line: int, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's line number and cells. Unless `strict`, any quoting is accepted."""
    # The limit is the whole process's, so one that the calling program raised is left alone.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    record_lines: list[str] = []  # what the reader has consumed for the current record

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(
        recorded_lines(),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=strict,
    )
    number = first_line
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _recover(f"{name}, line {number}", "".join(record_lines), dialect, error)
        yield number, cells
        number += len(record_lines)
        record_lines.clear()


def _recover(location: str, record: str, dialect: Dialect, error: csv.Error) -> list[str]:
    """Split a record that `csv` refused, or raise `BadInput` with the cause."""
    if "field limit" in str(error):
        raise BadInput(
            f"{location}: a cell is longer than the limit of {MAX_CELL_CHARS:,} characters, or its "
            "opening quote is never closed. Close the quote, or split the cell."
        )
    cells = _split_loosely(record.rstrip("\r\n"), dialect.delimiter)
    if cells is None:
        raise BadInput(
            f'{location}: a quote (") opens a cell and is never closed. Close it at the end of the cell, '
            'and double any quote inside the cell (""). If the file\'s quotes are plain text, pass --quoting none.'
        )
    return cells


def _split_loosely(record: str, delimiter: str) -> list[str] | None:
    """Split a record with an unambiguous slip: spaces after a closing quote, or `"Stop" she said`. Else None."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *"((?:[^"]++|"")*+)" *(?={mark}|\Z)|([^{mark}\r\n]*+)(?={mark}|\Z)')
    cells = []
    position = 0
    while position <= len(record):
        match = cell.match(record, position)
        if match is None:
            return None
        quoted, bare = match.groups()
        if quoted is None and bare.startswith('"') and bare.count('"') % 2:
            return None
        cells.append(bare if quoted is None else quoted.replace('""', '"'))
        position = match.end() + 1
    return cells
