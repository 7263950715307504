"""A pane of entries in columns, with a cursor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rich.text import Text
from textual.binding import Binding, BindingType

from gpuplan.tui.styles import FAINT, KEY, STRONG
from gpuplan.tui.widgets.kit.lines import fitted, joined, line
from gpuplan.tui.widgets.kit.pane import Pane, heading

Entry = TypeVar("Entry")
GAP = 2  # cells for each column, beyond its width
OPEN = Binding("enter", "open", "open", key_display="enter")  # for the tables whose entries open


@dataclass(frozen=True)
class TableColumn:
    name: str
    min_width: int = 0
    stretch: int = 0  # its share of the spare width
    right: bool = False
    min_table_width: int = 0  # a narrower table leaves it out


def column_widths(columns: Sequence[TableColumn], width: int) -> dict[str, int]:
    """The width of each column that a table of this width has, by name."""
    shown = [column for column in columns if width >= column.min_table_width]
    spare = max(0, width - sum(column.min_width + GAP for column in shown))
    stretch = sum(column.stretch for column in shown) or 1
    return {column.name: column.min_width + spare * column.stretch // stretch for column in shown}


def table_row(columns: Sequence[TableColumn], widths: dict[str, int], cells: dict[str, Text]) -> Text:
    shown = (column for column in columns if column.name in widths)
    return joined(fitted(cells.get(column.name) or Text(), widths[column.name], column.right) for column in shown)


class EntryTable(Pane, Generic[Entry], can_focus=True):
    """Shows a sequence of entries, one a line. A subclass gives the columns and each entry's cells.

    The cursor is always on an entry, if there is one, and always in view.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "first", show=False),
        Binding("end", "last", show=False),
    ]
    title = ""
    empty_text = ""
    table_columns: tuple[TableColumn, ...] = ()
    has_header = True

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id)
        self.entries: Sequence[Entry] = ()
        self._cursor = 0
        self._top = 0  # the index of the first entry in view
        self._drawn: dict[Hashable, tuple[Entry, Text]] = {}
        self._drawn_widths: dict[str, int] = {}

    def cells(self, entry: Entry, widths: dict[str, int]) -> dict[str, Text]:
        raise NotImplementedError

    def entry_key(self, entry: Entry) -> Hashable:
        """What stays the same of an entry from one `show` to the next."""
        raise NotImplementedError

    def open(self, entry: Entry) -> None:
        """Handle Enter on an entry, in a table that binds `OPEN`."""

    def column_title(self, name: str) -> Text:
        return Text(name, FAINT)

    def show(self, entries: Sequence[Entry]) -> None:
        """Replace the entries. A cursor that has been moved stays on its entry; at the top, it stays at the top."""
        if self._cursor:
            key = self.entry_key(self.entries[self._cursor])
            keys = [self.entry_key(entry) for entry in entries]
            cursor = keys.index(key) if key in keys else max(0, min(self._cursor, len(entries) - 1))
            self._top += cursor - self._cursor
            self._cursor = cursor
        self.entries = entries
        self.redraw()

    def action_move(self, step: int) -> None:
        self._cursor = max(0, min(self._cursor + step, len(self.entries) - 1))
        self.redraw()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 2))

    def action_first(self) -> None:
        self.action_move(-len(self.entries))

    def action_last(self) -> None:
        self.action_move(len(self.entries))

    def action_open(self) -> None:
        if self.entries:
            self.open(self.entries[self._cursor])

    def wanted_height(self, width: int) -> int:
        if not self.entries:
            return 2
        return self._head_height + len(self.entries)

    def draw(self, width: int, height: int) -> Sequence[Text]:
        if not self.entries:
            empty = Text.assemble(" ", line(self.empty_text, FAINT))
            return [heading(self.title, width, focused=self.has_focus), empty]
        shown = self._scroll_to_cursor(room=max(1, height - self._head_height))
        position = None
        if len(shown) < len(self.entries):
            position = Text(f"{shown.start + 1}-{shown.stop} of {len(self.entries)}", FAINT)
        lines = [heading(self.title, width, position, focused=self.has_focus)]
        widths = column_widths(self.table_columns, width)
        if self.has_header:
            titles = {name: self.column_title(name) for name in widths}
            lines.append(Text.assemble(" ", table_row(self.table_columns, widths, titles)))
        rows = self._rows([self.entries[index] for index in shown], widths)
        if self.has_focus:
            row = rows[self._cursor - shown.start][1:]  # a copy, without its margin
            row.stylize(STRONG)
            rows[self._cursor - shown.start] = Text.assemble((">", KEY), row)
        return lines + rows

    def _rows(self, entries: Sequence[Entry], widths: dict[str, int]) -> list[Text]:
        """Each entry's line. An entry that was in view the last time, at the same widths, is not drawn again."""
        drawn = self._drawn if widths == self._drawn_widths else {}
        self._drawn = {}
        self._drawn_widths = widths
        rows = []
        for entry in entries:
            key = self.entry_key(entry)
            if key in drawn and drawn[key][0] == entry:
                row = drawn[key][1]
            else:
                row = Text.assemble(" ", table_row(self.table_columns, widths, self.cells(entry, widths)))
            self._drawn[key] = entry, row
            rows.append(row)
        return rows

    @property
    def _head_height(self) -> int:
        return 2 if self.has_header else 1

    def _scroll_to_cursor(self, room: int) -> range:
        """Scroll as little as brings the cursor into view. Returns the indices in view."""
        top = max(self._cursor - room + 1, min(self._top, self._cursor))
        self._top = max(0, min(top, len(self.entries) - room))
        return range(self._top, min(len(self.entries), self._top + room))
