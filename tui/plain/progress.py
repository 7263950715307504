"""A run's events as lines of text. On a terminal, the progress line is redrawn in place."""

import contextlib
import shutil
import time
from typing import TextIO

from gpuplan.launcher.ipc import events
from gpuplan.tui.plain.render import plan_text, printable, summary_text
from gpuplan.units import duration, size

CALM_SECONDS = 10  # between progress lines in a pipe or a log


def progress_text(progress: events.Progress) -> str:
    if progress.scoring:
        return f"Scoring: {progress.rows_done:,}/{progress.rows:,} rows"
    if progress.serving and (not progress.workers or any(worker.state != "loading" for worker in progress.workers)):
        return served_text(progress) + (", waiting for memory" if not progress.workers else "")
    if not progress.workers:
        return f"{progress.rows_done:,}/{progress.rows:,} rows, waiting for memory"
    if all(worker.state == "loading" for worker in progress.workers):
        done, total = (sum(getattr(r, name) for r in progress.workers) for name in ("loaded_bytes", "load_bytes"))
        return f"Loading: {size(done)} of {size(total)}" if total else "Starting workers"
    failed = f" ({progress.rows_failed:,} failed)" if progress.rows_failed else ""
    left = "" if progress.seconds_left is None else f", {duration(progress.seconds_left)} left"
    return f"{progress.rows_done:,}/{progress.rows:,} rows{failed}, {progress.tokens_per_second:,.0f} tokens/s{left}"


def served_text(progress: events.Progress) -> str:
    failed = f" ({progress.rows_failed:,} failed)" if progress.rows_failed else ""
    under_way = progress.rows - progress.rows_done
    return (
        f"{progress.rows_done:,} answered{failed}, {under_way:,} under way, {progress.tokens_per_second:,.0f} tokens/s"
    )


def download_text(download: events.Downloading) -> str:
    return f"Downloading: {size(download.done_bytes)} of {size(download.total_bytes)}"


class PlainView:
    def __init__(self, stream: TextIO, redraw: bool) -> None:
        self.stream, self.redraw = stream, redraw
        self._drawn, self._shown = 0, ""
        self._shown_at = -CALM_SECONDS * 1.0

    def show(self, event: object) -> None:
        match event:
            case events.Progress():
                self._progress(progress_text(event), event.rows_done == event.rows and not event.serving, event.serving)
            case events.Downloading(done_bytes, total_bytes):
                self._progress(download_text(event), done_bytes == total_bytes)
            case events.Notice(text) | events.Waiting(text) | events.Recovery(_, text):
                self.line(text)
            case events.Planned(plan):
                self.line(plan_text(plan) + "\n")
            case events.Finished(report):
                self.line(summary_text(report))
            case events.Detached(pid, log):
                self.line(
                    f"Running in the background as pid {pid}. The log is {log}; "
                    f"`kill {pid}` stops it, and no finished row is lost."
                )

    def line(self, text: str) -> None:
        self.clear()
        self._write(printable(text) + "\n")

    def clear(self) -> None:
        if self._drawn:
            self._write("\r" + " " * self._drawn + "\r")
            self._drawn = 0

    def _progress(self, text: str, last: bool, only_news: bool = False) -> None:
        """`only_news` keeps an idle server from filling a log."""
        if self.redraw:
            text = text[: shutil.get_terminal_size().columns - 1]
            self._write("\r" + text.ljust(self._drawn))
            self._drawn = len(text)
        elif last or (time.monotonic() >= self._shown_at + CALM_SECONDS and not (only_news and text == self._shown)):
            self._shown_at, self._shown = time.monotonic(), text
            self.line(text)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or terminal is no reason to lose the run
            self.stream.write(text)
            self.stream.flush()
