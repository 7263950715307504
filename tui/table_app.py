"""`gpuplan show`: the table's screen alone, which needs no reading of the machine."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from gpuplan.launcher.offline.browsing.saved_table import SavedTable
from gpuplan.tui.base_app import TerminalApp
from gpuplan.tui.screens.table import TableScreen


class TableApp(TerminalApp):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(self, table: SavedTable) -> None:
        super().__init__()
        self._table = table

    def on_mount(self) -> None:
        self.push_screen(TableScreen(self._table))
        self.set_interval(1, self._redraw)

    def _redraw(self) -> None:
        if self.is_running and isinstance(self.screen, TableScreen):
            self.screen.redraw()


def show_table(table: SavedTable) -> int:
    return TableApp(table).run_here()
