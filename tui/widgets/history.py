"""One device's last minutes."""

from collections.abc import Sequence

from gpuplan.launcher.monitor.gpu_monitor import Reading
from gpuplan.planner.hardware.types import Device
from gpuplan.tui.widgets.charts import chart
from gpuplan.tui.widgets.gpus import known, top_watts
from gpuplan.tui.widgets.kit.lines import Line, fitted, joined, plain
from gpuplan.tui.widgets.kit.pane import Pane
from gpuplan.units import size


class History(Pane):
    device: Device | None = None
    readings: Sequence[Reading] = ()

    def show(self, device: Device | None, readings: Sequence[Reading]) -> None:
        self.device, self.readings = device, readings
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        device, readings = self.device, self.readings
        if device is None:
            return []
        limit = f" of {device.power_limit_watts:.0f}" if device.power_limit_watts else ""
        series: list[tuple[str, str, Sequence[float | None], float]] = [
            (
                "used",
                size(device.total_bytes - device.free_bytes),
                [r.used_bytes for r in readings],
                device.total_bytes,
            ),
            ("load", known(device.utilization_percent, "%"), [r.load_percent for r in readings], 100),
            ("temp", known(device.temperature_celsius, "°C"), [r.celsius for r in readings], 100),
            (
                "power",
                known(device.power_watts, f"{limit} W"),
                [r.watts for r in readings],
                top_watts(device, readings),
            ),
        ]
        series = series[:2] if device.kind == "cpu" else series
        each = width // len(series) - 2
        charts = [
            [fitted(((f"{name} ", "faint"), (now, "strong")), each), *chart(values, top, each, height - 2)]
            for name, now, values, top in series
        ]
        about = plain(f"{device.name}, {size(device.total_bytes)}", "faint")
        rows = (((" ", ""), *joined(parts)) for parts in zip(*charts, strict=True))
        return [self.heading(f"History of {device.label}", width, about), *rows]
