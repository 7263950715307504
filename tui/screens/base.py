"""A screen that is redrawn from its sources for as long as it is on top."""

from textual.binding import Binding
from textual.screen import Screen

from gpuplan.tui.screens.help import help_view
from gpuplan.tui.screens.modals import PageScreen

# Each screen lists these after its own, which is their order in the footer. The footer offers one way out: of two
# bindings for a key, the second applies where `check_action` refuses the first.
COMMON_BINDINGS = [
    Binding("question_mark", "help", "help"),
    Binding("escape", "back", "back"),
    Binding("q", "quit", "quit"),
    Binding("q", "app.quit", show=False),
]


class LiveScreen(Screen[None]):
    def redraw(self) -> None:
        """Read the sources, and hand the widgets their data."""
        raise NotImplementedError

    @property
    def is_first(self) -> bool:
        return self.app.screen_stack[1:2] == [self]  # above Textual's own blank screen

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "back":
            return not self.is_first
        if action == "quit":
            return self.is_first
        return True

    def on_screen_resume(self) -> None:
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def action_help(self) -> None:
        self.app.push_screen(PageScreen("Keys", help_view()))

    def action_back(self) -> None:
        self.app.pop_screen()

    async def action_quit(self) -> None:
        await self.app.action_quit()
