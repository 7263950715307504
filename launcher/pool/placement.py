"""Plans against the live machine: at the start, and again whenever a pool is short of replicas."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.ipc.events import Emit, Waiting
from gpuplan.launcher.pool.reservations import Reservations, claim_key
from gpuplan.launcher.pool.software import installed_torch
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.torch_build import TorchBuild, find_mismatch
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Plan, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.explain import holders
from gpuplan.planner.search.options import offered_devices

Look = Callable[[], Hardware]
LOOK_SECONDS = 2.0


def live_hardware(constraints: Constraints) -> Hardware:
    """A snapshot to run on. Cards that cannot be used stop the run: the CPU is never a silent stand-in."""
    hardware = snapshot(constraints.devices, constraints.min_devices)
    if hardware.fault:
        raise GpuplanError(
            " ".join([hardware.fault, *hardware.notes, "To run on the CPU instead, pass `--devices cpu`."])
        )
    if hardware.devices[0].kind == "cpu":
        return hardware
    return runnable_hardware(installed_torch(), hardware, constraints.devices)


def runnable_hardware(build: TorchBuild, hardware: Hardware, setting: str | None) -> Hardware:
    """Drop the cards that `build` has no kernels for. Raise if `--devices` names one, or if none is left."""
    try:
        cards = offered_devices(hardware, setting)
    except BadInput:  # the planner reports a wrong flag, and a card that dies in a run must not hide the others
        return hardware
    mismatch = find_mismatch(build, hardware, cards)
    if mismatch is None:
        return hardware
    numbers = ",".join(card.number for card in mismatch.usable)
    if mismatch.usable and not setting:
        note = f"{mismatch.cause} Using only `--devices {numbers}`.\n  {mismatch.fix}"
        return replace(hardware, devices=mismatch.usable, notes=(*hardware.notes, note))
    raise GpuplanError(f"{mismatch.cause}\n  {mismatch.fix}\n  Or pass `--devices {numbers or 'cpu'}`.")


def pinned_to(constraints: Constraints, shape: ModelShape, dtype: str, quantization: str | None) -> Constraints:
    at_load = quantization if quantization and not shape.stored_quantization else "never"
    return replace(constraints, dtype=dtype, quantize=at_load)


def pinned_as(constraints: Constraints, plan: Plan) -> Constraints:
    return pinned_to(constraints, plan.shape, plan.precision.dtype, plan.precision.method)


class Placer:
    def __init__(self, shape: ModelShape, workload: Workload, constraints: Constraints, look: Look, emit: Emit) -> None:
        self.shape, self.workload, self.constraints, self._look, self.emit = shape, workload, constraints, look, emit
        self._offer = {device.uuid for device in offered_devices(look(), constraints.devices)}
        self.reservations = Reservations()
        self.links_through_host = False

    def now(self) -> Hardware:
        """A card or a driver that has stopped answering is simply not on offer."""
        try:
            return replace(self._look(), links_through_host=self.links_through_host)
        except GpuplanError:
            return Hardware(())

    def first(self, wait: bool, why: str = "") -> Plan:
        """With `wait`, nothing less will do than the precision that the machine would give if it were empty."""
        if wait and (ideal := self._if_empty()).fits:
            self._pin(ideal)
        else:
            wait = False
        said = False
        while True:
            with self.reservations.turn():
                hardware = self.reservations.subtracted_from(self._look())
                plan = make_plan(self.shape, hardware, self.workload, self.constraints)
                self.claim((p.device, p.footprint.budget_bytes) for p in plan.placements)
            if plan.fits:
                self._pin(plan)
                return plan
            if not wait:
                raise DoesNotFit(f"{plan.refusal}\n  {why}".rstrip())
            if not said:
                self.emit(Waiting(self.waiting_text(hardware, why)))
                said = True
            time.sleep(LOOK_SECONDS)

    def more(
        self,
        usable: Callable[[Device], bool],
        running: Collection[int],
        rows: int | None,
        held: Iterable[tuple[Device, int]],
    ) -> Plan | None:
        """Further replicas in the same precision. `running` is the sizes of those there are; `held`, their claims."""
        constraints = replace(self.constraints, devices=None)
        if constraints.max_gpus:
            constraints = replace(constraints, max_gpus=constraints.max_gpus - sum(running))
        counts = range(constraints.replicas - len(running), 0, -1) if constraints.replicas else [None]
        with self.reservations.turn():
            hardware = self.reservations.subtracted_from(self.now())
            devices = tuple(filter(usable, self._offered(hardware)))
            for replicas in counts if devices and constraints.max_gpus != 0 else ():
                try:
                    workload = replace(self.workload, rows=rows)
                    plan = make_plan(
                        self.shape,
                        replace(hardware, devices=devices),
                        workload,
                        replace(constraints, replicas=replicas),
                    )
                except BadInput:  # too few devices are left for the layout
                    continue
                if plan.fits:
                    self.claim([*held, *((p.device, p.footprint.budget_bytes) for p in plan.placements)])
                    return plan
        return None

    def claim(self, amounts: Iterable[tuple[Device, int]]) -> None:
        claimed: Counter[str] = Counter()
        for device, n_bytes in amounts:
            claimed[claim_key(device)] += n_bytes
        self.reservations.set(claimed)

    def could_ever_fit(self, without: Collection[str]) -> bool:
        try:
            return self._if_empty(without).fits
        except BadInput:
            return False

    def waiting_text(self, hardware: Hardware, why: str = "") -> str:
        precision = self.constraints.dtype if self.constraints.quantize == "never" else self.constraints.quantize
        lines = [
            f"Waiting until {self.shape.name} fits in {precision}. {why}".rstrip(),
            *holders(self._offered(hardware)),
        ]
        return "\n  ".join(lines)

    def _if_empty(self, without: Collection[str] = ()) -> Plan:
        hardware = self.now()
        devices = tuple(d.emptied() for d in self._offered(hardware) if d.uuid not in without)
        constraints = replace(self.constraints, devices=None, replicas=None if without else self.constraints.replicas)
        return make_plan(self.shape, replace(hardware, devices=devices), self.workload, constraints)

    def _offered(self, hardware: Hardware) -> list[Device]:
        return [device for device in hardware.devices if device.uuid in self._offer]

    def _pin(self, plan: Plan) -> None:
        """From here on, a neighbour can make the job wait, but never change its precision."""
        offloads = any(placement.offloaded for placement in plan.placements)
        self.constraints = replace(pinned_as(self.constraints, plan), offload=self.constraints.offload or offloads)
