"""Each worker's state, batch, KV use and memory."""

from collections.abc import Hashable

from gpuplan.launcher.ipc.events import WorkerStatus
from gpuplan.tui.widgets.charts import gauge
from gpuplan.tui.widgets.kit.lines import Line, fitted, joined, plain
from gpuplan.tui.widgets.kit.table import Column, Table
from gpuplan.units import size

STATE_ROLES = {"loading": "trace", "working": "good", "idle": "faint"}


class Workers(Table[WorkerStatus]):
    title = "Workers"
    if_empty = "None is running."
    columns = (
        Column("ON", 12, stretch=1),
        Column("STATE", 7),
        Column("BATCH", 7, right=True),
        Column("KV CACHE", 14, stretch=3),
        Column("PEAK", 9, right=True),
        Column("PREDICTED", 9, right=True),
        Column("RATIO", 5, right=True, from_width=90),
        Column("PIDS", 8, stretch=2, from_width=120),
    )

    def identity(self, entry: WorkerStatus) -> Hashable:
        return entry.label

    def column_name(self, column: Column) -> str:
        loading = all(entry.state == "loading" for entry in self.entries)
        return "WEIGHTS" if loading and column.name == "KV CACHE" else column.name

    def cells(self, entry: WorkerStatus, widths: dict[str, int]) -> dict[str, Line]:
        measured, predicted = entry.measured_peak_bytes, entry.predicted_peak_bytes
        over = measured > predicted
        if entry.state == "loading":
            share = _share(entry.loaded_bytes / (entry.load_bytes or 1), widths["KV CACHE"], "trace", " read")
        else:
            share = _share(entry.kv_share, widths["KV CACHE"], "ours")
        return {
            "ON": plain(entry.label, "strong"),
            "STATE": plain(entry.state, STATE_ROLES.get(entry.state, "")),
            "BATCH": plain(f"{entry.sequences}/{entry.most_sequences}"),
            "KV CACHE": share,
            "PEAK": plain(size(measured) if measured else "-", "warning" if over else ""),
            "PREDICTED": plain(size(predicted)),
            "RATIO": plain(f"{measured / predicted:.2f}" if measured and predicted else "-"),
            "PIDS": plain(" ".join(map(str, entry.pids)), "faint"),
        }


def _share(share: float, width: int, role: str, what: str = "") -> Line:
    figure = fitted(plain(f"{share:.0%}{what}"), 4 + len(what), right=True)
    return joined([gauge(share, 1, width - 5 - len(what), role), figure], gap=" ")
