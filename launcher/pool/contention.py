"""Notice other processes taking memory on the cards that a pool uses."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gpuplan.planner.hardware.types import Device, Hardware, Process
from gpuplan.units import GIB, size

NOTABLE_BYTES = GIB // 2


@dataclass(frozen=True)
class Arrival:
    device: Device
    process: Process
    taken_bytes: int

    def __str__(self) -> str:
        return f"{self.device.label}: {self.process.label} took {size(self.taken_bytes)}"


class Neighbours:
    def __init__(self) -> None:
        self._known: dict[tuple[str, int], int] = {}
        self._ours: set[tuple[str, int]] = set()
        self.latest: dict[str, Arrival] = {}

    def planned_beside(self, devices: Collection[Device]) -> None:
        for device in devices:
            self.latest.pop(device.uuid, None)
            self._known |= {(device.uuid, p.pid): p.used_bytes or 0 for p in device.processes}

    def arrivals(self, hardware: Hardware, uuid: str, own_pids: Collection[int], loading: bool) -> Iterator[Arrival]:
        for device in (device for device in hardware.devices if device.uuid == uuid):
            # In a container NVML shows the host's pids, so a worker that is loading looks like a stranger.
            hidden = not any(process.pid in own_pids for process in device.processes)
            for process in device.processes:
                key, used = (uuid, process.pid), process.used_bytes or 0
                if process.pid in own_pids or (hidden and loading and process.user is None and key not in self._known):
                    self._ours.add(key)
                before = self._known.setdefault(key, 0)
                if key not in self._ours and abs(used - before) >= NOTABLE_BYTES:
                    self._known[key] = used
                    if used > before:
                        self.latest[uuid] = Arrival(device, process, used - before)
                        yield self.latest[uuid]
