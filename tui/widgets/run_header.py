"""The top of a run's screen: what it is, how far it has got, and its plan in a line."""

import os
from collections.abc import Sequence

from gpuplan.launcher.monitor.run_state import Phase, RunState
from gpuplan.planner.plan import Plan, devices_label
from gpuplan.tui.plain.progress import download_text, served_text
from gpuplan.tui.plain.runs import ending_text, model_text, rows_text
from gpuplan.tui.widgets.charts import gauge
from gpuplan.tui.widgets.kit.lines import Line, ends, fitted, joined, plain, width_of, wrapped
from gpuplan.tui.widgets.kit.pane import Pane
from gpuplan.units import count, duration, size

PHASE_ROLES: dict[Phase, str] = {
    "planning": "trace",
    "loading": "trace",
    "running": "good",
    "scoring": "good",
    "done": "good",
    "waiting": "warning",
    "paused": "warning",
    "stopped": "warning",
    "failed": "bad",
    "lost": "bad",
}
MAX_DEVICES_NAMED = 6


class Headline(Pane):
    run: RunState | None = None
    remark = ""

    def show(self, run: RunState, remark: str) -> None:
        self.run, self.remark = run, remark
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        if (run := self.run) is None:
            return []
        width -= 2
        lines = [_title(run, width), *_progress(run, width)]
        if run.plan:
            lines.append(_plan(run.plan, width))
        if run.ended:
            lines += wrapped(ending_text(run), width, "bad" if run.phase in ("failed", "lost") else "", hang=2)[
                : self.app.size.height // 4
            ]
        elif self.remark:
            lines += wrapped(self.remark, width, "warning")
        return [((" ", ""), *line) for line in lines]


def _title(run: RunState, width: int) -> Line:
    badge = ((f" {run.phase.upper()} ", f"{PHASE_ROLES[run.phase]} label strong"),)
    files = f"{os.path.basename(run.source)} → {os.path.basename(run.output or 'Python')}"
    where = f"run {run.id}, pid {run.pid} on {run.host}  " if width >= 120 else ""
    left = joined([badge, plain(model_text(run), "strong"), plain(run.source if run.serves else files)])
    return ends(left, ((where + duration(run.updated_at - run.started_at), "faint"),), width)


def _progress(run: RunState, width: int) -> list[Line]:
    progress = run.progress
    if (download := run.download) and not run.ended:
        bar = gauge(download.done_bytes, download.total_bytes, max(0, width - 38), "trace")
        return [joined([bar, plain(download_text(download))])]
    if run.phase == "loading" and progress:
        done = sum(worker.loaded_bytes for worker in progress.workers)
        total = sum(worker.load_bytes for worker in progress.workers)
        figures = plain(f"{size(done)} of {size(total)} loaded" if total else "starting workers")
        return [joined([gauge(done, total, max(0, width - 32), "trace"), figures])]
    if progress and progress.serving:
        return [fitted(plain(served_text(progress)), width)]
    if run.counts is None:
        return []
    done, total, failed = run.counts
    parts = [plain(f"{100 * done // total if total else 100}%", "strong"), plain(f"{rows_text(run)} rows")]
    if failed:
        parts.append(plain(f"{failed:,} failed", "bad"))
    if progress and run.phase == "running":
        parts.append(((f"{progress.tokens_per_second:,.0f}", "strong"), (" tokens/s", "")))
        if progress.seconds_left is not None:
            parts.append(((duration(progress.seconds_left), "strong"), (" left", "")))
    figures = joined(parts)
    room = max(0, width - 2 - max(width_of(figures), 58))  # the bar keeps its length as the figures change theirs
    return [fitted(joined([gauge(done, total, room), figures]), width)]


def _plan(plan: Plan, width: int) -> Line:
    used = [placement.device for placement in plan.placements]
    devices = devices_label(used) if len(used) <= MAX_DEVICES_NAMED or width >= 120 else count(len(used), "device")
    text = f"{plan.layout}, {plan.precision}, batch {plan.batch.sequences}, on {devices}"
    if width >= 120:
        text += f"; {plan.batch.kv_tokens:,} tokens of KV cache, {plan.path} path"
    warnings = plain(f"! {count(len(plan.warnings), 'warning')}", "warning") if plan.warnings else ()
    return ends((("Plan ", "faint"), *plain(text)), warnings, width)
