"""The widget that the others are made of: lines under a heading, repainted only where they change.

A dashboard shares its cores with the run that it shows, and Textual's own tables repaint whole.
"""

from collections.abc import Sequence
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gpuplan.tui.widgets.kit.lines import Line, fitted, inert, width_of

NEIGHBOUR_ROLES = tuple(f"neighbour-{number}" for number in range(4))
ROLES = {"faint", "strong", "label", "key", "heading", "cursor", "good", "warning", "bad", "ours", "trace"}


class Pane(Widget):
    COMPONENT_CLASSES: ClassVar[set[str]] = ROLES | set(NEIGHBOUR_ROLES)
    ALLOW_SELECT = False

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._lines: Sequence[Line] = ()
        self._wanted = 0
        self._looks: dict[str, Style] = {}

    def draw(self, width: int, height: int) -> Sequence[Line]:
        raise NotImplementedError

    def wanted_height(self, width: int) -> int:
        """Where the stylesheet says `height: auto`."""
        return len(self.draw(width, 0))

    def redraw(self) -> None:
        width, height = self.size
        if not width:
            return
        if self.styles.is_auto_height and self.wanted_height(width) != self._wanted:
            self.refresh(layout=True)
        before, self._lines = self._lines, self.draw(width, height)
        changed = [y for y in range(height) if before[y : y + 1] != self._lines[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def heading(self, title: str, width: int, aside: Line = ()) -> Line:
        """The pane that the keys go to has a double rule."""
        rule = "═" if self.has_focus else "─"
        left = ((rule, "faint"), (f" {title} ", "heading"))
        right = ((" ", ""), *aside, (f" {rule}", "faint")) if aside else ()
        return fitted((*left, (rule * max(0, width - width_of(left) - width_of(right)), "faint"), *right), width)

    def on_resize(self) -> None:
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.redraw()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._wanted = self.wanted_height(width)
        return self._wanted

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else ()
        segments = [Segment(inert(text).replace("\n", " "), self._look(role)) for text, role in line if text]
        return Strip(segments).adjust_cell_length(self.size.width, self._look(""))

    def _look(self, roles: str) -> Style:
        if roles not in self._looks:
            parts = (self.get_component_rich_style(role, partial=True) for role in roles.split())
            self._looks[roles] = Style.chain(self.rich_style, *parts)
        return self._looks[roles]


class Label(Pane):
    def __init__(self, *lines: Line, id: str | None = None) -> None:
        super().__init__(id)
        self.lines = lines

    def show(self, *lines: Line) -> None:
        self.lines = lines
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return [fitted(line, width) for line in self.lines]
