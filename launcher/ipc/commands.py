"""What a client asks the supervisor to do."""

from dataclasses import dataclass, field
from pathlib import Path

from gpuplan.job.spec import Job
from gpuplan.job.table import ReadOptions
from gpuplan.planner.plan import Limits


@dataclass(frozen=True)
class Conduct:
    """How a pool behaves while it runs."""

    wait: bool = False
    grow: bool = False
    hang_seconds: float = 180.0


@dataclass(frozen=True)
class Rows:
    """A table that the client holds in memory."""

    columns: tuple[str, ...]
    rows: list[tuple[object, ...]]


@dataclass(frozen=True)
class Data:
    source: str | Rows
    options: ReadOptions = field(default_factory=ReadOptions)
    limit: int | None = None


@dataclass(frozen=True)
class RunOrder:
    job: Job
    data: Data
    limits: Limits
    folder: Path  # for the journal and the log
    output: Path | None
    conduct: Conduct = Conduct()
    report: Path | None = None
    fresh: bool = False
    overwrite: bool = False
    detach: bool = False
    return_rows: bool = False
    ray: str | None = None  # a cluster's address, or "local"


@dataclass(frozen=True)
class SessionOrder:
    """Keep a model loaded, and answer `Ask`s until the client leaves."""

    job: Job
    limits: Limits
    conduct: Conduct = Conduct()
    input_tokens: int | None = None


@dataclass(frozen=True)
class Door:
    """What a server lets in."""

    api_key: str | None = field(default=None, repr=False)
    input_tokens: int | None = None  # None: each protocol's default
    queue: int = 1024  # prompts that may wait, beyond those that the plan runs at once
    bloom_texts: int = 4
    bloom_new_tokens: int = 100


@dataclass(frozen=True)
class ServeOrder:
    job: Job
    limits: Limits
    folder: Path  # for the log
    url: str
    listener: int  # a socket that listens already, and that the supervisor inherits
    tunnel: str | None = None  # the command that reaches it from elsewhere
    door: Door = Door()
    conduct: Conduct = Conduct()
    detach: bool = False


@dataclass(frozen=True)
class BenchOrder:
    job: Job
    limits: Limits
    input_tokens: int
    cycles: int


Order = RunOrder | SessionOrder | ServeOrder | BenchOrder


@dataclass(frozen=True)
class Ask:
    id: int
    job: Job  # the session's, with this call's settings
    prompts: tuple[str, ...]


@dataclass(frozen=True)
class Withdraw:
    id: int


@dataclass(frozen=True)
class Reply:
    id: int
    answers: tuple[object, ...]  # text, or the fields by name
    errors: tuple[str | None, ...]


def folder_for(output: Path) -> Path:
    return output.parent / f"{output.name}.gpuplan"
