"""Finding the header among the first rows of a text file or a sheet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.job.table.columns import fold

SAMPLE_ROWS = 100

_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_MAX_NAME_CHARS = 1000  # spares folding cells that are plainly data


@dataclass(frozen=True)
class Header:
    index: int  # among the rows that were searched
    matches: int  # how many of the wanted names it holds


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> Header | None:
    """Find the row with most `wanted` names, of those with only titles above them. None if all rows are blank."""
    names = {fold(name) for name in wanted}
    filled_rows = [i for i, row in enumerate(rows) if num_filled(row)]
    if not filled_rows:
        return None
    candidates = [i for i in filled_rows if i == filled_rows[0] or _is_under_titles(rows, i)]
    matches = {i: _num_matches(rows[i], names) for i in candidates}
    max_matches = max(matches.values())
    index = next(i for i in candidates if matches[i] == max_matches)
    # A lone cell is a title, even one that spells a wanted name, if the first wider row matches as well.
    wide_index = next((i for i in filled_rows if i >= index and num_filled(rows[i]) > 1), index)
    stays_wide = next((len(rows[i]) > 1 for i in filled_rows if i > wide_index), False)
    follows_blank_row = not num_filled(rows[wide_index - 1])
    if matches.get(wide_index) == max_matches and stays_wide and (max_matches or follows_blank_row):
        index = wide_index
    return Header(index, max_matches)


def num_filled(row: Sequence[str]) -> int:
    """Count the cells that are not blank."""
    return sum(1 for cell in row if cell.strip())


def _num_matches(row: Sequence[str], names: set[str]) -> int:
    return len(names.intersection(fold(cell) for cell in row if len(cell) <= _MAX_NAME_CHARS))


def _is_under_titles(rows: Sequence[Sequence[str]], index: int) -> bool:
    """Whether the rows above `index` look like titles.

    This keeps a row of data from being taken for the header because one of its cells is a wanted name.
    """
    above = [num_filled(row) for row in rows[:index] if row and not row[0].startswith("#")]
    if not num_filled(rows[index - 1]) or not any(above):
        return True
    if max(above) >= num_filled(rows[index]):
        return False
    return max(above) == 1 or not any(_NUMBER.fullmatch(cell) for cell in rows[index])
