"""Every device at a glance, as densely as the screen demands."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from gpuplan.launcher.monitor.gpu_monitor import Reading
from gpuplan.planner.hardware.types import Device
from gpuplan.tui.styles import BAD, FAINT, KEY, STRONG, WARNING
from gpuplan.tui.widgets.kit.charts import chart
from gpuplan.tui.widgets.kit.lines import fitted, line
from gpuplan.tui.widgets.kit.pane import Pane, heading
from gpuplan.tui.widgets.kit.table import GAP, TableColumn, column_widths, table_row
from gpuplan.tui.widgets.memory_bar import LEGEND, holders, memory_bar
from gpuplan.units import GIB

HOT_CELSIUS = 85
CHART_WIDTH = 12
MAX_NAME_WIDTH = 24
HEAD_LINES = 2  # the heading, and the columns' titles
_TITLES = {"name": "NAME", "bar": "MEMORY", "free": "FREE", "load": "LOAD", "temperature": "TEMP", "power": "POWER"}
# What a device shows depends on its width.
MIN_WIDTH = 20
MIN_WIDTH_FOR_WORDS = 36
MIN_WIDTH_FOR_FULL_WORDS = 60
MIN_WIDTH_FOR_ALL_CHARTS = 150


class DeviceGrid(NamedTuple):
    across: int  # devices side by side
    max_rows: int
    lines_per_device: int


class DeviceOverview(Pane):
    """A line or two for each device. If they do not all fit, it shows the page that has the selected one."""

    def __init__(self, max_screen_share: float) -> None:
        super().__init__()
        self.max_screen_share = max_screen_share  # of the height, beyond which devices go side by side
        self.devices: Sequence[Device] = ()
        self.history: Mapping[str, Sequence[Reading]] = {}
        self.selected: int | None = None  # an index in `devices`

    def show(
        self, devices: Sequence[Device], history: Mapping[str, Sequence[Reading]], selected: int | None = None
    ) -> None:
        self.display = bool(devices)
        if (devices, history, selected) == (self.devices, self.history, self.selected):
            return  # the screen is redrawn more often than the devices are sampled
        self.devices = devices
        self.history = history
        self.selected = selected
        self.redraw()

    def wanted_height(self, width: int) -> int:
        grid = self._grid(width)
        return HEAD_LINES + grid.lines_per_device * min(grid.max_rows, math.ceil(len(self.devices) / grid.across))

    def draw(self, width: int, height: int) -> Sequence[Text]:
        grid = self._grid(width)
        device_width = width // grid.across
        page_size = grid.across * grid.max_rows
        first = (self.selected or 0) // page_size * page_size
        shown = range(first, min(len(self.devices), first + page_size))
        lines = [self._heading(shown, width, device_width)]
        columns = self._columns(device_width) if shown else ()
        widths = column_widths(columns, device_width)
        labels = Text.assemble(
            " ", table_row(columns, widths, {name: Text(_TITLES.get(name, ""), FAINT) for name in widths})
        )
        num_rows = math.ceil(len(shown) / grid.across)
        lines.append(Text.assemble(*[fitted(labels, device_width)] * math.ceil(len(shown) / max(1, num_rows))))
        for row in range(num_rows):
            blocks = [
                self._device_lines(index, columns, device_width, is_leftmost=index == first + row)
                for index in shown[row::num_rows]
            ]
            lines += [Text.assemble(*(block[y] for block in blocks)) for y in range(grid.lines_per_device)]
        return lines

    def _grid(self, width: int) -> DeviceGrid:
        max_rows = max(1, int(self.app.size.height * self.max_screen_share))
        across = max(1, min(math.ceil(len(self.devices) / max_rows), width // MIN_WIDTH))
        return DeviceGrid(across, max_rows, lines_per_device=2 if 2 * len(self.devices) <= max_rows else 1)

    def _heading(self, shown: range, width: int, device_width: int) -> Text:
        has_gpus = any(self.devices[index].kind == "cuda" for index in shown)
        title = "Cards" if has_gpus else "Host"
        if len(shown) < len(self.devices):
            title += f" {shown.start + 1}-{shown.stop} of {len(self.devices)}"
        if device_width < MIN_WIDTH_FOR_WORDS:
            title += ", GiB free"
        return heading(title, width, LEGEND if has_gpus else None)

    def _device_lines(
        self, index: int, columns: Sequence[TableColumn], width: int, is_leftmost: bool
    ) -> tuple[Text, Text]:
        """A device's figures, and the holders of its memory to go below them."""
        device = self.devices[index]
        widths = column_widths(columns, width)
        if index == self.selected and len(self.devices) > 1:
            margin = Text(">", KEY)
        else:
            margin = Text(" " if is_leftmost else "│", FAINT)
        figures = table_row(columns, widths, _cells(device, self.history.get(device.uuid, ()), widths, width))
        indent = 1 + sum(widths[name] + GAP for name in ("label", "name") if name in widths)
        return (
            fitted(Text.assemble(margin, figures), width),
            fitted(Text.assemble(" " * indent, holders(device)), width),
        )

    def _columns(self, width: int) -> tuple[TableColumn, ...]:
        label_width = max(len(_label(device, width)) for device in self.devices)
        name_width = min(MAX_NAME_WIDTH, max(len(_name(device)) for device in self.devices))
        load_chart_width = CHART_WIDTH if width >= MIN_WIDTH_FOR_ALL_CHARTS else CHART_WIDTH // 2
        return (
            TableColumn("label", label_width),
            TableColumn("name", name_width, min_table_width=110),
            TableColumn("bar", stretch=1),
            TableColumn("free", 5 + len(_free_unit(width)), right=True),
            TableColumn("load", 4, right=True, min_table_width=MIN_WIDTH_FOR_WORDS),
            TableColumn("load chart", load_chart_width, min_table_width=76),
            TableColumn("temperature", 5, right=True, min_table_width=48),
            TableColumn("temperature chart", CHART_WIDTH, min_table_width=MIN_WIDTH_FOR_ALL_CHARTS),
            TableColumn("power", 5, right=True, min_table_width=MIN_WIDTH_FOR_FULL_WORDS),
            TableColumn("power chart", CHART_WIDTH, min_table_width=MIN_WIDTH_FOR_ALL_CHARTS),
        )


