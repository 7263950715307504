"""What a pool learns from its faults: how to start the next replica, and when to give a device up."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.ipc.events import RecoveryKind
from gpuplan.launcher.ipc.messages import Assignment, Fault, Route
from gpuplan.planner.backends import NATIVE
from gpuplan.planner.cost.sizing import SIZING
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Constraints, Placement

FAILURES_TO_DROP = 3  # in a row, with no row finished in between
FAILURES_TO_GIVE_UP = 8  # the same, on the last devices that can hold the model: time to find a few poison rows


@dataclass(frozen=True)
class Response:
    """What is done about a fault."""

    kind: RecoveryKind
    text: str
    blames: bool = False  # the fault counts against the replica's rows and devices
    # What later plans must know.
    generate_because: str | None = None
    links_through_host: bool = False


class RecoveryPolicy:
    """Counts faults by device, and decides. It starts no process and changes nothing outside itself."""

    def __init__(self, constraints: Constraints) -> None:
        self.constraints = constraints
        self.route: Route = "direct"
        # All by UUID.
        self._failures: Counter[str] = Counter()
        self._oom_backoff: Counter[str] = Counter()
        self._raised: set[str] = set()  # the planned budget has proved too small there
        self._dropped: dict[str, int | None] = {}  # with the row that ran alone at the last failure

    @property
    def dropped(self) -> set[str]:
        return set(self._dropped)

    def failures(self, devices: Iterable[Device]) -> int:
        return max(self._failures[device.uuid] for device in devices)

    def oom_backoff(self, devices: Iterable[Device]) -> int:
        """How many times the next replica on these devices halves its planned batch."""
        return max(self._oom_backoff[device.uuid] for device in devices)

    def budget_bytes(self, placement: Placement) -> int:
        """What the next worker on this device is held to: the plan's figure, or all on offer once that has failed."""
        if placement.device.uuid in self._raised:
            return self.constraints.offered_bytes(placement.device)
        return placement.footprint.budget_bytes

    def raise_budgets(self, assignment: Assignment) -> bool:
        """Let later workers on these devices use all that is on offer. True if that is more than before."""
        placements = assignment.replica.placements
        before = list(map(self.budget_bytes, placements))
        self._raised.update(placement.device.uuid for placement in placements)
        if assignment.backend.manages_memory:  # it keeps to its own sizes, and has no budget
            return False
        return any(
            self.budget_bytes(placement) > old + SIZING[placement.device.kind].margin_bytes
            for placement, old in zip(placements, before, strict=True)
        )

    def respond(self, assignment: Assignment, fault: Fault, culprit: str | None) -> Response:
        """Decide how the next start differs. `culprit` names a neighbour. Raises if nothing is left to try."""
        match fault.kind:
            case "memory":
                return self._after_out_of_memory(assignment, culprit or fault.message)
            case "link":
                return self._reroute(assignment, fault)
            case "attention":
                return self._fall_back(fault)
            case "neighbour":
                return Response("replanned", f"{fault.message} while the model was loading; planning again")
            case "hang" | "suspended":
                return Response("worker_hung", f"{fault.message}; replacing it", blames=True)
        return Response("worker_died", f"{fault.message}; replacing it", blames=True)

    def succeeded(self, devices: Iterable[Device]) -> None:
        for device in devices:
            self._failures[device.uuid] = 0

    def count_failure(self, devices: Iterable[Device]) -> bool:
        """Count one against each device. True once one of them should be dropped."""
        devices = list(devices)
        self._failures.update(device.uuid for device in devices)
        return self.failures(devices) >= FAILURES_TO_DROP

    def hopeless(self, devices: Iterable[Device]) -> bool:
        """True once devices that cannot be dropped have failed too often to try again."""
        return self.failures(devices) >= FAILURES_TO_GIVE_UP

    def drop(self, suspect: Device, replica_devices: Iterable[Device], lone_row: int | None) -> None:
        """Stop using `suspect`, and clear the record of the devices that failed with it."""
        self._dropped[suspect.uuid] = lone_row
        self.succeeded(replica_devices)

    def restore_devices_dropped_over(self, row: int) -> bool:
        """Take back the devices that were dropped while this poison row ran alone. True if there are any."""
        before = len(self._dropped)
        self._dropped = {uuid: lone_row for uuid, lone_row in self._dropped.items() if lone_row != row}
        return len(self._dropped) < before

    def _after_out_of_memory(self, assignment: Assignment, cause: str) -> Response:
        if self.raise_budgets(assignment):  # the plan is to blame, not the rows or the devices
            return Response("budget_raised", f"out of memory ({cause}); starting again with all that is on offer")
        self._oom_backoff.update(device.uuid for device in assignment.replica.devices)
        return Response("out_of_memory", f"out of memory ({cause}); planning again with a smaller batch", blames=True)

    def _reroute(self, assignment: Assignment, fault: Fault) -> Response:
        """Move on to the next slower route between devices."""
        if assignment.route == "host":
            label = assignment.replica.label
            raise GpuplanError(f"{label}: {fault.message}, even through host memory. Run `gpuplan doctor`.")
        if assignment.route == "direct" and assignment.uses_nccl and self.route != "host":
            self.route = "nccl_without_p2p"
            return Response("link", f"{fault.message}; trying again with NCCL_P2P_DISABLE=1")
        self.route = "host"
        return Response("link", f"{fault.message}; routing through host memory instead", links_through_host=True)

    def _fall_back(self, fault: Fault) -> Response:
        """Leave the native engine for `generate`, unless the user's flags need it."""
        if self.constraints.engine == NATIVE.name or (self.constraints.tensor or 1) > 1:
            raise BadInput(
                f"the native engine cannot run this model: {fault.message}. Leave out --engine and --tensor."
            )
        text = f"{fault.message}; running it through `generate` instead"
        return Response("generate_path", text, generate_because=fault.message)
