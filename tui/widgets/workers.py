"""Each worker's state, batch, KV use and memory."""

from collections.abc import Hashable

from rich.text import Text

from gpuplan.launcher.ipc.events import WorkerStatus
from gpuplan.tui.styles import ACCENT, FAINT, GOOD, OURS, STRONG, WARNING
from gpuplan.tui.widgets.kit.charts import gauge
from gpuplan.tui.widgets.kit.lines import joined, line
from gpuplan.tui.widgets.kit.table import EntryTable, TableColumn
from gpuplan.units import size

STATE_STYLES = {"loading": ACCENT, "working": GOOD, "idle": FAINT}


class WorkerTable(EntryTable[WorkerStatus]):
    title = "Workers"
    empty_text = "None is running."
    table_columns = (
        TableColumn("ON", 12, stretch=1),
        TableColumn("STATE", 7),
        TableColumn("BATCH", 7, right=True),
        TableColumn("KV CACHE", 14, stretch=3),
        TableColumn("PEAK", 9, right=True),
        TableColumn("PREDICTED", 9, right=True),
        TableColumn("RATIO", 5, right=True, min_table_width=90),
        TableColumn("PIDS", 8, stretch=2, min_table_width=120),
    )

    def entry_key(self, entry: WorkerStatus) -> Hashable:
        return entry.label

    def column_title(self, name: str) -> Text:
        is_loading = all(entry.state == "loading" for entry in self.entries)
        return super().column_title("WEIGHTS" if name == "KV CACHE" and is_loading else name)

    def cells(self, entry: WorkerStatus, widths: dict[str, int]) -> dict[str, Text]:
        measured = entry.measured_peak_bytes
        predicted = entry.predicted_peak_bytes
        if entry.state == "loading":
            usage = _percent_gauge(entry.loaded_bytes / (entry.load_bytes or 1), widths["KV CACHE"], ACCENT, " read")
        else:
            usage = _percent_gauge(entry.kv_share, widths["KV CACHE"], OURS)
        return {
            "ON": line(entry.label, STRONG),
            "STATE": Text(entry.state, STATE_STYLES.get(entry.state, "")),
            "BATCH": Text(f"{entry.sequences}/{entry.most_sequences}"),
            "KV CACHE": usage,
            "PEAK": Text(size(measured) if measured else "-", WARNING if measured > predicted else ""),
            "PREDICTED": Text(size(predicted)),
            "RATIO": Text(f"{measured / predicted:.2f}" if measured and predicted else "-"),
            "PIDS": Text(" ".join(map(str, entry.pids)), FAINT),
        }


def _percent_gauge(share: float, width: int, style: str, suffix: str = "") -> Text:
    figure = f"{share:>4.0%}{suffix}"
    return joined([gauge(share, 1, width - len(figure) - 1, style), Text(figure)], gap=" ")
