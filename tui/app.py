"""The application: which screen is on top, when it is redrawn, and what leaving means."""

from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.screen import Screen

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.plan_preview import PlanPreview
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.monitor.subscriber import Feed, FoundRun
from gpuplan.tui.base_app import TerminalApp
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.screens.fit import FitScreen
from gpuplan.tui.screens.machine import MachineScreen
from gpuplan.tui.screens.modals import ConfirmModal
from gpuplan.tui.screens.run import RunScreen
from gpuplan.tui.screens.runs import RunsScreen
from gpuplan.tui.widgets.runs import RunTable

TICK_SECONDS = 0.25
TICKS_PER_REDRAW = 4
EAGER_TICKS = 8  # after a start or a change of screen, while the first figures come in


class Dashboard(TerminalApp):
    """Owns the stack of screens, on the main thread of the command's process.

    Other threads replace the feeds' and the machine's immutable values, and a timer redraws the top screen from them.
    If this process started the run, the app ends only once the run has ended or been detached.
    """

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "interrupt", show=False, priority=True)]

    def __init__(
        self,
        first: LiveScreen,
        machine: Machine,
        preview: PlanPreview | None = None,
        attach: Callable[[RunState], Feed] = FoundRun,
    ) -> None:
        super().__init__()
        self._first = first
        self._machine = machine
        self._preview = preview or PlanPreview()
        self._attach_to = attach
        self._owned = first if isinstance(first, RunScreen) and first.feed.owned else None  # this process's own run
        self._on_top: Screen[object] | None = None
        self._ticks = 0  # since that screen came on top

    def on_mount(self) -> None:
        self.push_screen(self._first)
        self.set_interval(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        if not self.is_running:  # the timer outlives the screens' widgets at exit
            return
        if self._owned and self._owned.feed.released:
            self.exit()
            return
        screen = self.screen
        self._ticks = self._ticks + 1 if screen is self._on_top else 0
        self._on_top = screen
        self._machine.wants_runs = isinstance(screen, MachineScreen | RunsScreen)
        due = self._ticks < EAGER_TICKS or self._ticks % TICKS_PER_REDRAW == 0
        if due and isinstance(screen, LiveScreen) and screen.is_mounted:
            screen.redraw()

    def on_run_table_opened(self, opened: RunTable.Opened) -> None:
        if not self._return_to(lambda screen: isinstance(screen, RunScreen) and screen.feed.state.id == opened.run.id):
            self.push_screen(RunScreen(self._attach_to(opened.run), self._machine))

    def action_machine(self) -> None:
        if not self._return_to(lambda screen: isinstance(screen, MachineScreen)):
            self.push_screen(MachineScreen(self._machine))

    def action_fit(self) -> None:
        self.push_screen(FitScreen(self._machine, self._preview))

    def action_detach(self) -> None:
        if self._owned and self.screen is self._owned:
            self._owned.send("detach")
        elif self.screen is self._first:
            self.exit()
        else:
            self.pop_screen()

    async def action_quit(self) -> None:
        if not self._owned:
            self.exit()
        elif not isinstance(self.screen, ConfirmModal):
            self._owned.ask_how_to_leave()

    def action_interrupt(self) -> None:
        if self._owned:
            self._owned.send("stop")
        else:
            self.exit()

    def _return_to(self, is_wanted: Callable[[Screen[object]], bool]) -> bool:
        """Pop back to a screen that is already open, so that screens never pile up. False if there is none."""
        if not any(map(is_wanted, self.screen_stack)):
            return False
        while not is_wanted(self.screen):
            self.pop_screen()
        return True
