"""Splitting lines into cells, knowing the line that each record starts on."""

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


def split_records(
    name: str, lines: Iterable[str], dialect: Dialect, first_line: int, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each record and its line number. Unless `strict`, any quoting is accepted."""
    # The limit is the whole process's, so one that the calling program raised is left alone.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(take(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=strict)
    number = first_line
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _mend(f"{name}, line {number}", "".join(taken), dialect, error)
        yield number, cells
        number += len(taken)
        taken.clear()


def _mend(place: str, record: str, dialect: Dialect, error: csv.Error) -> list[str]:
    if "field limit" in str(error):
        raise BadInput(
            f"{place}: a cell is longer than the limit of {MAX_CELL_CHARS:,} characters, or its "
            "opening quote is never closed. Close the quote, or split the cell."
        )
    cells = _split_loosely(record.rstrip("\r\n"), dialect.delimiter)
    if cells is None:
        raise BadInput(
            f'{place}: a quote (") opens a cell and is never closed. Close it at the end of the cell, '
            'and double any quote inside the cell ("").'
        )
    return cells


def _split_loosely(record: str, delimiter: str) -> list[str] | None:
    """Accepts the two slips with one meaning: spaces after a closing quote, and `"Stop" she said`."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *"((?:[^"]++|"")*+)" *(?={mark}|\Z)|([^{mark}\r\n]*+)(?={mark}|\Z)')
    cells, position = [], 0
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
