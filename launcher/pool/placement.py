"""Plans against the live machine: at the start, and again whenever a pool is short of replicas."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.ipc.events import Emit, Notice
from gpuplan.launcher.pool.reservations import Claims, claim_key
from gpuplan.launcher.pool.software import installed_torch
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.torch_build import TorchBuild, find_mismatch
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Limits, Plan, Workload
from gpuplan.planner.planner import decide
from gpuplan.planner.search.explain import holders
from gpuplan.planner.search.options import offered_devices

Look = Callable[[], Hardware]
LOOK_SECONDS = 2.0


def live_hardware(limits: Limits) -> Hardware:
    """A snapshot to run on. Cards that cannot be used stop the run: the CPU is never a silent stand-in."""
    hardware = snapshot(limits.devices, limits.least_devices)
    if hardware.fault:
        raise GpuplanError(
            " ".join([hardware.fault, *hardware.notes, "To run on the CPU instead, pass `--devices cpu`."])
        )
    if hardware.devices[0].kind == "cpu":
        return hardware
    return runnable_hardware(installed_torch(), hardware, limits.devices)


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


def pinned_to(limits: Limits, shape: ModelShape, dtype: str, quantization: str | None) -> Limits:
    at_load = quantization if quantization and not shape.stored_quantization else "never"
    return replace(limits, dtype=dtype, quantize=at_load)


def pinned_as(limits: Limits, plan: Plan) -> Limits:
    return pinned_to(limits, plan.shape, plan.precision.dtype, plan.precision.method)


class Placer:
    def __init__(self, shape: ModelShape, workload: Workload, limits: Limits, look: Look, emit: Emit) -> None:
        self.shape, self.workload, self.limits, self._look, self.emit = shape, workload, limits, look, emit
        self._offer = {device.uuid for device in offered_devices(look(), limits.devices)}
        self.claims = Claims()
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
            with self.claims.turn():
                hardware = self.claims.subtracted_from(self._look())
                plan = decide(self.shape, hardware, self.workload, self.limits)
                self.claim((p.device, p.footprint.budget_bytes) for p in plan.placements)
            if plan.fits:
                self._pin(plan)
                return plan
            if not wait:
                raise DoesNotFit(f"{plan.refusal}\n  {why}".rstrip())
            if not said:
                self.emit(Notice(self.waiting_text(hardware, why), warning=True))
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
        limits = replace(self.limits, devices=None)
        if limits.max_gpus:
            limits = replace(limits, max_gpus=limits.max_gpus - sum(running))
        counts = range(limits.replicas - len(running), 0, -1) if limits.replicas else [None]
        with self.claims.turn():
            hardware = self.claims.subtracted_from(self.now())
            devices = tuple(filter(usable, self._offered(hardware)))
            for replicas in counts if devices and limits.max_gpus != 0 else ():
                try:
                    workload = replace(self.workload, rows=rows)
                    plan = decide(
                        self.shape, replace(hardware, devices=devices), workload, replace(limits, replicas=replicas)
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
        self.claims.set(claimed)

    def could_ever_fit(self, without: Collection[str]) -> bool:
        try:
            return self._if_empty(without).fits
        except BadInput:
            return False

    def waiting_text(self, hardware: Hardware, why: str = "") -> str:
        precision = self.limits.dtype if self.limits.quantize == "never" else self.limits.quantize
        lines = [
            f"Waiting until {self.shape.name} fits in {precision}. {why}".rstrip(),
            *holders(self._offered(hardware)),
        ]
        return "\n  ".join(lines)

    def _if_empty(self, without: Collection[str] = ()) -> Plan:
        hardware = self.now()
        devices = tuple(d.emptied() for d in self._offered(hardware) if d.uuid not in without)
        limits = replace(self.limits, devices=None, replicas=None if without else self.limits.replicas)
        return decide(self.shape, replace(hardware, devices=devices), self.workload, limits)

    def _offered(self, hardware: Hardware) -> list[Device]:
        return [device for device in hardware.devices if device.uuid in self._offer]

    def _pin(self, plan: Plan) -> None:
        """From here on, a neighbour can make the job wait, but never change its precision."""
        offloads = any(placement.offloaded for placement in plan.placements)
        self.limits = replace(pinned_as(self.limits, plan), offload=self.limits.offload or offloads)
