"""The whole machine."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from gpuplan.launcher.monitor.gpu_monitor import Machine, MachineView
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.widgets.gpus import Cards
from gpuplan.tui.widgets.history import History
from gpuplan.tui.widgets.kit.keys import Keys
from gpuplan.tui.widgets.kit.lines import Line, joined, plain, width_of, wrapped
from gpuplan.tui.widgets.kit.pane import Label
from gpuplan.tui.widgets.processes import Processes
from gpuplan.tui.widgets.runs import Runs
from gpuplan.units import size


class MachineScreen(LiveScreen):
    AUTO_FOCUS = "Processes"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "choose(-1)"),
        Binding("right", "choose(1)"),
        Binding("o", "order"),
        Binding("r", "reverse"),
        Binding("f", "app.fit"),
    ]

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self._chosen = 0

    def compose(self) -> ComposeResult:
        yield Label(id="host")
        with Container(id="body"):
            yield Cards(screen_share=0.35)
            yield History()
            yield Processes()
            yield Runs()
        yield Keys()

    def redraw(self) -> None:
        view = self.machine.view
        devices = view.hardware.devices if view.hardware else ()
        chosen = devices[self._chosen % len(devices)] if devices else None
        self.query_one("#host", Label).show(*(((" ", ""), *line) for line in _about(view, self.app.size.width - 2)))
        cards = self.query_one(Cards)
        cards.chosen = chosen.uuid if chosen else None
        cards.show(devices, view.history)
        self.query_one(History).show(chosen, view.history.get(chosen.uuid, ()) if chosen else ())
        if view.hardware:
            self.query_one(Processes).show_hardware(view.hardware)
        running, ended = ([run for run in view.runs if run.ended == ended] for ended in (False, True))
        self.query_one(Runs).show([*running, *view.foreign_runs, *ended])
        keys = ("f", "fit a model"), ("←→", "card"), ("o", "order"), ("tab", "pane"), ("enter", "open"), ("?", "help")
        self.query_one(Keys).offer(*keys, self.way_out)

    def action_choose(self, step: int) -> None:
        self._chosen += step
        self.redraw()

    def action_order(self) -> None:
        self.query_one(Processes).next_order()

    def action_reverse(self) -> None:
        self.query_one(Processes).reverse()


def _about(view: MachineView, width: int) -> list[Line]:
    parts = [((" gpuplan ", "good label strong"),), plain(view.host, "strong")]
    if (hardware := view.hardware) is None:
        return [joined([*parts, plain(view.error or "Asking the driver…", "faint")])]
    if host := hardware.host:
        parts.append(plain(f"RAM {size(host.free_bytes)} free"))
        if host.cache_free_bytes is not None:
            parts.append(plain(f"model cache {size(host.cache_free_bytes)} free"))
    if hardware.driver:
        parts.append(plain(f"driver {hardware.driver}", "faint"))
    while len(parts) > 2 and width_of(joined(parts)) > width:
        parts.pop()
    remarks = filter(None, [view.error, hardware.fault, *hardware.notes])
    return [joined(parts), *(line for remark in remarks for line in wrapped(remark, width, "warning"))]
