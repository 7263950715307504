"""What all of gpuplan's full-screen programs share: their look, and how they take the terminal."""

import gc
import signal

from textual.app import App

from gpuplan.tui.terminal import take_keyboard


class TerminalApp(App[None]):
    CSS_PATH = "app.tcss"
    TITLE = "gpuplan"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (140, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (40, "tall")]  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__(ansi_color=True)  # the terminal's own colours, so that a light theme is legible too
        self.theme = "ansi-dark"
        self.animation_level = "none"  # frames cost the run CPU time

    def run_here(self) -> int:
        """Run until the user leaves. Returns 1 if the program itself failed, and otherwise 0."""
        take_keyboard()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: self.exit())
        gc.freeze()  # or each full collection walks every imported module again
        self.run(mouse=False)  # so that the terminal's own selecting and copying work
        return self.return_code or 0
