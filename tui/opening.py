"""Open the dashboard on this terminal. Each returns once the terminal is as it was."""

import gc
import signal
from collections.abc import Callable, Collection

from gpuplan.launcher.monitor.gpu_monitor import LiveMachine, Machine
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.monitor.subscriber import Feed
from gpuplan.tui.app import Dashboard
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.screens.machine import MachineScreen
from gpuplan.tui.screens.run import RunScreen
from gpuplan.tui.screens.runs import RunsScreen
from gpuplan.tui.terminal import take_keyboard


def show_machine() -> int:
    return _show(MachineScreen)


def show_run(feed: Feed) -> int:
    return _show(lambda machine: RunScreen(feed, machine))


def show_runs(runs: Collection[RunState]) -> int:
    return _show(lambda machine: RunsScreen(runs, machine))


def _show(first: Callable[[Machine], LiveScreen]) -> int:
    """Run the dashboard. Returns 1 if the dashboard itself failed, and otherwise 0."""
    take_keyboard()
    machine = LiveMachine()
    machine.start()
    app = Dashboard(first(machine), machine)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda *_: app.exit())
    gc.freeze()  # or each full collection walks every imported module again
    app.run(mouse=False)  # so that the terminal's own selecting and copying work
    return app.return_code or 0
