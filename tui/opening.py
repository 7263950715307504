"""Open the dashboard on this terminal. Each returns once the terminal is as it was."""

from collections.abc import Callable, Collection

from gpuplan.launcher.monitor.gpu_monitor import LiveMachine, Machine
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.launcher.monitor.subscriber import Feed
from gpuplan.tui.app import Dashboard
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.screens.machine import MachineScreen
from gpuplan.tui.screens.run import RunScreen
from gpuplan.tui.screens.runs import RunsScreen


def show_machine() -> int:
    return _show(MachineScreen)


def show_run(feed: Feed) -> int:
    return _show(lambda machine: RunScreen(feed, machine))


def show_runs(runs: Collection[RunState]) -> int:
    return _show(lambda machine: RunsScreen(runs, machine))


def _show(first: Callable[[Machine], LiveScreen]) -> int:
    """Run the dashboard. Returns 1 if the dashboard itself failed, and otherwise 0."""
    machine = LiveMachine()
    machine.start()
    return Dashboard(first(machine), machine).run_here()
