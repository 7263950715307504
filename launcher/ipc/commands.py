"""Commands: what a client asks the supervisor to do."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuplan.job.spec.job import Job
from gpuplan.job.table import ReadOptions
from gpuplan.planner.plan import Constraints

SHARDS = "shards"  # in a run's folder


@dataclass(frozen=True)
class PoolConfig:
    """How a pool behaves while it runs."""

    wait: bool = False
    grow: bool = False
    hang_seconds: float = 180.0
    heeds_others: bool = True  # it answers asks, and keeps its place in the queue. Not on cards that were granted
    give_way: bool = False  # it gives up even its last replica
    idle_seconds: float | None = None  # with no request, after which it unloads the model


DEFAULT_POOL = PoolConfig()
FIXED_POOL = PoolConfig(heeds_others=False)  # for measurements


@dataclass(frozen=True)
class Hooks:
    """What comes before a run or a server, and after it."""

    after: str | None = None  # the id of a run that must end first
    notify_url: str | None = field(default=None, repr=False)  # it holds a token


@dataclass(frozen=True)
class InMemoryTable:
    """A table that the client holds in memory."""

    columns: tuple[str, ...]
    rows: list[tuple[object, ...]]


class ShardNumber(NamedTuple):
    """`--shard I/N`."""

    number: int  # from 0
    total: int


@dataclass(frozen=True)
class Data:
    source: str | tuple[str, ...] | InMemoryTable  # each path may be a glob or a folder
    options: ReadOptions = field(default_factory=ReadOptions)
    limit: int | None = None
    folder: Path = Path()  # where the image paths of a table in memory start
    sample: int | None = None
    shard: ShardNumber | None = None


@dataclass(frozen=True)
class RunConfig:
    """`gpuplan run`."""

    job: Job
    data: Data
    constraints: Constraints
    folder: Path  # for the journal and the log
    output: Path | None
    _: KW_ONLY
    pool_config: PoolConfig = DEFAULT_POOL
    hooks: Hooks = Hooks()
    report: Path | None = None
    job_file: Path | None = None  # its words reach the report, and may reach the output
    fresh: bool = False
    overwrite: bool = False
    formula_guard: bool = True
    detach: bool = False
    return_rows: bool = False
    ray: str | None = None  # a cluster's address, or "local"


@dataclass(frozen=True)
class SessionConfig:
    """Keep a model loaded, and answer calls until the client leaves."""

    job: Job
    constraints: Constraints
    pool_config: PoolConfig = DEFAULT_POOL
    input_tokens: int | None = None


@dataclass(frozen=True)
class ServerLimits:
    """What a server lets in."""

    api_key: str | None = field(default=None, repr=False)
    input_tokens: int | None = None  # None: each protocol's default
    queue: int = 1024  # prompts that may wait, beyond those that the plan runs at once
    bloom_texts: int = 4
    bloom_new_tokens: int = 100
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    images: bool | None = None  # None: if the model takes them on the native engine
    no_auth: bool = False  # with no key, other users may call it too


@dataclass(frozen=True)
class ServeConfig:
    """`gpuplan serve`."""

    job: Job
    constraints: Constraints
    folder: Path  # for the log
    url: str
    listener: int  # a socket that listens already, and that the supervisor inherits
    tunnel: str | None = None  # the command that reaches it from elsewhere
    server_limits: ServerLimits = ServerLimits()
    pool_config: PoolConfig = DEFAULT_POOL
    hooks: Hooks = Hooks()
    detach: bool = False


@dataclass(frozen=True)
class BenchConfig:
    """`gpuplan bench`."""

    job: Job
    constraints: Constraints
    input_tokens: int
    cycles: int


Command = RunConfig | SessionConfig | ServeConfig | BenchConfig


@dataclass(frozen=True)
class GenerateCall:
    id: int
    job: Job  # the session's, with this call's settings
    prompts: tuple[str, ...]


@dataclass(frozen=True)
class TableCall:
    """Run a table on the session's model. It ends as any run does, with `Finished` or `Failed`."""

    id: int
    config: RunConfig


@dataclass(frozen=True)
class AbortCall:
    id: int


@dataclass(frozen=True)
class CallResult:
    id: int
    answers: tuple[object, ...]  # text, or the fields by name
    errors: tuple[str | None, ...]


Call = GenerateCall | TableCall | AbortCall
# A command comes first. A string is a viewer's action, such as "pause".
FromClient = Command | Call | str


def source_of(paths: Sequence[str]) -> str | tuple[str, ...]:
    return paths[0] if len(paths) == 1 else tuple(paths)


def file_of(job: object) -> Path | None:
    """The job's file, if it was given as one."""
    return Path(job).absolute() if isinstance(job, str | os.PathLike) and os.path.isfile(job) else None


def folder_for(output: Path, shard: ShardNumber | None = None) -> Path:
    """The folder of an output's run, or of one of its shards."""
    folder = output.parent / f"{output.name}.gpuplan"
    return folder / SHARDS / f"{shard.number}-of-{shard.total}" if shard else folder
