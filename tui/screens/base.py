"""A screen that is redrawn from its sources for as long as it is on top."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.screen import Screen

from gpuplan.tui.screens.modals import Reader
from gpuplan.tui.widgets.kit.keys import help_lines


class LiveScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "help"),
        Binding("escape", "back"),
        Binding("q", "app.quit"),
    ]

    def redraw(self) -> None:
        raise NotImplementedError

    @property
    def is_first(self) -> bool:
        return self.app.screen_stack[1:2] == [self]  # above Textual's own blank screen

    @property
    def way_out(self) -> tuple[str, str]:
        return ("q", "quit") if self.is_first else ("esc", "back")

    def on_screen_resume(self) -> None:
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def action_help(self) -> None:
        self.app.push_screen(Reader("Keys", help_lines))

    def action_back(self) -> None:
        if not self.is_first:
            self.app.pop_screen()
