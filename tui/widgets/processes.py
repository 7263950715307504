"""The processes on the cards, sorted as the user likes."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from gpuplan.planner.hardware.types import Device, Hardware, Process
from gpuplan.tui.screens.modals import Reader
from gpuplan.tui.widgets.kit.lines import Line, plain, wrapped
from gpuplan.tui.widgets.kit.table import Column, Table
from gpuplan.tui.widgets.memory_bar import role_of
from gpuplan.units import duration, size

Held = tuple[Device, Process]
ORDERS: dict[str, Callable[[Device, Process], Any]] = {
    "MEMORY": lambda _, process: process.used_bytes or 0,
    "AGE": lambda _, process: process.age_seconds or 0,
    "COMMAND": lambda _, process: process.command or "",
    "GPU": lambda device, _: (device.index, device.mig_slice or 0),
    "PID": lambda _, process: process.pid,
    "USER": lambda _, process: process.user or "",
}
LARGEST_FIRST = ("MEMORY", "AGE")


class Processes(Table[Held]):
    title = "Processes"
    if_empty = "No process holds a card."
    columns = (
        Column("GPU", 5, right=True),
        Column("PID", 7, right=True),
        Column("USER", 14),
        Column("MEMORY", 9, right=True),
        Column("AGE", 6, right=True),
        Column("COMMAND", stretch=1),
    )
    order = "MEMORY"
    descending = True

    def show_hardware(self, hardware: Hardware) -> None:
        self._sort([(device, process) for device in hardware.devices for process in device.processes])

    def next_order(self) -> None:
        names = list(ORDERS)
        self.order = names[(names.index(self.order) + 1) % len(names)]
        self.descending = self.order in LARGEST_FIRST
        self._sort(list(self.entries))

    def reverse(self) -> None:
        self.descending = not self.descending
        self._sort(list(self.entries))

    def identity(self, entry: Held) -> Hashable:
        return entry[0].uuid, entry[1].pid

    def column_name(self, column: Column) -> str:
        return column.name + ("▼" if self.descending else "▲") * (column.name == self.order)

    def cells(self, entry: Held, widths: dict[str, int]) -> dict[str, Line]:
        device, process = entry
        user = process.user or "?"
        return {
            "GPU": plain(device.number),
            "PID": plain(str(process.pid)),
            "USER": plain(f"{user} (you)", "ours") if process.ours else plain(user, role_of(user)),
            "MEMORY": plain("unknown" if process.used_bytes is None else size(process.used_bytes)),
            "AGE": plain("-" if process.age_seconds is None else duration(process.age_seconds)),
            "COMMAND": plain(process.command) if process.command else plain("not visible from here", "faint"),
        }

    def open(self, entry: Held) -> None:
        device, process = entry
        text = process.command or "Its command is not visible from here. It may be in another container."
        self.app.push_screen(Reader(f"pid {process.pid} on {device.label}", partial(wrapped, text)))

    def _sort(self, held: list[Held]) -> None:
        held.sort(key=lambda entry: (entry[0].index, entry[1].pid))
        self.show(sorted(held, key=lambda entry: ORDERS[self.order](*entry), reverse=self.descending))
