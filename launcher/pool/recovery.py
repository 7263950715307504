"""What a pool learns from its faults: how to start the next replica, and when to give a device up."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.ipc.messages import Fault, Route
from gpuplan.launcher.pool.placement import Placer
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.planner.cost.memory import SIZING
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Placement

FAILURES_TO_DROP = 3  # in a row, with no row finished in between
FAILURES_TO_GIVE_UP = 8  # the same, on the last devices that can hold the model: time to convict a few bad rows
RECOVERY_KINDS = {
    "memory": "out_of_memory",
    "link": "link",
    "attention": "generate_path",
    "crash": "worker_died",
    "hang": "worker_hung",
    "neighbour": "replanned",
}


class RecoveryPolicy:
    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self.route: Route = "direct"
        self._raised: set[str] = set()  # UUIDs of the devices whose planned budget has proved too small
        self._failures: Counter[str] = Counter()
        self._oom_backoff: Counter[str] = Counter()
        self._dropped: dict[str, int | None] = {}  # by UUID, with the row that ran alone at the last failure

    @property
    def dropped(self) -> set[str]:
        return set(self._dropped)

    def failures(self, devices: Sequence[Device]) -> int:
        return max(self._failures[device.uuid] for device in devices)

    def oom_backoff(self, devices: Sequence[Device]) -> int:
        return max(self._oom_backoff[device.uuid] for device in devices)

    def budget_bytes(self, placement: Placement) -> int:
        """What the next worker on this device is held to: the plan's figure, or all on offer once that has failed."""
        if placement.device.uuid in self._raised:
            return self.placer.constraints.offered_bytes(placement.device)
        return placement.footprint.budget_bytes

    def raise_budgets(self, replica: ReplicaHandle) -> bool:
        """Let these devices' workers use all that is on offer. True if that is more than they were held to."""
        placements = replica.assignment.replica.placements
        before = list(map(self.budget_bytes, placements))
        self._raised.update(device.uuid for device in replica.devices)
        if replica.assignment.path == "vllm":  # it keeps to its own sizes, and has no budget
            return False
        return any(
            self.budget_bytes(placement) > old + SIZING[placement.device.kind].margin_bytes
            for placement, old in zip(placements, before, strict=True)
        )

    def worked(self, devices: Iterable[Device]) -> None:
        for device in devices:
            self._failures[device.uuid] = 0

    def respond(self, replica: ReplicaHandle, fault: Fault, culprit: str | None) -> str:
        """Changes what the next start does, and says so."""
        if fault.kind == "link":
            return self._reroute(replica, fault)
        if fault.kind == "attention":
            if self.placer.constraints.engine == "tuned" or (self.placer.constraints.tensor or 1) > 1:
                raise BadInput(
                    f"this model cannot take the tuned path: {fault.message}. Leave out --engine and --tensor."
                )
            self.placer.constraints = replace(self.placer.constraints, engine="generate")
            return f"{fault.message}; running it through `generate` instead"
        if fault.kind == "memory":
            self._oom_backoff.update(device.uuid for device in replica.devices)
            return f"out of memory ({culprit or fault.message}); planning again with a smaller batch"
        if fault.kind == "neighbour":
            return f"{fault.message} while the model was loading; planning again"
        return f"{fault.message}; replacing it"

    def _reroute(self, replica: ReplicaHandle, fault: Fault) -> str:
        """Move on to the next slower route between devices."""
        assignment = replica.assignment
        if assignment.route == "host":
            raise GpuplanError(f"{replica.label}: {fault.message}, even through host memory. Run `gpuplan doctor`.")
        if assignment.route == "direct" and assignment.uses_nccl and self.route != "host":
            self.route = "nccl_without_p2p"
            return f"{fault.message}; trying again with NCCL_P2P_DISABLE=1"
        self.route = "host"
        self.placer.links_through_host = True
        return f"{fault.message}; routing through host memory instead"

    def failed(self, replica: ReplicaHandle, fault: Fault, lone_row: int | None, others_run: bool) -> Device | None:
        """The device that this failure gets dropped, if any. Raises if there is nowhere left to run."""
        self._failures.update(device.uuid for device in replica.devices)
        if (failures := self.failures(replica.devices)) < FAILURES_TO_DROP:
            return None
        # Of a split replica's cards, suspicion falls on the one whose process went first.
        suspect = replica.devices[next(iter(replica.closed or replica.faults), 0)]
        if others_run or self.placer.could_ever_fit(self.dropped | {suspect.uuid}):
            self._dropped[suspect.uuid] = lone_row
            self.worked(replica.devices)
            return suspect
        cannot_start = bool(replica.faults) and not replica.ready
        if cannot_start or failures >= FAILURES_TO_GIVE_UP:
            raise GpuplanError(
                f"{replica.label} failed {failures} times in a row, and no other device can take over: {fault.message}"
            )
        return None

    def convict(self, row: int) -> bool:
        """The row has stopped another device too, so those dropped over it are taken back. True if any is."""
        before = len(self._dropped)
        self._dropped = {uuid: lone_row for uuid, lone_row in self._dropped.items() if lone_row != row}
        return len(self._dropped) < before
