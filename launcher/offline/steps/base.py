"""A job is a list of steps. Each reads columns that the input or an earlier step gives, and journals its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.ipc.events import Emit
from gpuplan.launcher.ipc.report import Report
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.offline.storage.shards import Agreements
from gpuplan.launcher.pool.executor import Executor
from gpuplan.launcher.signals import RunControl
from gpuplan.planner.model.files.checkpoint import Checkpoint

Fingerprinter = Callable[[Checkpoint, str | None], str]  # as `fingerprint`


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What all the steps of a run share."""

    config: RunConfig
    row_store: RowStore
    journal: Journal
    executor: Executor
    control: RunControl
    emit: Emit
    on_launch: Callable[[], None]  # to call once no bad input or refusal is left to report; `--detach` then returns
    fingerprint_of: Fingerprinter
    on_answering: Callable[[], None]  # to call once a step's keys and its section of the journal are settled
    drawn_seed: int  # for a journal that has none yet
    shard: Agreements | None  # with the other shards, if this run is one


class StartAgain(Exception):
    """A model's precision has changed, so the steps must be run again from the first."""


class ShardsDiffer(Exception):
    """Another shard has pinned another commit, precision or engine first, so the steps must be made again."""


class ModelThinks(Exception):
    """A model has begun to think unannounced. Its tasks need a budget and a column, so the steps must be made again."""

    def __init__(self, model: str) -> None:
        self.model = model


class JobStep(ABC):
    """Making a step checks all that can be checked early, so that a job does not fail after hours of earlier steps."""

    @abstractmethod
    def run(self) -> None:
        """Journal the results that are missing. It returns early if the run is told to stop."""

    def reset(self) -> None:  # noqa: B027
        """Forget what it has taken from earlier steps, which are to be run again."""

    def add_to_report(self, report: Report) -> None:  # noqa: B027
        """Fill in the step's own fields."""

    @property
    def waiting_to_begin(self) -> bool:
        """True while it has rows to answer and has started no worker. A stop then leaves the old output alone."""
        return False

    @property
    def has_new_answers(self) -> bool:
        """True if it has journalled answers that are worth writing out, even though the run has failed."""
        return False
