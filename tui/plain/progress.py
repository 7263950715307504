"""A run's events as lines of text. On a terminal, the progress line is redrawn in place."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable
from typing import TextIO

from gpuplan.launcher.ipc import events
from gpuplan.planner.plan import Plan
from gpuplan.tui.plain.render import plan_text, printable
from gpuplan.tui.plain.summary import summary_text
from gpuplan.units import duration, size

PRINT_SECONDS = 10  # between progress lines in a pipe or a log
Advice = Callable[[Plan], str]  # a line to print below a plan


def no_advice(plan: Plan) -> str:
    return ""


def progress_text(progress: events.Progress) -> str:
    rows = f"{progress.rows_done:,}/{progress.rows:,} rows"
    if progress.scoring:
        return f"Scoring: {rows}"
    if progress.asleep:
        return f"{served_text(progress)}, unloaded until the next request"
    if not progress.workers:
        return f"{served_text(progress) if progress.serving else rows}, waiting for memory"
    if all(worker.state == "loading" for worker in progress.workers):
        done_bytes, total_bytes = load_progress(progress)
        return f"Loading: {size(done_bytes)} of {size(total_bytes)}" if total_bytes else "Starting workers"
    if progress.serving:
        return served_text(progress)
    text = f"{rows}{_failed_text(progress)}, {progress.tokens_per_second:,.0f} tokens/s"
    if progress.seconds_left is not None:
        text += f", {duration(progress.seconds_left)} left"
    return text


def load_progress(progress: events.Progress) -> tuple[int, int]:
    """The bytes of weights that the workers have read, and that they will have read in all."""
    done_bytes = sum(worker.loaded_bytes for worker in progress.workers)
    total_bytes = sum(worker.load_bytes for worker in progress.workers)
    return done_bytes, total_bytes


def served_text(progress: events.Progress) -> str:
    answered = f"{progress.rows_done:,} answered{_failed_text(progress)}"
    return f"{answered}, {progress.rows - progress.rows_done:,} under way, {progress.tokens_per_second:,.0f} tokens/s"


def _failed_text(progress: events.Progress) -> str:
    return f" ({progress.rows_failed:,} failed)" if progress.rows_failed else ""


def download_text(download: events.Downloading) -> str:
    return f"Downloading: {size(download.done_bytes)} of {size(download.total_bytes)}"


class PlainView:
    """Prints events to a stream. With `redraw`, progress stays on one line; without, it is printed now and then."""

    def __init__(self, stream: TextIO, redraw: bool, advice: Advice = no_advice) -> None:
        self._advice = advice
        self.stream = stream
        self.redraw = redraw
        self._drawn_width = 0  # of the progress line that is on the terminal
        self._printed = ""
        self._printed_at = -math.inf

    def show(self, event: object) -> None:
        match event:
            case events.Progress():
                last = event.rows_done == event.rows and not event.serving
                self._progress(progress_text(event), last, skip_repeats=event.serving)
            case events.Downloading(done_bytes, total_bytes):
                self._progress(download_text(event), last=done_bytes == total_bytes)
            case events.Notice(text, warning=True):
                self.line(f"warning: {text}")
            case events.Notice(text) | events.Waiting(text) | events.Recovery(_, text):
                self.line(text)
            case events.Planned(plan):
                self.line("\n".join(filter(None, [plan_text(plan), self._advice(plan)])) + "\n")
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
        if self._drawn_width:
            self._write("\r" + " " * self._drawn_width + "\r")
            self._drawn_width = 0

    def _progress(self, text: str, last: bool, skip_repeats: bool = False) -> None:
        """Show a progress line. `skip_repeats` keeps an idle server from filling a log."""
        if self.redraw:
            text = text[: shutil.get_terminal_size().columns - 1]
            self._write("\r" + text.ljust(self._drawn_width))
            self._drawn_width = len(text)
            return
        due = time.monotonic() >= self._printed_at + PRINT_SECONDS
        repeated = skip_repeats and text == self._printed
        if last or (due and not repeated):
            self._printed = text
            self._printed_at = time.monotonic()
            self.line(text)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or terminal is no reason to lose the run
            self.stream.write(text)
            self.stream.flush()
