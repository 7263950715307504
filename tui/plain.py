"""A run's events as lines of text. On a terminal, the progress line is redrawn in place."""

import contextlib
import shutil
import time
from typing import TextIO

from gpuplan.launcher import events
from gpuplan.tui.text import plan_text, printable, summary_text
from gpuplan.units import duration, size

CALM_SECONDS = 10  # between progress lines in a pipe or a log


def progress_text(progress: events.Progress) -> str:
    if progress.scoring:
        return f"Scoring: {progress.rows_done:,}/{progress.rows:,} rows"
    if not progress.workers:
        return f"{progress.rows_done:,}/{progress.rows:,} rows, waiting for memory"
    if all(worker.state == "loading" for worker in progress.workers):
        done, total = (sum(getattr(r, name) for r in progress.workers) for name in ("loaded_bytes", "load_bytes"))
        return f"Loading: {size(done)} of {size(total)}" if total else "Starting workers"
    failed = f" ({progress.rows_failed:,} failed)" if progress.rows_failed else ""
    left = "" if progress.seconds_left is None else f", {duration(progress.seconds_left)} left"
    return f"{progress.rows_done:,}/{progress.rows:,} rows{failed}, {progress.tokens_per_second:,.0f} tokens/s{left}"


class PlainView:
    def __init__(self, stream: TextIO, redraw: bool) -> None:
        self.stream, self.redraw = stream, redraw
        self._drawn = 0
        self._shown_at = -CALM_SECONDS * 1.0

    def show(self, event: object) -> None:
        match event:
            case events.Progress():
                self._progress(event)
            case events.Notice(text) | events.Recovery(_, text):
                self.line(text)
            case events.Planned(plan):
                self.line(plan_text(plan) + "\n")
            case events.Finished(report):
                self.line(summary_text(report))
            case events.Detached(pid, log):
                self.line(
                    f"Running in the background as pid {pid}. The log is {log}; "
                    f"`kill {pid}` stops it and keeps its rows."
                )

    def line(self, text: str) -> None:
        self.clear()
        self._write(printable(text) + "\n")

    def clear(self) -> None:
        if self._drawn:
            self._write("\r" + " " * self._drawn + "\r")
            self._drawn = 0

    def _progress(self, progress: events.Progress) -> None:
        text = progress_text(progress)
        if self.redraw:
            text = text[: shutil.get_terminal_size().columns - 1]
            self._write("\r" + text.ljust(self._drawn))
            self._drawn = len(text)
        elif time.monotonic() >= self._shown_at + CALM_SECONDS or progress.rows_done == progress.rows:
            self._shown_at = time.monotonic()
            self.line(text)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or terminal is no reason to lose the run
            self.stream.write(text)
            self.stream.flush()
