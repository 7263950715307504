"""Matching column names, and making repeated ones distinct."""

import unicodedata
from collections.abc import Sequence

from gpuplan.errors import BadInput, nearest

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


class NoSuchColumn(BadInput):
    def __init__(self, name: str, columns: Sequence[str]) -> None:
        self.name = name
        named = [column for column in columns if column.strip()]
        offer = nearest(name, named) if named else "It has no named columns."
        super().__init__(
            f"The table has no column `{name}`. {offer}\n"
            "  If its header was misread, pass --header-row, --delimiter or --sheet."
        )


def fold(name: str) -> str:
    """Normalise a name for comparison: drop its case, stray spaces and invisible marks, and apply NFKC."""
    return " ".join(unicodedata.normalize("NFKC", name).translate(_INVISIBLE).casefold().split())


def find_column(columns: Sequence[str], name: str) -> int:
    """Return the index of the one column called `name`: an exact match, or else one after `fold`."""
    found = [i for i, column in enumerate(columns) if column == name]
    found = found or [i for i, column in enumerate(columns) if fold(column) == fold(name)]
    if not found:
        raise NoSuchColumn(name, columns)
    if len(found) > 1:
        positions = " and ".join(str(i + 1) for i in found)
        raise BadInput(f"The table's header has `{name}` more than once, as columns {positions}. Rename all but one.")
    return found[0]


def distinct_names(columns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Rename repeated columns for a format that forbids them. Return the names, and a note for each change."""
    taken = set(columns)
    seen = set()
    names = []
    notes = []
    for position, column in enumerate(columns, 1):
        name = column
        if column in seen:
            name = f"{column}_{position}"
            while name in taken:
                name += "_"
            taken.add(name)
            notes.append(f"Column {position} repeats the name `{column}`, so it is written as `{name}`.")
        seen.add(column)
        names.append(name)
    return names, notes
