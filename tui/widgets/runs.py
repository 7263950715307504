"""The gpuplan runs: the user's own, which can be opened, and other people's, which cannot."""

from collections.abc import Hashable
from dataclasses import dataclass

from textual.message import Message

from gpuplan.launcher.monitor.gpu_monitor import ForeignRun
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.planner.plan import devices_label
from gpuplan.tui.plain.runs import NO_RUNS, model_text, rows_text, started_text
from gpuplan.tui.widgets.charts import gauge
from gpuplan.tui.widgets.kit.lines import Line, plain
from gpuplan.tui.widgets.kit.table import Column, Table
from gpuplan.tui.widgets.run_header import PHASE_ROLES


class Runs(Table[RunState | ForeignRun]):
    title = "Runs"
    if_empty = NO_RUNS
    columns = (
        Column("ID", 8),
        Column("STATE", 8),
        Column("DONE", 20, from_width=150),
        Column("ROWS", 15, right=True),
        Column("STARTED", 12, from_width=100),
        Column("HOST", 12, from_width=130),
        Column("MODEL", 10, stretch=1),
        Column("OUTPUT", 6, stretch=1),
    )

    @dataclass
    class Opened(Message):
        run: RunState

    def identity(self, entry: RunState | ForeignRun) -> Hashable:
        return entry.id if isinstance(entry, RunState) else entry.pid

    def cells(self, entry: RunState | ForeignRun, widths: dict[str, int]) -> dict[str, Line]:
        if isinstance(entry, ForeignRun):
            return {
                "ID": plain(str(entry.pid), "faint"),
                "STATE": plain("private", "faint"),
                "MODEL": plain(f"{entry.user}'s run", "faint"),
                "OUTPUT": plain(f"on {devices_label(entry.devices)}", "faint"),
            }
        output, room = entry.output or (entry.source if entry.serves else "returned to Python"), widths["OUTPUT"]
        return {
            "ID": plain(entry.id),
            "STATE": plain(entry.phase, PHASE_ROLES[entry.phase]),
            "DONE": gauge(*(entry.counts or (0, 1))[:2], widths.get("DONE", 0)),
            "ROWS": plain(rows_text(entry)),
            "STARTED": plain(started_text(entry)),
            "HOST": plain(entry.host),
            "MODEL": plain(model_text(entry)),
            "OUTPUT": plain(output if len(output) <= room else f"…{output[1 - room :]}"),
        }

    def open(self, entry: RunState | ForeignRun) -> None:
        if isinstance(entry, RunState):
            self.post_message(self.Opened(entry))
