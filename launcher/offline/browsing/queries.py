"""Search, sort and sum up a saved table. Each takes one pass over it, on a thread, while the screen stays live."""

import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from gpuplan.errors import BadInput
from gpuplan.job.metrics.agreement import Label, as_label
from gpuplan.job.table import cell_text
from gpuplan.launcher.offline.browsing.saved_table import SavedTable, ShownRow

KEY_CHARS = 60  # of a text, by which it is sorted and counted
MAX_BARS = 20


@dataclass(frozen=True)
class Query:
    words: str = ""  # that one of a row's cells must hold, whatever their case
    only: Literal["failed", "cut"] | None = None
    column: int | None = None  # whose values are kept, to sort by or to count
    is_descending: bool = False

    def takes(self, row: ShownRow) -> bool:
        if (self.only == "failed" and row.state != "failed") or (self.only == "cut" and not row.is_cut):
            return False
        words = self.words.casefold()
        return not words or any(
            words in cell_text(cell).casefold() for cell in row.cells if not isinstance(cell, array)
        )


class Scan:
    """One pass, with a table of its own. Other threads may read its attributes at any time."""

    def __init__(self, output: Path, query: Query) -> None:
        self.query = query
        self.positions: Sequence[int] = ()  # of the rows found so far. They are sorted once all are
        self.share_read = 0.0
        self.is_done = False
        self.error: str | None = None
        self._labels: list[Label | None] = []  # of those rows, in the table's order
        self._is_cancelled = False
        threading.Thread(target=self._run, args=(output,), daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True

    def distribution(self) -> list[tuple[str, int]]:
        """How many of the rows have each of the column's commonest values, or a number in each range."""
        counts = Counter(self._labels)
        num_empty = counts.pop(None, 0)
        if any(isinstance(label, str) for label in counts):
            bars = [(_name_of(label), rows) for label, rows in counts.most_common(MAX_BARS)]
            if num_others := counts.total() - sum(rows for _, rows in bars):
                bars.append(("(others)", num_others))
        elif len(counts) <= MAX_BARS:
            bars = [(_name_of(label), counts[label]) for label in sorted(filter(lambda one: one is not None, counts))]  # type: ignore[type-var]
        else:
            heights, edges = np.histogram(np.array(list(counts)), MAX_BARS, weights=list(counts.values()))
            bars = [(f"{edges[index]:.4g} to {edges[index + 1]:.4g}", int(rows)) for index, rows in enumerate(heights)]
        return bars + ([("(empty)", num_empty)] if num_empty else [])

    def _run(self, output: Path) -> None:
        try:
            self._read(SavedTable(output))
        except BadInput as error:
            self.error = str(error)
        self.is_done = True

    def _read(self, table: SavedTable) -> None:
        query = self.query
        self.positions = positions = array("q")
        for position, row in enumerate(table.all_rows()):
            if self._is_cancelled:
                return
            self.share_read = position / len(table)
            if query.takes(row):
                positions.append(position)
                if query.column is not None:
                    self._labels.append(as_label(cell_text(row.cells[query.column])[:KEY_CHARS]))
        if query.column is not None:
            self.positions = self._sorted(positions)

    def _sorted(self, positions: Sequence[int]) -> list[int]:
        """Numbers by their value, and then texts. Empty cells come last in either direction."""
        labels = self._labels
        filled = [index for index, label in enumerate(labels) if label is not None]
        filled.sort(key=lambda index: (isinstance(labels[index], str), labels[index]), reverse=self.query.is_descending)
        return [
            positions[index] for index in (*filled, *(index for index, label in enumerate(labels) if label is None))
        ]


def _name_of(label: Label | None) -> str:
    return f"{label:.10g}" if isinstance(label, float) else str(label)
