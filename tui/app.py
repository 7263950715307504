"""The application: which screen is on top, when it is redrawn, and what leaving means."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.plan_preview import PlanPreview
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.monitor.subscriber import Feed, FoundRun
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.screens.fit import FitScreen
from gpuplan.tui.screens.machine import MachineScreen
from gpuplan.tui.screens.modals import ConfirmModal
from gpuplan.tui.screens.run import RunScreen
from gpuplan.tui.screens.runs import RunsScreen
from gpuplan.tui.widgets.runs import Runs

TICK_SECONDS = 0.25
TICKS_TO_REDRAW = 4
EAGER_TICKS = 8  # after a start or a change of screen, while the first figures come in


class Dashboard(App[None]):
    CSS_PATH = "app.tcss"
    TITLE = "gpuplan"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (140, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (40, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "interrupt", priority=True)]

    def __init__(
        self,
        first: LiveScreen,
        machine: Machine,
        what_if: PlanPreview | None = None,
        attach: Callable[[RunState], Feed] = FoundRun,
    ) -> None:
        super().__init__(ansi_color=True)  # the terminal's own colours, so that a light theme is legible too
        self.theme = "ansi-dark"
        self._first, self._machine, self._what_if, self._attach_to = first, machine, what_if or PlanPreview(), attach
        self._own = first if isinstance(first, RunScreen) and first.feed.owned else None
        self._on_top: object = None
        self._ticks = 0

    def on_mount(self) -> None:
        self.push_screen(self._first)
        self.set_interval(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        if not self.is_running:  # the timer outlives the screens' widgets at exit
            return
        if self._own and self._own.feed.released:
            return self.exit()
        screen = self.screen
        self._ticks = self._ticks + 1 if screen is self._on_top else 0
        self._on_top = screen
        self._machine.wants_runs = isinstance(screen, MachineScreen | RunsScreen)
        due = self._ticks < EAGER_TICKS or self._ticks % TICKS_TO_REDRAW == 0
        if due and isinstance(screen, LiveScreen) and screen.is_mounted:
            screen.redraw()

    def on_runs_opened(self, opened: Runs.Opened) -> None:
        if not self._return_to(lambda screen: isinstance(screen, RunScreen) and screen.feed.state.id == opened.run.id):
            self.push_screen(RunScreen(self._attach_to(opened.run), self._machine))

    def action_machine(self) -> None:
        if not self._return_to(lambda screen: isinstance(screen, MachineScreen)):
            self.push_screen(MachineScreen(self._machine))

    def action_fit(self) -> None:
        self.push_screen(FitScreen(self._machine, self._what_if))

    def action_detach(self) -> None:
        if self.screen is self._own and self._own:
            self._own.ask("detach")
        elif self.screen is self._first:
            self.exit()
        else:
            self.pop_screen()

    async def action_quit(self) -> None:
        if not self._own:
            self.exit()
        elif not isinstance(self.screen, ConfirmModal):
            self._own.ask_how_to_leave()

    def action_interrupt(self) -> None:
        self._own.ask("stop") if self._own else self.exit()

    def _return_to(self, wanted: Callable[[object], bool]) -> bool:
        """So that going to and fro never piles screens up."""
        if not any(map(wanted, self.screen_stack)):
            return False
        while not wanted(self.screen):
            self.pop_screen()
        return True
