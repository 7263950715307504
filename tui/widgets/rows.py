"""A run's rows, of which only those in view are ever read."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

from rich.cells import cell_len
from rich.text import Text
from textual.binding import Binding, BindingType

from gpuplan.errors import BadInput
from gpuplan.job.table import cell_text
from gpuplan.launcher.offline.browsing.saved_table import SavedTable, ShownRow
from gpuplan.tui.screens.modals import PageScreen
from gpuplan.tui.styles import BAD, FAINT, KEY, STRONG
from gpuplan.tui.widgets.kit.lines import line, paragraphs, wrapped
from gpuplan.tui.widgets.kit.table import GAP, EntryTable, TableColumn

MAX_WIDTH = 40  # of a column, unless its name is longer
MAX_FULL_CHARS = 100_000  # of a cell, in a row's own page
NUMBER = "row"
_STYLES = {"done": "", "failed": BAD, "waiting": FAINT}


class RowTable(EntryTable[int]):
    """Its entries are positions in the table. One column is chosen, and is always in view."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", show=False),
        Binding("left,h", "choose(-1)", show=False),
        Binding("right,l", "choose(1)", "column", key_display="←→"),
    ]
    empty_text = "No row."

    def __init__(self, table: SavedTable) -> None:
        super().__init__()
        self.table = table
        self.column = len(table.outputs.kept)  # the first of the answers
        self._first_column = 0  # in view
        self._widths: dict[int, int] = {}  # they only grow, so that columns do not jump
        self._in_view: dict[int, ShownRow] = {}

    def show(self, entries: Sequence[int]) -> None:
        self.entries = entries
        self.column = min(self.column, len(self.table.columns) - 1)
        self.action_move(0)

    def action_choose(self, step: int) -> None:
        self.column = max(0, min(self.column + step, len(self.table.columns) - 1))
        self.redraw()

    def entry_key(self, entry: int) -> Hashable:
        return entry

    def draw(self, width: int, height: int) -> Sequence[Text]:
        positions = [self.entries[index] for index in self._scroll_to_cursor(max(1, height - self._head_height))]
        try:
            self._in_view = dict(zip(positions, self.table.rows(positions), strict=True))
        except BadInput as error:
            return wrapped(str(error), width, BAD)
        self._drawn.clear()  # a row's cells change as it is answered
        self.table_columns = self._columns_within(width)
        return super().draw(width, height)

    def column_title(self, name: str) -> Text:
        if name == NUMBER:
            return Text(NUMBER, FAINT)
        return line(self.table.columns[int(name)], f"{KEY} underline" if int(name) == self.column else FAINT)

    def cells(self, entry: int, widths: dict[str, int]) -> dict[str, Text]:
        row = self._in_view[entry]
        style = _STYLES[row.state]
        cells = {name: line(cell_text(row.cells[int(name)]), style) for name in widths if name != NUMBER}
        return cells | {NUMBER: Text(str(row.number), style or FAINT)}

    def open(self, entry: int) -> None:
        """The answers come first, since the input's cells can run to pages."""
        if not (row := self._in_view.get(entry)):
            return
        named = list(zip(self.table.columns, map(cell_text, row.cells), strict=True))
        num_kept = len(self.table.outputs.kept)
        parts = []
        for name, text in (*named[num_kept:], *named[:num_kept]):
            more = f"\n[{len(text) - MAX_FULL_CHARS:,} more characters]" if len(text) > MAX_FULL_CHARS else ""
            parts += [line(name, STRONG), paragraphs(text[:MAX_FULL_CHARS] + more), Text()] if text else []
        self.app.push_screen(PageScreen(f"Row {row.number}", Text("\n").join(parts)))

    def _columns_within(self, width: int) -> tuple[TableColumn, ...]:
        """The columns that fit, scrolled as little as brings the chosen one into view. No name is cut."""
        number_width = max([len(NUMBER), *(len(str(row.number)) for row in self._in_view.values())])
        room = width - number_width - GAP
        self._first_column = max(min(self._first_column, self.column), self.column - room // (1 + GAP))
        while self._first_column < self.column and self._width_of(range(self._first_column, self.column + 1)) > room:
            self._first_column += 1
        columns = [TableColumn(NUMBER, number_width, right=True)]
        for index in range(self._first_column, len(self.table.columns)):
            name_width = cell_len(self.table.columns[index])
            own_width = min(self._width_of([index]), room) - GAP
            if own_width < max(1, name_width) and index != self.column:
                break
            columns.append(TableColumn(str(index), own_width))
            room -= own_width + GAP
        return tuple(columns)

    def _width_of(self, indices: Sequence[int]) -> int:
        for index in indices:
            cells = (line(cell_text(row.cells[index])).cell_len for row in self._in_view.values())
            widest = min(MAX_WIDTH, max(cells, default=0))
            self._widths[index] = max(self._widths.get(index, 1), widest, cell_len(self.table.columns[index]))
        return sum(self._widths[index] + GAP for index in indices)
