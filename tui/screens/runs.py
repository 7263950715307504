"""A choice between several runs."""

from collections.abc import Collection
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.widgets.kit.keys import Keys
from gpuplan.tui.widgets.runs import Runs


class RunsScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("m", "app.machine")]

    def __init__(self, runs: Collection[RunState], machine: Machine) -> None:
        super().__init__()
        self.runs, self.machine = runs, machine

    def compose(self) -> ComposeResult:
        yield Runs()
        yield Keys()

    def redraw(self) -> None:
        latest = {run.id: run for run in self.machine.view.runs}
        self.query_one(Runs).show([latest.get(run.id, run) for run in self.runs])
        self.query_one(Keys).offer(("↑↓", "choose"), ("enter", "watch"), ("m", "machine"), ("?", "help"), self.way_out)
