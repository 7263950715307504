"""Every device at a glance, as densely as the screen demands."""

from collections.abc import Mapping, Sequence

from gpuplan.launcher.monitor.gpu_monitor import Reading
from gpuplan.planner.hardware.types import Device
from gpuplan.tui.widgets.charts import chart
from gpuplan.tui.widgets.kit.lines import Line, fitted, joined, plain
from gpuplan.tui.widgets.kit.pane import Pane
from gpuplan.tui.widgets.kit.table import Column, row, sized
from gpuplan.tui.widgets.memory_bar import LEGEND, holders, memory_bar
from gpuplan.units import GIB

HOT_CELSIUS = 85
# Widths from which a device has all its charts, its words in full, and any words at all.
WIDE, LABELLED, WORDED = 150, 60, 36
MIN_CELL = 20  # the narrowest that a device can be drawn
TRACE_WIDTH = 12


class Cards(Pane):
    def __init__(self, screen_share: float, id: str | None = None) -> None:
        super().__init__(id)
        self.screen_share = screen_share  # of the height, beyond which devices go side by side
        self.devices: Sequence[Device] = ()
        self.history: Mapping[str, Sequence[Reading]] = {}
        self.chosen: str | None = None  # a UUID

    def show(self, devices: Sequence[Device], history: Mapping[str, Sequence[Reading]]) -> None:
        self.devices, self.history = devices, history
        self.display = bool(devices)
        self.redraw()

    def wanted_height(self, width: int) -> int:
        across, lines_each, max_rows = self._grid(width)
        return 1 + lines_each * min(max_rows, -(-len(self.devices) // across))

    def draw(self, width: int, height: int) -> Sequence[Line]:
        across, lines_each, max_rows = self._grid(width)
        chosen = next((at for at, device in enumerate(self.devices) if device.uuid == self.chosen), 0)
        first = chosen - chosen % (across * max_rows)
        shown = self.devices[first : first + across * max_rows]
        title = "Cards" if any(device.kind == "cuda" for device in shown) else "Host"
        if len(shown) < len(self.devices):
            title += f" {first + 1}-{first + len(shown)} of {len(self.devices)}"
        if width // across < WORDED:
            title += ", GiB free"
        lines = [self.heading(title, width, () if title == "Host" else LEGEND)]
        rows = -(-len(shown) // across)
        for at in range(rows):
            cells = [self._device(device, width // across, bool(n)) for n, device in enumerate(shown[at::rows])]
            lines += [joined((cell[y] for cell in cells), gap="") for y in range(lines_each)]
        return lines

    def _grid(self, width: int) -> tuple[int, int, int]:
        """Devices side by side, lines for each, and the most rows of them."""
        room = max(1, int(self.app.size.height * self.screen_share))
        across = max(1, min(-(-len(self.devices) // room), width // MIN_CELL))
        return across, 2 if 2 * len(self.devices) <= room else 1, room

    def _device(self, device: Device, width: int, ruled: bool) -> tuple[Line, Line]:
        widths = sized(self._columns(width), width)
        by_name = {column.name: cells for column, cells in widths.items()}
        readings = self.history.get(device.uuid, ())
        hot = (device.temperature_celsius or 0) >= HOT_CELSIUS
        free = f"{device.free_bytes / GIB:.1f}"
        cells = {
            "label": plain(device.label if width >= LABELLED else device.number, "strong"),
            "name": plain(device.name.removeprefix("NVIDIA ")),
            "bar": memory_bar(device, by_name["bar"]),
            "free": ((free, "strong"), (_free_unit(width), "faint")),
            "load": plain(known(device.utilization_percent, "%")),
            "heat": plain(known(device.temperature_celsius, "°C" + "!" * hot), "bad" if hot else ""),
            "power": plain(known(device.power_watts, " W")),
            "loads": chart([r.load_percent for r in readings], 100, by_name.get("loads", 0))[0],
            "heats": chart([r.celsius for r in readings], 100, by_name.get("heats", 0))[0],
            "powers": chart([r.watts for r in readings], top_watts(device, readings), by_name.get("powers", 0))[0],
        }
        if device.closed:
            cells["free"] = plain(device.compute_mode, "warning")
        indent = sum(by_name[name] + 2 for name in ("label", "name") if name in by_name) + 1
        mark = (
            (">", "key") if device.uuid == self.chosen and len(self.devices) > 1 else ("│" if ruled else " ", "faint")
        )
        return fitted((mark, *row(widths, cells)), width), fitted(((" " * indent, ""), *holders(device)), width)

    def _columns(self, width: int) -> tuple[Column, ...]:
        label = max(len(device.label if width >= LABELLED else device.number) for device in self.devices)
        return (
            Column("label", label),
            Column("name", min(24, max(len(d.name.removeprefix("NVIDIA ")) for d in self.devices)), from_width=110),
            Column("bar", stretch=1),
            Column("free", 5 + len(_free_unit(width)), right=True),
            Column("load", 4, right=True, from_width=WORDED),
            Column("loads", TRACE_WIDTH if width >= WIDE else 6, from_width=76),
            Column("heat", 5, right=True, from_width=48),
            Column("heats", TRACE_WIDTH, from_width=WIDE),
            Column("power", 5, right=True, from_width=LABELLED),
            Column("powers", TRACE_WIDTH, from_width=WIDE),
        )


def _free_unit(width: int) -> str:
    return " GiB free" if width >= LABELLED else "G free" if width >= WORDED else "G"


def known(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f}{unit}"


def top_watts(device: Device, readings: Sequence[Reading]) -> float:
    return device.power_limit_watts or max((reading.watts or 0 for reading in readings), default=0)
