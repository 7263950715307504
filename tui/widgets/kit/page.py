"""A page of text that scrolls."""

from typing import ClassVar

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from gpuplan.tui.widgets.kit.lines import line


class Page(VerticalScroll):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down", "scroll_down", "scroll", key_display="↑↓"),
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
    ]

    def __init__(self, title: str, content: RenderableType) -> None:
        self._body = Static(content, markup=False)
        super().__init__(self._body)
        self.border_title = Text.assemble(" ", line(title), " ")  # a str would be read as markup

    def show(self, content: RenderableType) -> None:
        self._body.update(content)


def titled_rows(title_width: int) -> Table:
    """An empty grid of titles, each with a text that wraps beside it. Fill it with `Text`: a str is read as markup."""
    titles = Column(min_width=title_width, no_wrap=True)
    return Table.grid(titles, Column(overflow="fold", ratio=1), padding=(0, 1), expand=True)
