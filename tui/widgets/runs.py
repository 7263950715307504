"""The gpuplan runs: the user's own, which can be opened, and other people's, which cannot."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.binding import BindingType
from textual.message import Message

from gpuplan.launcher.monitor.gpu_monitor import ForeignRun
from gpuplan.launcher.monitor.run_state import RowCounts, RunState
from gpuplan.planner.plan import devices_label
from gpuplan.tui.plain.runs import NO_RUNS, model_text, rows_text, started_text
from gpuplan.tui.styles import FAINT
from gpuplan.tui.widgets.kit.charts import gauge
from gpuplan.tui.widgets.kit.lines import line
from gpuplan.tui.widgets.kit.table import OPEN, EntryTable, TableColumn
from gpuplan.tui.widgets.run_header import PHASE_STYLES


class RunTable(EntryTable[RunState | ForeignRun]):
    BINDINGS: ClassVar[list[BindingType]] = [OPEN]
    title = "Runs"
    empty_text = NO_RUNS
    table_columns = (
        TableColumn("ID", 8),
        TableColumn("STATE", 8),
        TableColumn("DONE", 20, min_table_width=150),
        TableColumn("ROWS", 15, right=True),
        TableColumn("STARTED", 12, min_table_width=100),
        TableColumn("HOST", 12, min_table_width=130),
        TableColumn("MODEL", 10, stretch=1),
        TableColumn("OUTPUT", 6, stretch=1),
    )

    @dataclass
    class Opened(Message):
        run: RunState

    def entry_key(self, entry: RunState | ForeignRun) -> Hashable:
        return entry.id if isinstance(entry, RunState) else entry.pid

    def cells(self, entry: RunState | ForeignRun, widths: dict[str, int]) -> dict[str, Text]:
        if isinstance(entry, ForeignRun):
            return {
                "ID": Text(str(entry.pid), FAINT),
                "STATE": Text("private", FAINT),
                "MODEL": line(f"{entry.user}'s run", FAINT),
                "OUTPUT": line(f"on {devices_label(entry.devices)}", FAINT),
            }
        output = entry.output or (entry.source if entry.serves else "returned to Python")
        if len(output) > widths["OUTPUT"]:
            output = f"…{output[1 - widths['OUTPUT'] :]}"  # a path's end says more than its start
        counts = entry.counts or RowCounts(done=0, total=0, failed=0)
        return {
            "ID": line(entry.id),
            "STATE": Text(entry.phase, PHASE_STYLES[entry.phase]),
            "DONE": gauge(counts.done, counts.total, widths.get("DONE", 0)),
            "ROWS": Text(rows_text(entry)),
            "STARTED": Text(started_text(entry)),
            "HOST": line(entry.host),
            "MODEL": line(model_text(entry)),
            "OUTPUT": line(output),
        }

    def open(self, entry: RunState | ForeignRun) -> None:
        if isinstance(entry, RunState):
            self.post_message(self.Opened(entry))
