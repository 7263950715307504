"""The base of the widgets that change every second."""

import functools
from collections.abc import Sequence

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Span, Text
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gpuplan.tui.styles import FAINT, STRONG
from gpuplan.tui.widgets.kit.lines import fitted, sanitized


class Pane(Widget):
    """Lines of text, of which only those that have changed are repainted.

    The dashboard shares its cores with the run that it shows, and Textual's `Static` and `DataTable` repaint whole.
    docs/dashboard.md has what that costs. A subclass keeps its data, implements `draw` and calls `redraw`.
    """

    ALLOW_SELECT = False
    DEFAULT_CSS = "Pane { height: auto; }"

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._lines: Sequence[Text] = ()
        self._laid_out_height = 0

    def draw(self, width: int, height: int) -> Sequence[Text]:
        """The lines to show. Styles must be in spans, as `Text.assemble` puts them; a line's own style is ignored."""
        raise NotImplementedError

    def wanted_height(self, width: int) -> int:
        """The height to take where the stylesheet says `height: auto`."""
        return len(self.draw(width, 0))

    def redraw(self) -> None:
        width, height = self.size
        if not width:
            return
        if self.styles.is_auto_height and self.wanted_height(width) != self._laid_out_height:
            self.refresh(layout=True)
        before = self._lines
        self._lines = self.draw(width, height)
        changed = [y for y in range(height) if before[y : y + 1] != self._lines[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def on_resize(self) -> None:
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.redraw()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._laid_out_height = self.wanted_height(width)
        return self._laid_out_height

    def render_line(self, y: int) -> Strip:
        text = self._lines[y] if y < len(self._lines) else Text()
        return _strip(text.plain, tuple(text.spans), self.size.width, self._base_style, self.app.console)

    @functools.cached_property
    def _base_style(self) -> Style:
        """Textual works `rich_style` out anew from every ancestor each time, and a pane's never changes."""
        return self.rich_style


@functools.lru_cache(maxsize=256)
def _strip(plain: str, spans: tuple[Span, ...], width: int, base: Style, console: Console) -> Strip:
    """Render a line. Cached, since each new answer moves all the others down a line unchanged."""
    rendered = Text(plain, spans=list(spans)).render(console)
    segments = [Segment(sanitized(text).replace("\n", " "), base + style) for text, style, _ in rendered if text]
    return Strip(segments).adjust_cell_length(width, base)


def heading(title: str, width: int, aside: Text | None = None, focused: bool = False) -> Text:
    """A rule with a title, and an aside at its right. The pane that has the focus gets a double rule."""
    rule = "═" if focused else "─"
    left = Text.assemble((rule, FAINT), (f" {title} ", STRONG))
    right = Text.assemble(" ", aside, (f" {rule}", FAINT)) if aside else Text()
    middle = rule * max(0, width - left.cell_len - right.cell_len)
    return fitted(Text.assemble(left, (middle, FAINT), right), width)
