"""Events: what the supervisor sends to its client and to viewers. Run records store them, field by field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpuplan.job.output.answers import Likeness
from gpuplan.launcher.ipc.report import Report, ScoreSummary
from gpuplan.planner.plan import Plan

PROGRESS_SECONDS = 0.5  # between two reports of progress
SHOWN_ROWS = 4  # of the latest answers, in each

WorkerState = Literal["loading", "working", "idle"]
RecoveryKind = Literal[
    "budget_raised",
    "out_of_memory",
    "regrown",
    "neighbour",
    "gave_way",
    "waiting",
    "replanned",
    "grown",
    "worker_died",
    "worker_hung",
    "path_dropped",
    "row_isolated",
    "device_dropped",
    "link",
    "generate_path",
    "engine_changed",
    "dtype_widened",
    "journal_repaired",
    "node_joined",
    "node_lost",
]


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Waiting:
    """The job does not fit yet, and has begun to wait for memory."""

    text: str


@dataclass(frozen=True)
class Planned:
    plan: Plan


@dataclass(frozen=True)
class Downloading:
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Recovery:
    """Something went wrong or changed, and the run has dealt with it. It goes into the report."""

    kind: RecoveryKind
    text: str
    devices: tuple[int, ...] = ()


@dataclass(frozen=True)
class WorkerStatus:
    label: str
    state: WorkerState
    loaded_bytes: int
    load_bytes: int
    sequences: int
    most_sequences: int  # `max_num_seqs`, by the name that run records store
    kv_share: float
    predicted_peak_bytes: int
    measured_peak_bytes: int
    pids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Answered:
    row: int  # counted from 1
    prompt: str
    answer: str | None
    error: str | None


@dataclass(frozen=True)
class Progress:
    rows_done: int
    rows: int
    rows_failed: int
    tokens_per_second: float
    seconds_left: float | None
    workers: tuple[WorkerStatus, ...]
    latest: tuple[Answered, ...] = ()  # a few of the answers, and of the failures, since the last such event
    paused: bool = False
    scoring: bool = False  # the answers are done, and this is about the metrics
    serving: bool = False  # the rows are a server's prompts: those answered, and those asked so far
    asleep: bool = False  # a server has unloaded its model, until the next request
    scores: dict[str, ScoreSummary] = field(default_factory=dict)  # by column, of the answers that this step has had


@dataclass(frozen=True)
class SessionReady:
    """A loaded model takes calls from now on."""


@dataclass(frozen=True)
class Detached:
    pid: int
    log: str


@dataclass(frozen=True)
class Finished:
    """The last event of a job that got as far as its rows."""

    report: Report
    # For a caller that wants the rows back: which input columns are kept, and the new ones.
    kept: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    rows: list[tuple[object, ...]] = field(default_factory=list)
    chosen: Sequence[int] = ()  # each row's index in the input
    results: dict[str, Likeness] = field(default_factory=dict)  # the columns that are answers, and how two compare


@dataclass(frozen=True)
class Benched:
    """The last event of a benchmark."""

    report: dict[str, Any]


@dataclass(frozen=True)
class Failed:
    message: str
    exit_status: int


Event = (
    Notice
    | Waiting
    | Planned
    | Downloading
    | Recovery
    | Progress
    | SessionReady
    | Detached
    | Finished
    | Benched
    | Failed
)
Emit = Callable[[Event], None]


def log_line(event: object) -> str | None:
    """An event's line in the run's log, if it has one."""
    match event:
        case Notice(text, warning=True):
            return f"warning: {text}"
        case Notice(text) | Waiting(text):
            return text
        case Recovery(kind, text):
            return f"recovery ({kind}): {text}"
        case Planned(plan):
            return f"plan: {plan.layout}, {plan.precision}, batch {plan.batch.sequences}, {plan.backend.name} path"
        case Progress():
            return f"{event.rows_done} of {event.rows} rows, {event.tokens_per_second:.0f} tokens/s"
        case Finished(report):
            return "ended: {rows} rows, {rows_failed} failed, {rows_not_reached} not reached".format(**report)
        case Failed(message):
            return f"error: {message}"
    return None
