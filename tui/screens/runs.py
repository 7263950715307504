"""A choice between several runs."""

from collections.abc import Collection
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.tui.screens.base import COMMON_BINDINGS, LiveScreen
from gpuplan.tui.widgets.runs import RunTable


class RunsScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("m", "app.machine", "machine"), *COMMON_BINDINGS]

    def __init__(self, runs: Collection[RunState], machine: Machine) -> None:
        super().__init__()
        self.runs = runs
        self.machine = machine

    def compose(self) -> ComposeResult:
        yield RunTable()
        yield Footer(compact=True)

    def redraw(self) -> None:
        latest = {run.id: run for run in self.machine.view.runs}
        self.query_one(RunTable).show([latest.get(run.id, run) for run in self.runs])
