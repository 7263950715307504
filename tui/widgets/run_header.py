"""The top of a run's screen: what it is, how far it has got, and its plan in a line."""

import os
from collections.abc import Sequence

from rich.text import Text

from gpuplan.launcher.monitor.run_state import Phase, RowCounts, RunState
from gpuplan.planner.plan import Plan, devices_label
from gpuplan.tui.plain.progress import download_text, load_progress, served_text
from gpuplan.tui.plain.runs import ending_text, model_text, rows_text
from gpuplan.tui.styles import ACCENT, BAD, FAINT, GOOD, STRONG, WARNING
from gpuplan.tui.widgets.kit.charts import gauge
from gpuplan.tui.widgets.kit.lines import badge, fitted, joined, line, spread, wrapped
from gpuplan.tui.widgets.kit.pane import Pane
from gpuplan.units import count, duration, size

PHASE_STYLES: dict[Phase, str] = {
    "planning": ACCENT,
    "loading": ACCENT,
    "running": GOOD,
    "scoring": GOOD,
    "done": GOOD,
    "waiting": WARNING,
    "idle": ACCENT,
    "paused": WARNING,
    "stopped": WARNING,
    "failed": BAD,
    "lost": BAD,
}
MAX_DEVICES_NAMED = 6
MIN_WIDTH_FOR_DETAILS = 120
# The room beside each bar, which is fixed so that the bar keeps its length as the figures change theirs.
DOWNLOAD_FIGURES_WIDTH = 38
LOAD_FIGURES_WIDTH = 32
ROW_FIGURES_WIDTH = 58


class RunHeader(Pane):
    run: RunState | None = None
    remark = ""

    def show(self, run: RunState, remark: str) -> None:
        self.run = run
        self.remark = remark
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Text]:
        run = self.run
        if run is None:
            return []
        width -= 2
        lines = [_title_line(run, width)]
        if progress := _progress_line(run, width):
            lines.append(progress)
        if run.plan:
            lines.append(_plan_line(run.plan, width))
        if run.ended:
            style = BAD if run.phase in ("failed", "lost") else ""
            max_lines = self.app.size.height // 4
            lines += wrapped(ending_text(run), width, style, hang=2)[:max_lines]
        elif self.remark:
            lines += wrapped(self.remark, width, WARNING)
        return [Text.assemble(" ", text) for text in lines]


def _title_line(run: RunState, width: int) -> Text:
    if run.serves:
        subject = run.source
    else:
        subject = f"{os.path.basename(run.source)} → {os.path.basename(run.output or 'Python')}"
    left = joined([badge(run.phase.upper(), PHASE_STYLES[run.phase]), line(model_text(run), STRONG), line(subject)])
    right = [line(duration(run.updated_at - run.started_at), FAINT)]
    if width >= MIN_WIDTH_FOR_DETAILS:
        right.insert(0, line(f"run {run.id}, pid {run.pid} on {run.host}", FAINT))
    return spread(left, joined(right), width)


def _progress_line(run: RunState, width: int) -> Text | None:
    if run.download and not run.ended:
        bar = gauge(run.download.done_bytes, run.download.total_bytes, max(0, width - DOWNLOAD_FIGURES_WIDTH), ACCENT)
        return joined([bar, Text(download_text(run.download))])
    if run.progress and run.phase == "loading":
        done_bytes, total_bytes = load_progress(run.progress)
        figures = f"{size(done_bytes)} of {size(total_bytes)} loaded" if total_bytes else "starting workers"
        return joined([gauge(done_bytes, total_bytes, max(0, width - LOAD_FIGURES_WIDTH), ACCENT), Text(figures)])
    if run.progress and run.progress.serving:
        return fitted(Text(served_text(run.progress)), width)
    return _rows_line(run, run.counts, width) if run.counts else None


def _rows_line(run: RunState, counts: RowCounts, width: int) -> Text:
    percent = 100 * counts.done // counts.total if counts.total else 100
    parts = [Text(f"{percent}%", STRONG), Text(f"{rows_text(run)} rows")]
    if counts.failed:
        parts.append(Text(f"{counts.failed:,} failed", BAD))
    if run.progress and run.phase == "running":
        parts.append(Text.assemble((f"{run.progress.tokens_per_second:,.0f}", STRONG), " tokens/s"))
        if run.progress.seconds_left is not None:
            parts.append(Text.assemble((duration(run.progress.seconds_left), STRONG), " left"))
    figures = joined(parts)
    bar_width = max(0, width - 2 - max(figures.cell_len, ROW_FIGURES_WIDTH))
    return fitted(joined([gauge(counts.done, counts.total, bar_width), figures]), width)


def _plan_line(plan: Plan, width: int) -> Text:
    detailed = width >= MIN_WIDTH_FOR_DETAILS
    devices = [placement.device for placement in plan.placements]
    where = devices_label(devices) if detailed or len(devices) <= MAX_DEVICES_NAMED else count(len(devices), "device")
    text = f"{plan.layout}, {plan.precision}, batch {plan.batch.sequences}, on {where}"
    if detailed:
        text += f"; {plan.batch.kv_tokens:,} tokens of KV cache, {plan.backend.name} path"
    warnings = Text(f"! {count(len(plan.warnings), 'warning')}", WARNING) if plan.warnings else Text()
    return spread(Text.assemble(("Plan ", FAINT), line(text)), warnings, width)
