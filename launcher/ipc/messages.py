"""What the supervisor and its workers say to each other. No message holds a tensor."""

from dataclasses import dataclass, field
from typing import Literal

from gpuplan.launcher.request import Partial, Request, Result, WholeRequest
from gpuplan.planner.backends import Backend
from gpuplan.planner.cost.step_log import StepTotals
from gpuplan.planner.fast_paths import usable_paths
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import ModelShape, Precision
from gpuplan.planner.plan import BatchLimits, Constraints, Placement, Replica, Workload

# How tensors cross between a replica's devices. A failed link test moves a pool on to the next.
Route = Literal["direct", "nccl_without_p2p", "host"]
FaultKind = Literal[
    "memory",
    "link",
    "attention",  # the native engine cannot run the model
    "precision",  # an encoder has failed its trial of float16
    "kernel",  # a CUDA error, an abort, a segmentation fault, or an error in a fast path's code
    "hang",
    "suspended",  # from outside
    "crash",  # any other error, or a signal from outside
    "neighbour",
    "fatal",
]


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """All that a replica's processes need to start."""

    checkpoint: Checkpoint
    shape: ModelShape
    precision: Precision
    backend: Backend
    workload: Workload
    replica: Replica
    budgets_bytes: tuple[int, ...]  # for each of the replica's devices
    folder: str  # private to this start: the rendezvous file, the layers that accelerate offloads
    host_copy: str = ""  # the file in which the pool's replicas keep the weights that they stream
    sample: tuple[WholeRequest, ...] = ()  # of the job's own rows, for a precision that is on trial
    route: Route = "direct"
    oom_backoff: int = 0  # of the batch, after running out of memory
    link_seconds: float = 60.0  # for the test of the links
    heeds_asks: bool = True  # a budget that is lifted leaves what is kept for askers
    # What the worker may take should its budget prove too small, and the fast paths that it must do without.
    constraints: Constraints = field(default_factory=Constraints)

    @property
    def ranks(self) -> int:
        """How many workers the launcher starts: one for each device, or one for them all."""
        return len(self.replica.placements) if self.backend.process_per_device else 1

    @property
    def uses_nccl(self) -> bool:
        """True if the ranks are on cards of their own. NCCL refuses two ranks on one card."""
        cards = {device.uuid for device in self.replica.devices if device.kind == "cuda"}
        return self.ranks > 1 and len(cards) == self.ranks

    @property
    def fast_paths(self) -> frozenset[str]:
        """The paths that its workers may try."""
        usable = (usable_paths(device, self.precision, self.constraints.without) for device in self.replica.devices)
        return frozenset.intersection(*usable)

    def placements(self, rank: int) -> tuple[Placement, ...]:
        return self.replica.placements[rank : rank + 1] if self.ranks > 1 else self.replica.placements

    @property
    def driver(self) -> int:
        """The rank that schedules and samples: the first of the last stage, where the logits are."""
        if self.ranks == 1:  # vLLM starts its own tensor ranks
            return 0
        return self.ranks - self.replica.tensor


@dataclass(frozen=True)
class Work:
    requests: tuple[Request, ...]


@dataclass(frozen=True)
class Cancel:
    ids: frozenset[int]


@dataclass(frozen=True)
class Rebatch:
    batch: BatchLimits


@dataclass(frozen=True)
class Rebudget:
    """Free the KV cache, and go on within new budgets. The driver rank passes it on, and every rank answers."""

    batch: BatchLimits
    budgets_bytes: tuple[int, ...]  # for each of the replica's devices


@dataclass(frozen=True)
class Rebudgeted:
    """This rank now keeps to its new budget."""


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Loaded:
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Trying:
    """A worker is about to run this fast path's trial, or with None has come through it."""

    path: str | None


@dataclass(frozen=True)
class FastPathStatus:
    """What became of a path that only some devices can take."""

    name: str
    used: bool
    detail: str


@dataclass(frozen=True)
class UnusedTensors:
    """The checkpoint has tensors for which the model has no parameters."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Unpinned:
    """The driver has refused to pin this much of the weights in host memory."""

    n_bytes: int


@dataclass(frozen=True)
class IdleAdapter:
    """The adapter changes nothing in this rank's part of the model."""


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Credit:
    """Answered by one `Work`, when there is any."""

    requests: int


@dataclass(frozen=True)
class Done:
    results: tuple[Result, ...]


@dataclass(frozen=True)
class Streamed:
    partials: tuple[Partial, ...]


@dataclass(frozen=True)
class Heartbeat:
    """A sign of life, from the loop that does the work."""

    peak_bytes: tuple[int, ...]  # on each of this process's devices
    new_tokens: int = 0  # since it started
    sequences: int = 0
    max_num_seqs: int = 0
    kv_share: float = 0.0
    reserved_bytes: tuple[int, ...] = ()  # what torch's CUDA allocator holds now, on each of those devices
    held_bytes: tuple[int, ...] = ()  # all that the worker holds now, on each
    steps: tuple[StepTotals, ...] = ()  # since it was ready


@dataclass(frozen=True)
class Resized:
    before: int  # sequences
    after: int
    cause: str | None  # None: it grew back


@dataclass(frozen=True)
class BudgetRaised:
    """A worker ran out of memory within its planned budget, and may now use what is on offer."""

    before_bytes: int  # over all of its devices
    after_bytes: int


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    exit_status: int = 1
    trial: str | None = None  # the fast path that the worker was trying


ToWorker = Assignment | Work | Cancel | Rebatch | Rebudget | Stop
FromWorker = (
    Loaded
    | Trying
    | FastPathStatus
    | UnusedTensors
    | Unpinned
    | IdleAdapter
    | Ready
    | Credit
    | Done
    | Streamed
    | Heartbeat
    | Resized
    | BudgetRaised
    | Rebudgeted
    | Fault
)
