"""Finding the header among the first rows of a text file or a sheet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.job.table.columns import fold

SAMPLE_ROWS = 100

_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_LONGEST_NAME_CHARS = 1000  # spares folding cells that are plainly data


@dataclass(frozen=True)
class Header:
    index: int  # among the rows that were searched
    matches: int  # how many of the wanted names it holds


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> Header | None:
    """The row with most wanted names, of those with only titles above them; None if all are blank."""
    names = {fold(name) for name in wanted}
    used = [i for i, row in enumerate(rows) if n_filled(row)]
    if not used:
        return None
    candidates = [i for i in used if i == used[0] or _is_under_titles(rows, i)]
    matches = {i: _n_matches(rows[i], names) for i in candidates}
    most = max(matches.values())
    first = next(i for i in candidates if matches[i] == most)
    # A lone cell is a title, even one that spells a wanted name, if the first wider row does as well.
    wide = next((i for i in used if i >= first and n_filled(rows[i]) > 1), first)
    stays_wide = next((len(rows[i]) > 1 for i in used if i > wide), False)
    if matches.get(wide) == most and stays_wide and (most or not n_filled(rows[wide - 1])):
        first = wide
    return Header(first, most)


def n_filled(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _n_matches(row: Sequence[str], names: set[str]) -> int:
    return len(names.intersection(fold(cell) for cell in row if len(cell) <= _LONGEST_NAME_CHARS))


def _is_under_titles(rows: Sequence[Sequence[str]], index: int) -> bool:
    """Keeps a row of data from being taken for the header because one of its cells is a wanted name."""
    above = [n_filled(row) for row in rows[:index] if row and not row[0].startswith("#")]
    if not n_filled(rows[index - 1]) or not any(above):
        return True
    if max(above) >= n_filled(rows[index]):
        return False
    return max(above) == 1 or not any(_NUMBER.fullmatch(cell) for cell in rows[index])
