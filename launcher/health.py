"""What a pool has learnt of its devices, and when it gives one up."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuplan.planner.hardware import Device

FAILURES_TO_DROP = 3  # in a row, with no row finished in between
FAILURES_TO_GIVE_UP = 8  # the same, on the last devices that can hold the model: time to convict a few bad rows


class Health:
    def __init__(self) -> None:
        self.through_host = False
        self._failures: Counter[str] = Counter()
        self._halvings: Counter[str] = Counter()
        self._dropped: dict[str, int | None] = {}  # by UUID, with the row that ran alone at the last failure

    @property
    def dropped(self) -> set[str]:
        return set(self._dropped)

    def failures(self, devices: Sequence[Device]) -> int:
        return max(self._failures[device.uuid] for device in devices)

    def halvings(self, devices: Sequence[Device]) -> int:
        return max(self._halvings[device.uuid] for device in devices)

    def failed(self, devices: Iterable[Device]) -> None:
        self._failures.update(device.uuid for device in devices)

    def worked(self, devices: Iterable[Device]) -> None:
        for device in devices:
            self._failures[device.uuid] = 0

    def ran_out_of_memory(self, devices: Iterable[Device]) -> None:
        self._halvings.update(device.uuid for device in devices)

    def drop(self, device: Device, lone_row: int | None) -> None:
        self._dropped[device.uuid] = lone_row

    def convict(self, row: int) -> bool:
        """The row has stopped another device too, so those dropped over it are taken back. True if any is."""
        before = len(self._dropped)
        self._dropped = {uuid: lone_row for uuid, lone_row in self._dropped.items() if lone_row != row}
        return len(self._dropped) < before
