"""A run's events in plain words, the newest first."""

import time
from collections.abc import Sequence

from rich.text import Text

from gpuplan.launcher.monitor.run_state import LogEntry
from gpuplan.tui.styles import FAINT, WARNING
from gpuplan.tui.widgets.kit.lines import wrapped
from gpuplan.tui.widgets.kit.page import Page

INDENT = len("12:00:00 ! ")
MARGINS = 2  # the page's padding, and its scrollbar


class EventLog(Page):
    """It wraps its own lines, since a Rich grid of a full log costs over twice as much for each new event."""

    def __init__(self) -> None:
        super().__init__("Events", Text())
        self._entries: Sequence[LogEntry] = ()
        self._width = 0

    def show_entries(self, entries: Sequence[LogEntry]) -> None:
        if entries == self._entries and self.size.width == self._width:
            return  # an update lays the whole screen out again
        self._entries = entries
        self._width = self.size.width
        lines = [line for entry in reversed(entries) for line in _lines(entry, self._width - MARGINS)]
        self.show(Text("\n").join(lines or [Text("None yet.", FAINT)]))

    def on_resize(self) -> None:
        self.show_entries(self._entries)


def _lines(entry: LogEntry, width: int) -> list[Text]:
    clock = time.strftime("%H:%M:%S", time.localtime(entry.at))
    first, *rest = wrapped(entry.text, width - INDENT, WARNING if entry.warning else "")
    mark = " ! " if entry.warning else "   "
    return [
        Text.assemble((clock, FAINT), (mark, WARNING), first),
        *(Text.assemble(" " * INDENT, line) for line in rest),
    ]
