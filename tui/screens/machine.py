"""The whole machine."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Footer, Input, Static

from gpuplan.launcher.monitor.gpu_monitor import Machine, MachineView
from gpuplan.tui.screens.base import COMMON_BINDINGS, LiveScreen
from gpuplan.tui.styles import FAINT, GOOD, STRONG, WARNING
from gpuplan.tui.widgets.gpus import DeviceOverview
from gpuplan.tui.widgets.history import DeviceHistory
from gpuplan.tui.widgets.kit.lines import badge, joined, line, paragraphs
from gpuplan.tui.widgets.processes import ProcessTable
from gpuplan.tui.widgets.runs import RunTable
from gpuplan.tui.widgets.sharing import SharingPane
from gpuplan.units import size


class MachineScreen(LiveScreen):
    AUTO_FOCUS = "ProcessTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "pane"),
        Binding("f", "app.fit", "fit"),
        Binding("left", "select_device(-1)", show=False),
        Binding("right", "select_device(1)", "card", key_display="←→"),
        Binding("o", "sort", "order"),
        Binding("r", "reverse", show=False),
        Binding("slash", "filter", "filter"),
        Binding("escape", "clear_filter", "no filter"),
        *COMMON_BINDINGS,
    ]

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self._selected = 0  # modulo the number of devices

    def compose(self) -> ComposeResult:
        yield Static(id="host", markup=False)
        with Container(id="body"):
            yield DeviceOverview(max_screen_share=0.35)
            yield DeviceHistory()
            yield SharingPane()
            yield Input(placeholder="Filter by user, pid or command", id="filter", compact=True)
            yield ProcessTable()
            yield RunTable()
        yield Footer(compact=True)

    def redraw(self) -> None:
        view = self.machine.view
        host = self.query_one("#host", Static)
        summary = _host_summary(view, self.app.size.width - 2)
        if summary != host.content:  # an update lays the whole screen out again
            host.update(summary)
        devices = view.hardware.devices if view.hardware else ()
        selected = self._selected % len(devices) if devices else None
        self.query_one(DeviceOverview).show(devices, view.history, selected)
        device = None if selected is None else devices[selected]
        self.query_one(DeviceHistory).show(device, view.history.get(device.uuid, ()) if device else ())
        self.query_one(SharingPane).show(view)
        self.query_one(ProcessTable).show_machine(view)
        running = [run for run in view.runs if not run.ended]
        ended = [run for run in view.runs if run.ended]
        self.query_one(RunTable).show([*running, *view.foreign_runs, *ended])

    def action_select_device(self, step: int) -> None:
        self._selected += step
        self.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "clear_filter":
            return self.query_one(Input).display
        return super().check_action(action, parameters)

    def action_filter(self) -> None:
        self._set_filtering(True)
        self.query_one(Input).focus()

    def action_clear_filter(self) -> None:
        self.query_one(Input).value = ""
        self._set_filtering(False)
        self.query_one(ProcessTable).focus()

    def on_input_changed(self, changed: Input.Changed) -> None:
        self.query_one(ProcessTable).words = changed.value.strip()
        self.redraw()

    def on_input_submitted(self, submitted: Input.Submitted) -> None:
        self._set_filtering(bool(submitted.value.strip()))
        self.query_one(ProcessTable).focus()

    def _set_filtering(self, is_filtering: bool) -> None:
        self.query_one(Input).display = is_filtering
        self.refresh_bindings()

    def action_sort(self) -> None:
        self.query_one(ProcessTable).sort_by_next_column()

    def action_reverse(self) -> None:
        self.query_one(ProcessTable).reverse()


def _host_summary(view: MachineView, width: int) -> Text:
    """A line about the host, with as many of its figures as fit, and then whatever is wrong with it."""
    title = [badge("gpuplan", GOOD), line(view.host, STRONG)]
    hardware = view.hardware
    if hardware is None:
        return joined([*title, line(view.error or "Asking the driver…", FAINT)])
    figures = []
    if hardware.host:
        figures.append(Text(f"RAM {size(hardware.host.free_bytes)} free"))
        if hardware.host.cache_free_bytes is not None:
            figures.append(Text(f"model cache {size(hardware.host.cache_free_bytes)} free"))
    if hardware.driver:
        figures.append(line(f"driver {hardware.driver}", FAINT))
    while figures and joined(title + figures).cell_len > width:
        figures.pop()
    remarks = [paragraphs(remark, WARNING) for remark in (view.error, hardware.fault, *hardware.notes) if remark]
    return joined([joined(title + figures), *remarks], gap="\n")
