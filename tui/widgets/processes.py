"""The processes on the cards, sorted as the user likes."""

from collections.abc import Callable, Hashable, Iterable
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.binding import BindingType

from gpuplan.planner.hardware.types import Device, Hardware, Process
from gpuplan.tui.screens.modals import PageScreen
from gpuplan.tui.styles import FAINT, OURS
from gpuplan.tui.widgets.kit.lines import line, paragraphs
from gpuplan.tui.widgets.kit.table import OPEN, EntryTable, TableColumn
from gpuplan.tui.widgets.memory_bar import user_style
from gpuplan.units import duration, size


class DeviceProcess(NamedTuple):
    device: Device
    process: Process


SORT_KEYS: dict[str, Callable[[DeviceProcess], float | str | tuple[int, int]]] = {
    "MEMORY": lambda entry: entry.process.used_bytes or 0,
    "AGE": lambda entry: entry.process.age_seconds or 0,
    "COMMAND": lambda entry: entry.process.command or "",
    "GPU": lambda entry: (entry.device.index, entry.device.mig_slice or 0),
    "PID": lambda entry: entry.process.pid,
    "USER": lambda entry: entry.process.user or "",
}
LARGEST_FIRST = ("MEMORY", "AGE")


class ProcessTable(EntryTable[DeviceProcess]):
    BINDINGS: ClassVar[list[BindingType]] = [OPEN]
    title = "Processes"
    empty_text = "No process holds a card."
    table_columns = (
        TableColumn("GPU", 5, right=True),
        TableColumn("PID", 7, right=True),
        TableColumn("USER", 14),
        TableColumn("MEMORY", 9, right=True),
        TableColumn("AGE", 6, right=True),
        TableColumn("COMMAND", stretch=1),
    )
    sort_column = "MEMORY"
    descending = True

    def show_hardware(self, hardware: Hardware) -> None:
        self._show_sorted(DeviceProcess(device, process) for device in hardware.devices for process in device.processes)

    def sort_by_next_column(self) -> None:
        names = list(SORT_KEYS)
        self.sort_column = names[(names.index(self.sort_column) + 1) % len(names)]
        self.descending = self.sort_column in LARGEST_FIRST
        self._show_sorted(self.entries)

    def reverse(self) -> None:
        self.descending = not self.descending
        self._show_sorted(self.entries)

    def entry_key(self, entry: DeviceProcess) -> Hashable:
        return entry.device.uuid, entry.process.pid

    def column_title(self, name: str) -> str:
        if name != self.sort_column:
            return name
        return f"{name}▼" if self.descending else f"{name}▲"

    def cells(self, entry: DeviceProcess, widths: dict[str, int]) -> dict[str, Text]:
        device, process = entry
        user = process.user or "?"
        return {
            "GPU": Text(device.number),
            "PID": Text(str(process.pid)),
            "USER": line(f"{user} (you)", OURS) if process.ours else line(user, user_style(user)),
            "MEMORY": Text("unknown" if process.used_bytes is None else size(process.used_bytes)),
            "AGE": Text("-" if process.age_seconds is None else duration(process.age_seconds)),
            "COMMAND": line(process.command) if process.command else Text("not visible from here", FAINT),
        }

    def open(self, entry: DeviceProcess) -> None:
        device, process = entry
        command = process.command or "Its command is not visible from here. It may be in another container."
        self.app.push_screen(PageScreen(f"pid {process.pid} on {device.label}", paragraphs(command)))

    def _show_sorted(self, entries: Iterable[DeviceProcess]) -> None:
        ties_broken = sorted(entries, key=lambda entry: (entry.device.index, entry.process.pid))
        self.show(sorted(ties_broken, key=SORT_KEYS[self.sort_column], reverse=self.descending))
