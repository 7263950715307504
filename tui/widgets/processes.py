"""The processes on the cards, sorted and filtered as the user likes."""

from collections.abc import Callable, Hashable, Iterable
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.binding import BindingType

from gpuplan.launcher.monitor.gpu_monitor import MachineView
from gpuplan.planner.hardware.types import Device, Process
from gpuplan.tui.screens.modals import PageScreen
from gpuplan.tui.styles import FAINT, OURS
from gpuplan.tui.widgets.gpus import reading_text
from gpuplan.tui.widgets.kit.lines import line, paragraphs
from gpuplan.tui.widgets.kit.table import OPEN, EntryTable, TableColumn
from gpuplan.tui.widgets.memory_bar import user_style
from gpuplan.units import duration, size


class DeviceProcess(NamedTuple):
    device: Device
    process: Process
    cpu_percent: int | None


SORT_KEYS: dict[str, Callable[[DeviceProcess], float | str | tuple[int, int]]] = {
    "MEMORY": lambda entry: entry.process.used_bytes or 0,
    "AGE": lambda entry: entry.process.age_seconds or 0,
    "COMMAND": lambda entry: entry.process.command or "",
    "GPU": lambda entry: (entry.device.index, entry.device.mig_slice or 0),
    "PID": lambda entry: entry.process.pid,
    "USER": lambda entry: entry.process.user or "",
    "GPU%": lambda entry: entry.process.gpu_percent or 0,
    "CPU%": lambda entry: entry.cpu_percent or 0,
}
LARGEST_FIRST = ("MEMORY", "AGE", "GPU%", "CPU%")


class ProcessTable(EntryTable[DeviceProcess]):
    BINDINGS: ClassVar[list[BindingType]] = [OPEN]
    table_columns = (
        TableColumn("GPU", 4, right=True),
        TableColumn("PID", 7, right=True),
        TableColumn("USER", 11),
        TableColumn("GPU%", 5, right=True),
        TableColumn("CPU%", 5, right=True),
        TableColumn("MEMORY", 9, right=True),
        TableColumn("AGE", 6, right=True),
        TableColumn("COMMAND", stretch=1),
    )
    sort_column = "MEMORY"
    descending = True
    words = ""  # that a process must hold, in its user, pid or command

    def show_machine(self, view: MachineView) -> None:
        devices = view.hardware.devices if view.hardware else ()
        entries = [DeviceProcess(d, p, view.cpu_percent.get(p.pid)) for d in devices for p in d.processes]
        shown = [entry for entry in entries if _matches(entry.process, self.words)]
        self.title = f"Processes: {len(shown)} of {len(entries)} match" if self.words else "Processes"
        self.empty_text = "No process holds a card." if not entries else "None matches the filter."
        self._show_sorted(shown)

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

    def column_title(self, name: str) -> Text:
        arrow = "▼" if self.descending else "▲"
        return super().column_title(name + arrow if name == self.sort_column else name)

    def cells(self, entry: DeviceProcess, widths: dict[str, int]) -> dict[str, Text]:
        device, process, cpu_percent = entry
        user = process.user or "?"
        return {
            "GPU": Text(device.number),
            "PID": Text(str(process.pid)),
            "USER": line(f"{user} (you)", OURS) if process.ours else line(user, user_style(user)),
            "GPU%": Text(reading_text(process.gpu_percent, "")),
            "CPU%": Text(reading_text(cpu_percent, "")),
            "MEMORY": Text("unknown" if process.used_bytes is None else size(process.used_bytes)),
            "AGE": Text("-" if process.age_seconds is None else duration(process.age_seconds)),
            "COMMAND": line(process.command) if process.command else Text("not visible from here", FAINT),
        }

    def open(self, entry: DeviceProcess) -> None:
        device, process, _ = entry
        command = process.command or "Its command is not visible from here. It may be in another container."
        self.app.push_screen(PageScreen(f"pid {process.pid} on {device.label}", paragraphs(command)))

    def _show_sorted(self, entries: Iterable[DeviceProcess]) -> None:
        ties_broken = sorted(entries, key=lambda entry: (entry.device.index, entry.process.pid))
        self.show(sorted(ties_broken, key=SORT_KEYS[self.sort_column], reverse=self.descending))


def _matches(process: Process, words: str) -> bool:
    text = f"{process.pid} {process.user or ''} {process.command or ''}".casefold()
    return all(word in text for word in words.casefold().split())
