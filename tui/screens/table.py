"""A run's table, finished or not."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Input

from gpuplan.errors import BadInput
from gpuplan.launcher.offline.browsing.queries import Query, Scan
from gpuplan.launcher.offline.browsing.saved_table import SavedTable
from gpuplan.tui.screens.base import COMMON_BINDINGS, LiveScreen
from gpuplan.tui.screens.modals import PageScreen
from gpuplan.tui.styles import ACCENT, FAINT
from gpuplan.tui.widgets.kit.lines import fitted, line, sanitized
from gpuplan.tui.widgets.rows import RowTable

SCAN_REDRAW_SECONDS = 0.2
BAR_WIDTH = 30
LABEL_WIDTH = 30


class TableScreen(LiveScreen):
    """The rows in view are read again at each redraw. Which rows are listed is settled by a scan, when a key asks."""

    AUTO_FOCUS = "RowTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "search"),
        Binding("o", "sort", "order"),
        Binding("f", "only('failed')", "failed"),
        Binding("c", "only('cut')", "cut"),
        Binding("s", "spread", "spread"),
        Binding("r", "scan_again", show=False),
        Binding("escape", "show_all", "all"),
        *COMMON_BINDINGS,
    ]

    def __init__(self, table: SavedTable) -> None:
        super().__init__()
        self._rows = RowTable(table)
        self._query = Query()
        self._scan: Scan | None = None  # for the listed rows. None lists them all
        self._counting: Scan | None = None  # for a column's distribution

    def compose(self) -> ComposeResult:
        yield Input(placeholder="Search every column", id="filter", compact=True)
        yield self._rows
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._scan_timer = self.set_interval(SCAN_REDRAW_SECONDS, self.redraw, pause=True)

    def on_unmount(self) -> None:
        for scan in filter(None, (self._scan, self._counting)):
            scan.cancel()

    def redraw(self) -> None:
        rows = self._rows
        if rows.table.is_outdated():
            self._reopen()
        scans = [scan for scan in (self._scan, self._counting) if scan and not scan.is_done]
        if self._counting and self._counting not in scans:
            self._show_distribution(self._counting)
        if self.is_mounted and not scans:
            self._scan_timer.pause()
        rows.title = sanitized(self._heading(scans))
        rows.show(self._scan.positions if self._scan else range(len(rows.table)))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "show_all":
            return self._query != Query() or self.query_one(Input).display
        return super().check_action(action, parameters)

    def action_search(self) -> None:
        self.query_one(Input).display = True
        self.query_one(Input).focus()
        self.refresh_bindings()

    def on_input_submitted(self, submitted: Input.Submitted) -> None:
        self._list(replace(self._query, words=submitted.value.strip()))

    def action_sort(self) -> None:
        query, column = self._query, self._rows.column
        self._list(replace(query, column=column, is_descending=query.column == column and not query.is_descending))

    def action_only(self, only: Literal["failed", "cut"]) -> None:
        self._list(replace(self._query, only=None if self._query.only == only else only))

    def action_scan_again(self) -> None:
        self._list(self._query)

    def action_show_all(self) -> None:
        self.query_one(Input).value = ""
        self._list(Query())

    def action_spread(self) -> None:
        if self._counting:
            self._counting.cancel()
        self._counting = Scan(self._rows.table.output, replace(self._query, column=self._rows.column))
        self._scan_timer.resume()

    def _list(self, query: Query) -> None:
        if self._scan:
            self._scan.cancel()
        self._query = query
        self._scan = None if query == Query() else Scan(self._rows.table.output, query)
        self.query_one(Input).display = False
        self._rows.focus()
        self._rows.action_first()
        self.refresh_bindings()
        self._scan_timer.resume()

    def _reopen(self) -> None:
        """Follow the run into its next step. If the rows or the columns are others now, list them all."""
        old = self._rows.table
        with contextlib.suppress(BadInput):  # it is being replaced
            new = self._rows.table = SavedTable(old.output)
            if (len(new), new.columns) != (len(old), old.columns):
                self._rows.show(range(len(new)))
                self._counting = None
                self._list(Query())

    def _heading(self, running: Sequence[Scan]) -> str:
        query, table = self._query, self._rows.table
        parts = [table.output.name, f"{len(table):,} rows"]
        if self._scan and (query.words or query.only):
            words = f"with “{query.words}”" if query.words else None
            parts[1] = " ".join(filter(None, [f"{len(self._scan.positions):,} of {parts[1]}", query.only, words]))
        if query.column is not None:
            parts.append(f"by {table.columns[query.column]} {'↓' if query.is_descending else '↑'}")
        parts += (f"reading, {scan.share_read:.0%}" for scan in running[:1])
        if self._scan and self._scan.error:
            parts.append(self._scan.error)
        return " · ".join(parts)

    def _show_distribution(self, scan: Scan) -> None:
        assert scan.query.column is not None
        self._counting = None
        content = line(scan.error) if scan.error else _bars(scan.distribution())
        self.app.push_screen(PageScreen(self._rows.table.columns[scan.query.column], content))


def _bars(counts: Sequence[tuple[str, int]]) -> Text:
    total, most = sum(rows for _, rows in counts), max((rows for _, rows in counts), default=0)
    label_width = min(LABEL_WIDTH, max((line(label).cell_len for label, _ in counts), default=0))
    return Text("\n").join(
        Text.assemble(
            fitted(line(label), label_width),
            f" {rows:>9,} ",
            (f"{rows / total:>6.1%} ", FAINT),
            ("█" * round(BAR_WIDTH * rows / most), ACCENT),
        )
        for label, rows in counts
    )