def reading_text(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f}{unit}"


def max_watts(device: Device, readings: Sequence[Reading]) -> float:
    """The top of a power chart: the device's limit, or else the highest reading."""
    return device.power_limit_watts or max((reading.watts or 0 for reading in readings), default=0)


def _cells(device: Device, readings: Sequence[Reading], widths: dict[str, int], width: int) -> dict[str, Text]:
    cells = {
        "label": line(_label(device, width), STRONG),
        "name": line(_name(device)),
        "bar": memory_bar(device, widths["bar"]),
        "free": Text.assemble((f"{device.free_bytes / GIB:.1f}", STRONG), (_free_unit(width), FAINT)),
        "load": Text(reading_text(device.utilization_percent, "%")),
        "temperature": Text(reading_text(device.temperature_celsius, "°C")),
        "power": Text(reading_text(device.power_watts, " W")),
    }
    if device.closed:
        cells["free"] = Text(device.compute_mode, WARNING)
    if (device.temperature_celsius or 0) >= HOT_CELSIUS:
        cells["temperature"] = Text(reading_text(device.temperature_celsius, "°C!"), BAD)
    recent = readings[-CHART_WIDTH:]
    series: list[tuple[str, Sequence[float | None], float]] = [
        ("load chart", [reading.load_percent for reading in recent], 100),
        ("temperature chart", [reading.celsius for reading in recent], 100),
        ("power chart", [reading.watts for reading in recent], max_watts(device, readings)),
    ]
    return cells | {name: chart(values, top, widths[name])[0] for name, values, top in series if name in widths}


def _label(device: Device, width: int) -> str:
    return device.label if width >= MIN_WIDTH_FOR_FULL_WORDS else device.number


def _name(device: Device) -> str:
    return device.name.removeprefix("NVIDIA ")


def _free_unit(width: int) -> str:
    if width >= MIN_WIDTH_FOR_FULL_WORDS:
        return " GiB free"
    return "G free" if width >= MIN_WIDTH_FOR_WORDS else "G"
