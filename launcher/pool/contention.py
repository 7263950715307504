"""Notice other processes taking memory on the cards that a pool uses."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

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
    """Compares NVML's process lists from snapshot to snapshot."""

    def __init__(self) -> None:
        # By card UUID and pid.
        self._known_bytes: dict[tuple[str, int], int] = {}
        self._ours: set[tuple[str, int]] = set()
        self._latest: dict[str, Arrival] = {}  # by card UUID

    def planned_beside(self, devices: Collection[Device]) -> None:
        """Note the processes that a plan has allowed for. They are no news."""
        for device in devices:
            self._latest.pop(device.uuid, None)
            self._known_bytes |= {(device.uuid, process.pid): process.used_bytes or 0 for process in device.processes}

    def culprit(self, devices: Collection[Device]) -> str | None:
        """The latest arrival on one of these cards since they were planned for, in words."""
        return next((str(self._latest[device.uuid]) for device in devices if device.uuid in self._latest), None)

    def apart_from_own(self, device: Device, reported_bytes: int) -> tuple[Device, int]:
        """The device as it would be without the pool's workers, and what those hold there.

        `reported_bytes` is their own figure, for where NVML does not list them.
        """
        own = [process for process in device.processes if (device.uuid, process.pid) in self._ours]
        own_bytes = sum(process.used_bytes or 0 for process in own) or reported_bytes
        rest = tuple(process for process in device.processes if process not in own)
        return replace(device, processes=rest, free_bytes=device.free_bytes + own_bytes), own_bytes

    def arrivals(self, hardware: Hardware, uuid: str, own_pids: Collection[int], loading: bool) -> Iterator[Arrival]:
        """The other processes that have taken notably more of this card since the last call."""
        device = next((device for device in hardware.devices if device.uuid == uuid), None)
        if device is None:
            return
        # In a container NVML shows the host's pids, so a worker that is loading looks like a stranger.
        may_be_hidden = loading and not any(process.pid in own_pids for process in device.processes)
        for process in device.processes:
            key = uuid, process.pid
            new_and_nameless = process.user is None and key not in self._known_bytes
            if process.pid in own_pids or (may_be_hidden and new_and_nameless):
                self._ours.add(key)
            taken_bytes = (process.used_bytes or 0) - self._known_bytes.setdefault(key, 0)
            if key in self._ours or abs(taken_bytes) < NOTABLE_BYTES:
                continue
            self._known_bytes[key] += taken_bytes
            if taken_bytes > 0:
                self._latest[uuid] = Arrival(device, process, taken_bytes)
                yield self._latest[uuid]
