"""Decide when a pool starts further replicas, and when it stops those that have nothing to do."""

import time
from collections.abc import Callable, Collection, Sequence

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Recovery
from gpuplan.launcher.pool.interface import Demand
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.planner.cost.feeding import fed_rows_per_second
from gpuplan.planner.hardware.host import read_host
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Plan
from gpuplan.planner.search.layouts import MIN_CARD_SECONDS
from gpuplan.units import duration

GROW_GAIN = 2  # the work that is left must take this many times a load


def is_idle(device: Device) -> bool:
    """True if nobody is on the device, or has been promised any of it."""
    return not (device.is_taken or device.kept_bytes or device.closed)


class Autoscaler:
    """Remembers which devices the pool is meant to be on, and keeps its reservations up to date."""

    def __init__(self, placer: Placer, plan: Plan, config: PoolConfig, emit: Emit) -> None:
        self.placer = placer
        self.config = config
        self.emit = emit
        self.asleep = False  # it has unloaded the model, for want of requests
        self._load_seconds = plan.replicas[0].load_seconds
        self._planned = {placement.device.uuid for placement in plan.placements}
        self._vacated: set[str] = set()
        self._waiting = False
        self._busy_at = time.monotonic()

    def note_work(self) -> None:
        """Start the idle time again, and wake."""
        self._busy_at = time.monotonic()
        self.asleep = False

    def surplus(self, running: Sequence[ReplicaHandle], demand: Demand) -> list[ReplicaHandle]:
        """The replicas to stop: all after `--idle`, and at a table's end those that will get no more rows."""
        idle_seconds = self.config.idle_seconds
        if idle_seconds and not self.asleep and time.monotonic() > self._busy_at + idle_seconds:
            self.asleep = True
            self._planned.clear()
            self.emit(Notice(f"No request for {duration(idle_seconds)}: the model is unloaded until the next."))
            return list(running)
        if not _has_run_out(running, demand) or not any(replica.in_flight for replica in running):
            return []
        finished = [replica for replica in running if not replica.in_flight and not replica.heartbeat.sequences]
        for replica in finished:
            self.emit(Notice(f"{replica.label}: no rows are left for this replica, so its memory is freed."))
        return finished

    def further_replicas(
        self,
        running: Sequence[ReplicaHandle],
        dropped: Collection[str],
        avoids: Callable[[Device], bool],
        demand: Demand,
    ) -> Plan | None:
        """A plan of the replicas to start now, with their memory reserved, or None.

        They go on planned devices that have lost theirs; or on any device, if none is running or growing pays.
        """
        taken = {device.uuid for replica in running for device in replica.devices} | set(dropped)
        grows = bool(running) and self.config.grow and self._repays_a_load(running, demand.rows_left)
        is_whole = not grows and (self._planned <= taken or _has_run_out(running, demand))
        if self.asleep or (running and is_whole):
            self.reserve_for(running)
            return None

        def usable(device: Device) -> bool:
            if device.uuid in taken or avoids(device):
                return False
            if not running:
                return True
            if device.uuid not in self._planned:
                return grows and is_idle(device)
            # A further replica is only for speed, unless the flags ask for it.
            return not device.kept_bytes and (bool(self.placer.constraints.replicas) or not device.is_others)

        sizes = [len(replica.devices) for replica in running]
        behind_queue = (grows and self._planned <= taken) or (self.config.give_way and not running)
        plan = self.placer.more(usable, sizes, demand.rows_left, _unallocated(running), behind_queue=behind_queue)
        if plan is None or (running and not all(placement.has_headroom for placement in plan.placements)):
            self.reserve_for(running)
            if not running:
                self._wait(dropped)
            return None
        self._announce(plan, beside_others=bool(running))
        return plan

    def successor(
        self, moving: ReplicaHandle, running: Sequence[ReplicaHandle], dropped: Collection[str], rows_left: int | None
    ) -> Plan | None:
        """A plan of one replica on idle devices, which take the place of this one's. None if none fits."""
        taken = {device.uuid for replica in running for device in replica.devices} | set(dropped)
        sizes = [len(replica.devices) for replica in running]

        def usable(device: Device) -> bool:
            return device.uuid not in taken and is_idle(device)

        plan = self.placer.more(usable, sizes, rows_left, _unallocated(running), num_replicas=1)
        if plan:
            self._planned -= {device.uuid for device in moving.devices}
            self._announce(plan, beside_others=True)
        return plan

    def vacate(self, replica: ReplicaHandle) -> None:
        """Note that a replica has left its devices to someone else, so that a return to them is reported."""
        self._vacated.update(device.uuid for device in replica.devices)

    def reserve_for(self, running: Sequence[ReplicaHandle]) -> None:
        """Reserve what these replicas have yet to allocate, and nothing more."""
        self.placer.reserve(_unallocated(running))

    def _repays_a_load(self, running: Sequence[ReplicaHandle], rows_left: int | None) -> bool:
        if not all(replica.ready for replica in running):
            return False
        if rows_left is None:
            return True
        rows_per_second = sum(replica.assignment.replica.rows_per_second for replica in running)
        assignment = running[0].assignment
        with_another = [assignment.replica] * (len(running) + 1)
        if rows_per_second >= fed_rows_per_second(assignment.shape, assignment.workload, read_host(), with_another):
            return False
        seconds_left = rows_left / rows_per_second
        saved_seconds = (seconds_left - self._load_seconds) / (len(running) + 1)
        cards = [device for device in running[0].devices if device.kind == "cuda"]
        return seconds_left > GROW_GAIN * self._load_seconds and saved_seconds >= len(cards) * MIN_CARD_SECONDS

    def _wait(self, dropped: Collection[str]) -> None:
        """Say once that the pool waits for memory. Raises if no wait could help."""
        if self._waiting:
            return
        if not self.placer.could_ever_fit(without=dropped):
            raise GpuplanError(f"the devices that are left cannot hold {self.placer.shape.name}.")
        self._waiting = True
        self.emit(Recovery("waiting", self.placer.waiting_text()))

    def _announce(self, plan: Plan, beside_others: bool) -> None:
        """Report the replicas that are more than a plain restart."""
        for replica in plan.replicas:
            uuids = {device.uuid for device in replica.devices}
            if self._waiting or uuids & self._vacated or not uuids <= self._planned:
                text = f"{replica.label}: there is room; starting a replica with batch {replica.batch.sequences}"
                indices = tuple(device.index for device in replica.devices)
                self.emit(Recovery("grown" if beside_others else "replanned", text, indices))
            self._planned |= uuids
            self._vacated -= uuids
        self._waiting = False


def _has_run_out(running: Sequence[ReplicaHandle], demand: Demand) -> bool:
    """True if every row that is left is with one of the replicas."""
    num_in_flight = sum(len(replica.in_flight) for replica in running)
    return demand.is_last and demand.rows_left is not None and demand.rows_left <= num_in_flight


def _unallocated(running: Sequence[ReplicaHandle]) -> list[tuple[Device, int]]:
    loading = [replica for replica in running if not replica.ready]
    return [pair for replica in loading for pair in zip(replica.devices, replica.unallocated_bytes(), strict=True)]
