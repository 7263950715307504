"""Decide when a pool starts further replicas: to replace those that have failed, or to use a card that frees up."""

from collections.abc import Collection, Sequence

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.events import Emit, Recovery
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Plan

GROW_GAIN = 2  # the work that is left must take this many times a load


class Autoscaler:
    """Remembers which devices the pool is meant to be on, and keeps its reservations up to date."""

    def __init__(self, placer: Placer, plan: Plan, grow: bool, emit: Emit) -> None:
        self.placer = placer
        self.grow = grow
        self.emit = emit
        self._load_seconds = plan.replicas[0].load_seconds
        self._planned = {placement.device.uuid for placement in plan.placements}
        self._waiting = False

    def further_replicas(
        self, running: Sequence[ReplicaHandle], dropped: Collection[str], rows_left: int | None
    ) -> Plan | None:
        """A plan of the replicas to start now, with their memory reserved, or None.

        They go on planned devices that have lost theirs; or on any device, if none is running or growing pays.
        """
        taken = {device.uuid for replica in running for device in replica.devices} | set(dropped)
        anywhere = not running or (self.grow and self._repays_a_load(running, rows_left))
        if not anywhere and self._planned <= taken:
            self.reserve_for(running)
            return None

        def usable(device: Device) -> bool:
            if device.uuid in taken:
                return False
            return not running or device.uuid in self._planned or (anywhere and not device.busy)

        sizes = [len(replica.devices) for replica in running]
        plan = self.placer.more(usable, sizes, rows_left, _unallocated(running))
        if plan is None:
            self.reserve_for(running)
            if not running:
                self._wait(dropped)
            return None
        self._announce(plan, beside_others=bool(running))
        return plan

    def reserve_for(self, running: Sequence[ReplicaHandle]) -> None:
        """Reserve what these replicas have yet to allocate, and nothing more."""
        self.placer.reserve(_unallocated(running))

    def _repays_a_load(self, running: Sequence[ReplicaHandle], rows_left: int | None) -> bool:
        if not all(replica.ready for replica in running):
            return False
        if rows_left is None:
            return True
        rows_per_second = sum(replica.assignment.replica.rows_per_second for replica in running)
        return rows_left / rows_per_second > GROW_GAIN * self._load_seconds

    def _wait(self, dropped: Collection[str]) -> None:
        """Say once that the pool waits for memory. Raises if no wait could help."""
        if self._waiting:
            return
        if not self.placer.could_ever_fit(without=dropped):
            raise GpuplanError(f"the devices that are left cannot hold {self.placer.shape.name}.")
        self._waiting = True
        self.emit(Recovery("waiting", self.placer.waiting_text(self.placer.hardware())))

    def _announce(self, plan: Plan, beside_others: bool) -> None:
        """Report the replicas that are more than a plain restart."""
        for replica in plan.replicas:
            uuids = {device.uuid for device in replica.devices}
            if self._waiting or not uuids <= self._planned:
                text = f"{replica.label}: there is room; starting a replica with batch {replica.batch.sequences}"
                indices = tuple(device.index for device in replica.devices)
                self.emit(Recovery("grown" if beside_others else "replanned", text, indices))
            self._planned |= uuids
        self._waiting = False


def _unallocated(running: Sequence[ReplicaHandle]) -> list[tuple[Device, int]]:
    loading = [replica for replica in running if not replica.ready]
    return [pair for replica in loading for pair in zip(replica.devices, replica.unallocated_bytes(), strict=True)]
