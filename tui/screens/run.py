"""One run."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.run_state import Action, RunState
from gpuplan.launcher.monitor.subscriber import Feed
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.screens.modals import ConfirmModal, Reader
from gpuplan.tui.widgets.answers import Rows
from gpuplan.tui.widgets.event_log import EventLog
from gpuplan.tui.widgets.gpus import Cards
from gpuplan.tui.widgets.kit.keys import Keys
from gpuplan.tui.widgets.plan_lines import plan_lines
from gpuplan.tui.widgets.run_header import Headline
from gpuplan.tui.widgets.throughput import Speed
from gpuplan.tui.widgets.workers import Workers

STOP: dict[str, tuple[Action, str]] = {"s": ("stop", "stop, and keep the rows done; the same command resumes")}
STOP_SERVER: dict[str, tuple[Action, str]] = {"s": ("stop", "stop the server; requests under way get an error")}
DETACH: dict[str, tuple[Action, str]] = {"d": ("detach", "detach: it goes on, and `gpuplan watch` comes back")}


class RunScreen(LiveScreen):
    AUTO_FOCUS = "#answers"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "pause"),
        Binding("s", "stop"),
        Binding("d", "app.detach"),
        Binding("v", "plan"),
        Binding("m", "app.machine"),
    ]

    def __init__(self, feed: Feed, machine: Machine) -> None:
        super().__init__()
        self.feed, self.machine = feed, machine
        self._stopping = False

    def compose(self) -> ComposeResult:
        yield Headline()
        with Container(id="body"):
            yield Cards(screen_share=0.24)
            yield Workers()
            with Container(id="lower"):
                with Container(id="rows"):
                    yield Rows("Latest answers", "None yet.", id="answers")
                    yield Rows("Failed rows", "", id="failures")
                with Container(id="story"):
                    yield Speed()
                    yield EventLog()
        yield Keys()

    def on_unmount(self) -> None:
        if not self.feed.owned:
            self.feed.close()

    def redraw(self) -> None:
        run, view = self.feed.state, self.machine.view
        self.query_one(Headline).show(run, self._remark(run))
        devices = view.hardware.devices if view.hardware and run.host == view.host and not run.ended else ()
        self.query_one(Cards).show([device for device in devices if run.uses(device)], view.history)
        workers = self.query_one(Workers)
        workers.display = not run.ended
        workers.show(run.progress.workers if run.progress else ())
        self.query_one("#answers", Rows).show(run.answers[::-1])
        failures = self.query_one("#failures", Rows)
        failures.display = bool(run.failures)
        failures.show(run.failures[::-1])
        self.query_one(Speed).show(run.rates)
        self.query_one(EventLog).show_all(run.happenings)
        pause = "p", "continue" if run.phase == "paused" else "pause"
        steering = (pause, ("s", "stop"), ("d", "detach")) if self._steerable else ()
        reading = ("enter", "row"), ("v", "plan"), ("m", "machine"), ("?", "help")
        self.query_one(Keys).offer(*steering, *reading, self.way_out)

    def ask(self, action: Action | None) -> None:
        if action:
            self._stopping |= action == "stop"
            self.feed.send(action)

    def action_pause(self) -> None:
        if self._steerable:
            self.ask("continue" if self.feed.state.phase == "paused" else "pause")

    def action_stop(self) -> None:
        if self._steerable:
            self.app.push_screen(ConfirmModal("Stop this run?", self._stop), self.ask)

    def ask_how_to_leave(self) -> None:
        self.app.push_screen(ConfirmModal("The run is still going.", DETACH | self._stop), self.ask)

    def action_plan(self) -> None:
        if plan := self.feed.state.plan:
            self.app.push_screen(Reader("Plan", partial(plan_lines, plan)))

    @property
    def _stop(self) -> dict[str, tuple[Action, str]]:
        return STOP_SERVER if self.feed.state.serves else STOP

    @property
    def _steerable(self) -> bool:
        return self.feed.connected and not self.feed.state.ended

    def _remark(self, run: RunState) -> str:
        if self._stopping:
            return "Stopping." if run.serves else "Stopping: writing the rows done so far."
        if self.feed.connected:
            return ""
        if run.host != self.machine.view.host:
            return f"It runs on {run.host}, and is shown from its files. To steer it, watch it there."
        return "Not connected to it: shown from its files."
