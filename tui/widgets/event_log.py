"""A run's events in plain words, the newest first."""

import time
from collections.abc import Sequence
from functools import partial

from gpuplan.launcher.monitor.run_state import LogEntry
from gpuplan.tui.widgets.kit.lines import Line, plain, wrapped
from gpuplan.tui.widgets.kit.scrolling import Page

MARGIN = len("12:00:00 ! ")


class EventLog(Page):
    def __init__(self) -> None:
        super().__init__("Events", partial(_lines, ()))
        self._shown: Sequence[LogEntry] = ()

    def show_all(self, happenings: Sequence[LogEntry]) -> None:
        if happenings is not self._shown:
            self._shown = happenings
            self.show(partial(_lines, happenings))


def _lines(happenings: Sequence[LogEntry], width: int) -> list[Line]:
    lines: list[Line] = []
    for happening in reversed(happenings):
        clock = time.strftime("%H:%M:%S", time.localtime(happening.at))
        first, *rest = wrapped(happening.text, width - MARGIN, "warning" if happening.warning else "")
        lines.append(((clock, "faint"), (" ! " if happening.warning else "   ", "warning"), *first))
        lines += [((" " * MARGIN, ""), *line) for line in rest]
    return lines or [plain("None yet.", "faint")]
