"""A pane of entries in columns, with a cursor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from textual.binding import Binding, BindingType

from gpuplan.tui.widgets.kit.lines import Line, fitted, joined, plain
from gpuplan.tui.widgets.kit.scrolling import Scrolling

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Column:
    name: str
    width: int = 0  # the least
    stretch: int = 0  # its share of what is over
    right: bool = False
    from_width: int = 0  # it is left out of a narrower table


def sized(columns: Sequence[Column], width: int) -> dict[Column, int]:
    shown = [column for column in columns if width >= column.from_width]
    spare = max(0, width - sum(column.width + 2 for column in shown))
    stretch = sum(column.stretch for column in shown) or 1
    return {column: column.width + spare * column.stretch // stretch for column in shown}


def row(widths: dict[Column, int], cells: dict[str, Line]) -> Line:
    return joined(fitted(cells.get(column.name, ()), width, column.right) for column, width in widths.items())


class Table(Scrolling, Generic[Entry]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "open", show=False)]
    title = ""
    if_empty = ""
    columns: tuple[Column, ...] = ()
    has_header = True

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id)
        self.entries: Sequence[Entry] = ()
        self.cursor = 0

    def cells(self, entry: Entry, widths: dict[str, int]) -> dict[str, Line]:
        raise NotImplementedError

    def identity(self, entry: Entry) -> Hashable:
        return id(entry)

    def open(self, entry: Entry) -> None:
        """Enter was pressed on it."""

    def column_name(self, column: Column) -> str:
        return column.name

    def show(self, entries: Sequence[Entry]) -> None:
        """A cursor that has been moved stays on its entry. At the top, it stays at the top."""
        if self.cursor:
            wanted = self.identity(self.entries[self.cursor])
            found = (at for at, entry in enumerate(entries) if self.identity(entry) == wanted)
            cursor = next(found, max(0, min(self.cursor, len(entries) - 1)))
            self.top, self.cursor = self.top + cursor - self.cursor, cursor
        self.entries = entries
        self.redraw()

    def action_move(self, lines: int) -> None:
        self.cursor = max(0, min(self.cursor + lines, len(self.entries) - 1))
        self.redraw()

    def action_open(self) -> None:
        if self.entries:
            self.open(self.entries[self.cursor])

    def wanted_height(self, width: int) -> int:
        return 1 + (self.has_header + len(self.entries) if self.entries else 1)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        if not self.entries:
            return [self.heading(self.title, width), ((" ", ""), *plain(self.if_empty, "faint"))]
        room = max(1, height - 1 - self.has_header)
        self.top = max(self.cursor - room + 1, min(self.top, self.cursor))
        shown, note = self.window(len(self.entries), room)
        widths = sized(self.columns, width)
        lines = [self.heading(self.title, width, note)]
        if self.has_header:
            lines.append(((" ", ""), *row(widths, {c.name: plain(self.column_name(c), "faint") for c in widths})))
        by_name = {column.name: width for column, width in widths.items()}
        for at in shown:
            line = row(widths, self.cells(self.entries[at], by_name))
            if self.has_focus and at == self.cursor:
                lines.append(((">", "key"), *((text, f"{role} cursor") for text, role in line)))
            else:
                lines.append(((" ", ""), *line))
        return lines
