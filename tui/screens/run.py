"""One run."""

from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.reactive import var
from textual.widgets import Footer

from gpuplan.errors import BadInput
from gpuplan.launcher.monitor.gpu_monitor import Machine, MachineView
from gpuplan.launcher.monitor.run_state import Action, RunState
from gpuplan.launcher.monitor.subscriber import Feed
from gpuplan.planner.hardware.types import Device
from gpuplan.tui.screens.base import COMMON_BINDINGS, LiveScreen
from gpuplan.tui.screens.modals import ActionChoice, ConfirmModal, PageScreen
from gpuplan.tui.widgets.answers import AnswerTable
from gpuplan.tui.widgets.event_log import EventLog
from gpuplan.tui.widgets.gpus import DeviceOverview
from gpuplan.tui.widgets.kit.lines import paragraphs
from gpuplan.tui.widgets.plan_view import plan_view
from gpuplan.tui.widgets.run_header import RunHeader
from gpuplan.tui.widgets.scores import ScoreTable
from gpuplan.tui.widgets.throughput import ThroughputChart
from gpuplan.tui.widgets.workers import WorkerTable

STOP_RUN = ActionChoice("s", "stop", "stop, and keep the rows done; the same command resumes")
STOP_SERVER = ActionChoice("s", "stop", "stop the server; requests under way get an error")
DETACH = ActionChoice("d", "detach", "detach: it goes on, and `gpuplan watch` comes back")


class RunScreen(LiveScreen):
    """Shows a feed's run, and sends it the user's actions. It closes a feed that this process does not own."""

    AUTO_FOCUS = "#answers"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "pause", "pause"),
        Binding("p", "continue", "continue"),
        Binding("s", "stop", "stop"),
        Binding("d", "detach", "detach"),
        Binding("d", "app.detach", show=False),  # from a run that cannot be steered, it only leaves
        Binding("t", "table", "table"),
        Binding("v", "plan", show=False),  # a footer of 80 columns has no room for it
        Binding("m", "app.machine", "machine"),
        *COMMON_BINDINGS,
    ]
    # The footer follows these.
    steerable = var(False, bindings=True)
    paused = var(False, bindings=True)

    def __init__(self, feed: Feed, machine: Machine) -> None:
        super().__init__()
        self.feed = feed
        self.machine = machine
        self._stopping = False

    def compose(self) -> ComposeResult:
        yield RunHeader()
        with Container(id="body"):
            yield DeviceOverview(max_screen_share=0.24)
            yield WorkerTable()
            yield ScoreTable()
            with Container(id="lower"):
                with Container(id="rows"):
                    yield AnswerTable("Latest answers", "None yet.", id="answers")
                    yield AnswerTable("Failed rows", "", id="failures")
                with Container(id="timeline"):
                    yield ThroughputChart()
                    yield EventLog()
        yield Footer(compact=True)

    def on_unmount(self) -> None:
        if not self.feed.owned:
            self.feed.close()

    def redraw(self) -> None:
        run = self.feed.state
        view = self.machine.view
        self.steerable = self.feed.connected and not run.ended
        self.paused = run.phase == "paused"
        self.query_one(RunHeader).show(run, self._remark(run))
        self.query_one(DeviceOverview).show(_devices_in_use(run, view), view.history)
        workers = self.query_one(WorkerTable)
        workers.display = not run.ended
        workers.show(run.progress.workers if run.progress else ())
        scores = self.query_one(ScoreTable)
        summed_up = run.scores
        scores.display = bool(summed_up)
        self.set_class(bool(summed_up), "scored")
        scores.show(list(summed_up.items()))
        self.query_one("#answers", AnswerTable).show(run.answers[::-1])
        failures = self.query_one("#failures", AnswerTable)
        failures.display = bool(run.failures)
        failures.show(run.failures[::-1])
        self.query_one(ThroughputChart).show(run.rates)
        self.query_one(EventLog).show_entries(run.happenings)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        match action:
            case "pause":
                return self.steerable and not self.paused
            case "continue":
                return self.steerable and self.paused
            case "stop" | "detach":
                return self.steerable
            case "table":
                return self.feed.state.output is not None
        return super().check_action(action, parameters)

    def send(self, action: Action | None) -> None:
        """Send the run an action. None is a question that was cancelled."""
        if action == "stop":
            self._stopping = True
        if action:
            self.feed.send(action)

    def ask_how_to_leave(self) -> None:
        self.app.push_screen(ConfirmModal("The run is still going.", DETACH, self._stop_choice), self.send)

    def action_pause(self) -> None:
        self.send("pause")

    def action_continue(self) -> None:
        self.send("continue")

    def action_stop(self) -> None:
        self.app.push_screen(ConfirmModal("Stop this run?", self._stop_choice), self.send)

    async def action_detach(self) -> None:
        await self.app.run_action("detach")

    def action_table(self) -> None:
        from gpuplan.launcher.offline.browsing.saved_table import SavedTable
        from gpuplan.tui.screens.table import TableScreen

        try:
            self.app.push_screen(TableScreen(SavedTable(Path(self.feed.state.output or ""))))
        except BadInput as error:
            self.app.push_screen(PageScreen("Table", paragraphs(str(error))))

    def action_plan(self) -> None:
        if plan := self.feed.state.plan:
            self.app.push_screen(PageScreen("Plan", plan_view(plan)))

    @property
    def _stop_choice(self) -> ActionChoice:
        return STOP_SERVER if self.feed.state.serves else STOP_RUN

    def _remark(self, run: RunState) -> str:
        if self._stopping:
            return "Stopping." if run.serves else "Stopping: writing the rows done so far."
        if self.feed.connected:
            return ""
        if run.host != self.machine.view.host:
            return f"It runs on {run.host}, and is shown from its files. To steer it, watch it there."
        return "Not connected to it: shown from its files."


def _devices_in_use(run: RunState, view: MachineView) -> list[Device]:
    if view.hardware is None or run.host != view.host or run.ended:
        return []
    return [device for device in view.hardware.devices if run.uses(device)]
