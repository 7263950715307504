"""Plan against the live machine: at the start, and again whenever a pool is short of replicas."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.ipc.events import Emit, Waiting
from gpuplan.launcher.pool.placement.reservations import Reservations, reservation_key
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Plan, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.explain import holders
from gpuplan.planner.search.options import offered_devices
from gpuplan.units import size

logger = logging.getLogger(__name__)

TakeSnapshot = Callable[[], Hardware]
SNAPSHOT_SECONDS = 2.0


def with_precision(overrides: RuntimeOverrides, shape: ModelShape, dtype: str, method: str | None) -> RuntimeOverrides:
    """Pin a dtype and a quantization method. A checkpoint that is stored quantized needs none at load."""
    at_load = method if method and not shape.stored_quantization else "never"
    return replace(overrides, dtype=dtype, quantize=at_load)


class Placer:
    """Makes one pool's plans, and reserves their memory against other runs.

    `constraints` are the user's, and never change. `overrides` are what the run has pinned or learnt since.
    """

    def __init__(
        self,
        shape: ModelShape,
        workload: Workload,
        constraints: Constraints,
        take_snapshot: TakeSnapshot,
        emit: Emit,
        overrides: RuntimeOverrides = NO_OVERRIDES,
    ) -> None:
        self.shape = shape
        self.workload = workload
        self.constraints = constraints
        self.overrides = overrides
        self.emit = emit
        self._take_snapshot = take_snapshot
        self._offered_uuids = {device.uuid for device in offered_devices(take_snapshot(), constraints.devices)}
        self._failed_paths: set[str] = set()  # in this run
        self.reservations = Reservations()

    def hardware(self) -> Hardware:
        """The machine as it is now. A driver that has stopped answering offers no device."""
        try:
            return self._take_snapshot()
        except GpuplanError:
            return Hardware(())

    def learn(self, generate_because: str | None, links_through_host: bool) -> None:
        """Keep what a fault has shown, for later plans."""
        self.overrides = replace(
            self.overrides,
            generate_because=generate_because or self.overrides.generate_because,
            links_through_host=links_through_host or self.overrides.links_through_host,
        )

    def leave_out(self, paths: Iterable[str]) -> None:
        """Plan without these fast paths from now on, on every device: a replica may come back on another."""
        self._failed_paths.update(paths)

    def first(self, wait: bool, why: str = "") -> Plan:
        """Make the first plan, reserve its memory, and pin its precision. Raises `DoesNotFit`.

        With `wait`, it waits for the precision that the machine would give if it were empty, if there is one.
        """
        if wait:
            ideal = self._plan_if_empty()
            wait = ideal.fits
            if wait:
                self._pin(ideal)
        announced = False
        while True:
            with self.reservations.locked():
                hardware = self.reservations.subtracted_from(self._take_snapshot())
                plan = self._plan(hardware, self.workload, self.constraints)
                self.reserve(_budgets(plan))
            if plan.fits:
                self._pin(plan)
                return plan
            if not wait:
                raise DoesNotFit(f"{plan.refusal}\n  {why}".rstrip())
            if not announced:
                self.emit(Waiting(self.waiting_text(hardware, why)))
                announced = True
            time.sleep(SNAPSHOT_SECONDS)

    def more(
        self,
        usable: Callable[[Device], bool],
        running: Collection[int],
        rows: int | None,
        reserved: Iterable[tuple[Device, int]],
    ) -> Plan | None:
        """Plan further replicas in the pinned precision, and reserve their memory. None if none fits.

        `running` has the number of devices of each replica that there is, and `reserved` their reservations.
        """
        left = replace(self.constraints, devices=None)  # of the user's allowance
        if left.max_gpus:
            left = replace(left, max_gpus=left.max_gpus - sum(running))
        counts: Sequence[int | None] = range(left.replicas - len(running), 0, -1) if left.replicas else [None]
        with self.reservations.locked():
            hardware = self.reservations.subtracted_from(self.hardware())
            hardware = replace(hardware, devices=tuple(filter(usable, self._offered(hardware))))
            if not hardware.devices or left.max_gpus == 0:
                return None
            for replicas in counts:
                try:
                    plan = self._plan(hardware, replace(self.workload, rows=rows), replace(left, replicas=replicas))
                except BadInput:  # too few devices are left for the layout
                    continue
                if plan.fits:
                    self.reserve([*reserved, *_budgets(plan)])
                    return plan
        return None

    def reserve(self, amounts: Iterable[tuple[Device, int]]) -> None:
        """Replace this run's reservations."""
        totals: Counter[str] = Counter()
        for device, n_bytes in amounts:
            totals[reservation_key(device)] += n_bytes
        self.reservations.set(totals)

    def could_ever_fit(self, without: Collection[str]) -> bool:
        """True if the model would fit once everyone else had left, without the devices of these UUIDs."""
        try:
            return self._plan_if_empty(without).fits
        except BadInput:
            return False

    def waiting_text(self, hardware: Hardware, why: str = "") -> str:
        pinned = self.overrides
        precision = pinned.dtype if pinned.quantize == "never" else pinned.quantize
        first_line = f"Waiting until {self.shape.name} fits in {precision}. {why}".rstrip()
        return "\n  ".join([first_line, *holders(self._offered(hardware))])

    def _plan(self, hardware: Hardware, workload: Workload, constraints: Constraints) -> Plan:
        hardware = replace(hardware, devices=tuple(map(self._with_failed_paths, hardware.devices)))
        plan = make_plan(self.shape, hardware, workload, constraints, self.overrides)
        free = ", ".join(f"{size(device.free_bytes)} on {device.label}" for device in hardware.devices)
        logger.debug("planned %s for %s, with %s free and %s", plan.layout, workload, free, self.overrides)
        return plan

    def _with_failed_paths(self, device: Device) -> Device:
        return replace(device, failed_paths=tuple(sorted(self._failed_paths.union(device.failed_paths))))

    def _plan_if_empty(self, without: Collection[str] = ()) -> Plan:
        hardware = self.hardware()
        devices = tuple(device.emptied() for device in self._offered(hardware) if device.uuid not in without)
        constraints = replace(self.constraints, devices=None)
        if without:  # fewer replicas will do
            constraints = replace(constraints, replicas=None)
        return self._plan(replace(hardware, devices=devices), self.workload, constraints)

    def _offered(self, hardware: Hardware) -> list[Device]:
        return [device for device in hardware.devices if device.uuid in self._offered_uuids]

    def _pin(self, plan: Plan) -> None:
        """From here on, a neighbour can make the job wait, but never change its precision or make it offload."""
        offloads = self.overrides.offload or any(placement.offloaded for placement in plan.placements)
        pinned = with_precision(self.overrides, plan.shape, plan.precision.dtype, plan.precision.method)
        self.overrides = replace(pinned, offload=offloads)


def _budgets(plan: Plan) -> list[tuple[Device, int]]:
    return [(placement.device, placement.footprint.budget_bytes) for placement in plan.placements]
