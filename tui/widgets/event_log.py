"""A run's events in plain words, the newest first."""

import time
from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from gpuplan.launcher.monitor.run_state import LogEntry
from gpuplan.tui.styles import FAINT, WARNING
from gpuplan.tui.widgets.lines import paragraphs
from gpuplan.tui.widgets.page import Page, titled_rows


class EventLog(Page):
    def __init__(self) -> None:
        super().__init__("Events", _content(()))
        self._entries: Sequence[LogEntry] = ()

    def show_entries(self, entries: Sequence[LogEntry]) -> None:
        if entries != self._entries:  # an update lays the whole screen out again
            self._entries = entries
            self.show(_content(entries))


def _content(entries: Sequence[LogEntry]) -> RenderableType:
    if not entries:
        return Text("None yet.", FAINT)
    rows = titled_rows(len("12:00:00 !"))
    for entry in reversed(entries):
        clock = Text(time.strftime("%H:%M:%S", time.localtime(entry.at)), FAINT)
        if entry.warning:
            rows.add_row(Text.assemble(clock, (" !", WARNING)), paragraphs(entry.text, WARNING))
        else:
            rows.add_row(clock, paragraphs(entry.text))
    return rows
