"""One device's last minutes."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from gpuplan.launcher.monitor.gpu_monitor import Reading
from gpuplan.planner.hardware.types import Device
from gpuplan.tui.styles import FAINT, STRONG
from gpuplan.tui.widgets.gpus import max_watts, reading_text
from gpuplan.tui.widgets.kit.charts import chart
from gpuplan.tui.widgets.kit.lines import fitted, joined, line
from gpuplan.tui.widgets.kit.pane import Pane, heading
from gpuplan.units import size


class TimeSeries(NamedTuple):
    name: str
    latest: str
    values: Sequence[float | None]
    top: float


class DeviceHistory(Pane):
    device: Device | None = None
    readings: Sequence[Reading] = ()

    def show(self, device: Device | None, readings: Sequence[Reading]) -> None:
        self.device = device
        self.readings = readings
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Text]:
        device = self.device
        if device is None:
            return []
        all_series = _series(device, self.readings)
        chart_width = width // len(all_series) - 2
        charts = []
        for series in all_series:
            title = fitted(Text.assemble((f"{series.name} ", FAINT), (series.latest, STRONG)), chart_width)
            charts.append([title, *chart(series.values, series.top, chart_width, height - 2)])
        about = line(f"{device.name}, {size(device.total_bytes)}", FAINT)
        rows = [Text.assemble(" ", joined(parts)) for parts in zip(*charts, strict=True)]
        return [heading(f"History of {device.label}", width, about), *rows]


def _series(device: Device, readings: Sequence[Reading]) -> list[TimeSeries]:
    used = size(device.total_bytes - device.free_bytes)
    load = reading_text(device.utilization_percent, "%")
    series = [
        TimeSeries("used", used, [reading.used_bytes for reading in readings], device.total_bytes),
        TimeSeries("load", load, [reading.load_percent for reading in readings], 100),
    ]
    if device.kind == "cpu":
        return series
    limit = f" of {device.power_limit_watts:.0f}" if device.power_limit_watts else ""
    temperature = reading_text(device.temperature_celsius, "°C")
    power = reading_text(device.power_watts, f"{limit} W")
    return [
        *series,
        TimeSeries("temp", temperature, [reading.celsius for reading in readings], 100),
        TimeSeries("power", power, [reading.watts for reading in readings], max_watts(device, readings)),
    ]
