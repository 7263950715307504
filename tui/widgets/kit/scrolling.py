"""Panes that hold more than they show."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType

from gpuplan.tui.widgets.kit.lines import Line
from gpuplan.tui.widgets.kit.pane import Pane

FAR = 10**9


class Scrolling(Pane, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", f"move({-FAR})", show=False),
        Binding("end", f"move({FAR})", show=False),
    ]
    top = 0

    def action_move(self, lines: int) -> None:
        self.top += lines
        self.redraw()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 2))

    def window(self, count: int, room: int) -> tuple[range, Line]:
        """Which of `count` entries are shown, and a note that says so if some are not."""
        self.top = max(0, min(self.top, count - room))
        shown = range(self.top, min(count, self.top + max(0, room)))
        return shown, ((f"{shown.start + 1}-{shown.stop} of {count}", "faint"),) if len(shown) < count else ()


class Page(Scrolling):
    """Text that is wrapped anew only when it, or the width, has changed."""

    def __init__(self, title: str, write: Callable[[int], Sequence[Line]], id: str | None = None) -> None:
        super().__init__(id)
        self.title, self._write = title, write
        self._written: tuple[int, Sequence[Line]] = 0, ()

    def show(self, write: Callable[[int], Sequence[Line]]) -> None:
        self._write, self._written = write, (0, ())
        self.redraw()

    def wanted_height(self, width: int) -> int:
        return 1 + len(self._text(width))

    def draw(self, width: int, height: int) -> Sequence[Line]:
        text = self._text(width)
        shown, note = self.window(len(text), height - 1)
        return [self.heading(self.title, width, note), *(((" ", ""), *text[at]) for at in shown)]

    def _text(self, width: int) -> Sequence[Line]:
        if self._written[0] != width:
            self._written = width, self._write(width - 2)
        return self._written[1]
