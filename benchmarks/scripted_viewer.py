"""One turn of benchmarks/viewer.py: python scripted_viewer.py STOCK_WIDGET SECONDS EVENT_SECONDS RESULT_FILE

It draws five simulated cards, and a run that answers two rows a second. A stock widget takes the place of one of the
dashboard's own before the screens are imported. These stand-ins draw the same data, and do nothing else.
"""

import gc
import itertools
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

from rich.text import Text
from textual.widgets import DataTable, Sparkline, Static

from gpuplan.launcher.ipc import events
from tests.support import scenes

WARM_UP_SECONDS = 3


def use_data_table() -> None:
    from gpuplan.tui.widgets.kit import table

    class StockTable(DataTable):
        """Updates only the cells that have changed, which costs less than refilling the table."""

        DEFAULT_CSS = "StockTable { border-top: solid ansi_default; }"
        has_header = True
        entries = ()

        def __class_getitem__(cls, _):
            return cls

        def __init__(self, id=None):
            super().__init__(id=id, show_header=self.has_header, cursor_type="row")

        def show(self, entries):
            if not self.size.width and self.display:
                return
            self.border_title = self.title
            widths = table.column_widths(self.table_columns, self.app.size.width if self.has_header else 110)
            if not self.columns:
                for name, width in widths.items():
                    self.add_column(name, width=width, key=name)
            if entries == self.entries:
                return
            self.entries = entries
            for index, entry in enumerate(entries):
                cells = self.cells(entry, widths)
                if index == self.row_count:
                    self.add_row(*(cells[name] for name in widths), key=str(index))
                for name in widths:
                    if self.get_cell(str(index), name) != cells[name]:
                        self.update_cell(str(index), name, cells[name])

    table.EntryTable = StockTable


def use_static() -> None:
    from gpuplan.tui.widgets.kit import pane

    class StockPane(Static):
        """Updates only if a line has changed, and asks for a layout only if their number has."""

        DEFAULT_CSS = "StockPane { text-wrap: nowrap; }"
        lines = ()
        wanted_height = pane.Pane.wanted_height

        def __init__(self, id=None):
            super().__init__(id=id, markup=False)

        def redraw(self):
            width, height = self.size
            if not width:
                return
            if self.styles.is_auto_height:
                height = min(self.wanted_height(width), self.app.size.height)
            lines = self.draw(width, height)
            if lines != self.lines:
                self.update(Text("\n").join(lines), layout=len(lines) != len(self.lines))
                self.lines = lines

    pane.Pane = StockPane


def use_sparkline() -> None:
    from gpuplan.tui.widgets import throughput

    class StockChart(Sparkline):
        DEFAULT_CSS = "StockChart { height: 7; }"

        def show(self, rates):
            self.data = [*[0.0] * self.size.width, *rates][-self.size.width :]

    throughput.ThroughputChart = StockChart


def play(feed, machine, event_seconds: float) -> None:
    ticks_per_event = round(event_seconds / events.PROGRESS_SECONDS)
    for tick in itertools.count():
        time.sleep(events.PROGRESS_SECONDS)
        run = feed.state
        workers = scenes.statuses(run.plan, sequences=32 - tick % 3, kv_share=0.6 + tick % 7 / 50)
        progress = events.Progress(1800 + tick, 5000, 0, 150 + tick % 11, 800 - tick, workers, (scenes.answered(tick),))
        run = run.after(progress, run.updated_at + events.PROGRESS_SECONDS)
        if ticks_per_event and tick % ticks_per_event == 0:
            run = run.after(events.Notice(scenes.ALICE), run.updated_at)
        feed.state = run
        if tick % 4 == 0:
            hardware = machine.view.hardware
            devices = tuple(replace(device, utilization_percent=60 + tick % 37) for device in hardware.devices)
            machine.view = machine.view.after(replace(hardware, devices=devices))


def main(stock_widget: str, seconds: float, event_seconds: float, result: Path) -> None:
    if stock_widget:
        {"DataTable": use_data_table, "Static": use_static, "Sparkline": use_sparkline}[stock_widget]()
    from gpuplan.tui.app import Dashboard
    from gpuplan.tui.screens.run import RunScreen

    feed = scenes.StillFeed(scenes.running())
    machine = scenes.machine(5, feed.state)
    app = Dashboard(RunScreen(feed, machine), machine)

    def measure() -> None:
        time.sleep(WARM_UP_SECONDS)
        started = time.process_time()
        time.sleep(seconds)
        result.write_text(str(1000 * (time.process_time() - started) / seconds))
        feed.released = True

    threading.Thread(target=play, args=(feed, machine, event_seconds), daemon=True).start()
    threading.Thread(target=measure, daemon=True).start()
    gc.freeze()  # as the real command does
    app.run(mouse=False)
    sys.exit(app.return_code)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]))
