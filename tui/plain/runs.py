"""Runs that were found, as plain text."""

import os
import time
from collections.abc import Sequence

from gpuplan.launcher.ipc import events
from gpuplan.launcher.monitor.run_state import RunState
from gpuplan.tui.plain.progress import PlainView
from gpuplan.tui.plain.render import printable
from gpuplan.tui.plain.summary import summary_text

NO_RUNS = "You have no runs. Start one with `gpuplan run JOB DATA`."


def rows_text(run: RunState) -> str:
    return f"{run.counts.done:,}/{run.counts.total:,}" if run.counts else "-"


def started_text(run: RunState) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(run.started_at))


def model_text(run: RunState) -> str:
    return os.path.basename(run.model.rstrip("/")) or run.model


def runs_text(runs: Sequence[RunState]) -> str:
    table = [("ID", "STATE", "ROWS", "STARTED", "HOST", "MODEL", "OUTPUT")]
    table += [(r.id, r.phase, rows_text(r), started_text(r), r.host, model_text(r), r.output or r.source) for r in runs]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def ending_text(run: RunState) -> str:
    """How the run ended, or "" if it has not."""
    if run.report:
        return summary_text(run.report)
    if run.serves and (run.phase == "stopped" or run.lost):
        return "The server has stopped."
    if run.phase == "stopped":
        return "Stopped. Run the same command to resume."
    if run.failure:
        return printable(f"error: {run.failure.message}")
    if run.lost:
        return "Its process has gone without a last word. Finished rows are kept, and the same command resumes."
    return ""


def show_changes(view: PlainView, before: RunState | None, run: RunState) -> None:
    """Print what `run` has that `before` lacks."""
    if run.plan and (before is None or run.plan != before.plan):
        view.show(events.Planned(run.plan))
    known = set(before.happenings if before else ())
    for entry in run.happenings:
        if entry not in known and not (run.plan and entry.text in run.plan.warnings):
            view.line(entry.text)
    if run.download and not run.ended:
        view.show(run.download)
    if run.progress and not run.ended:
        view.show(run.progress)
