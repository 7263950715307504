"""Lend a loaded model's pool to a run over a table, which would otherwise load the model again."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.launcher.frontend.deployments import DeploymentSpec
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, WorkerStatus
from gpuplan.launcher.pool.executor import Executor, Launch
from gpuplan.launcher.pool.interface import Demand, WorkerPool
from gpuplan.launcher.request import Partial, Request, Result
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.plan import Plan


class LentPool:
    """A pool that outlives its borrower: closing it only drops the borrower's requests.

    Requests get new ids on their way in. Every run counts its own from 0, and a dropped request may yet be answered.
    """

    def __init__(self, pool: WorkerPool, ids: Iterator[int], on_poll: Callable[[], None]) -> None:
        self.plan = pool.plan
        self.peaks = pool.peaks
        self._pool = pool
        self._ids = ids
        self._on_poll = on_poll
        self._borrowers_ids: dict[int, int] = {}  # by the pool's

    @property
    def ready(self) -> bool:
        return self._pool.ready

    @property
    def new_tokens(self) -> int:
        return self._pool.new_tokens

    def room(self) -> int:
        return self._pool.room()

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return self._pool.statuses()

    def set_demand(self, demand: Demand) -> None:
        self._pool.set_demand(replace(demand, rows_left=None, is_last=False))  # a new plan must suit later calls too

    def submit(self, requests: Iterable[Request]) -> None:
        renumbered = []
        for request in requests:
            renumbered.append(replace(request, id=next(self._ids)))
            self._borrowers_ids[renumbered[-1].id] = request.id
        self._pool.submit(renumbered)

    def abort(self, ids: Collection[int]) -> None:
        self._pool.abort({own for own, theirs in self._borrowers_ids.items() if theirs in ids})
        self._borrowers_ids = {own: theirs for own, theirs in self._borrowers_ids.items() if theirs not in ids}

    def poll(self, timeout_seconds: float) -> list[Partial | Result]:
        outputs = [output for output in self._pool.poll(timeout_seconds) if output.id in self._borrowers_ids]
        self._on_poll()
        return [replace(output, id=self._borrowers_ids.pop(output.id)) for output in outputs]  # a table never streams

    def close(self) -> list[Partial | Result]:
        self.abort(set(self._borrowers_ids.values()))
        return []


@dataclass
class _LentLaunch:
    plan: Plan
    pool: LentPool

    def start(self, config: PoolConfig, emit: Emit) -> LentPool:
        return self.pool

    def plan_instead(self, deployment: DeploymentSpec) -> None:
        """The model stays as it was loaded."""


class LendingExecutor:
    """Runs the loaded model's tasks on its pool. Any other model, such as a metric's encoder, is loaded beside it."""

    def __init__(self, executor: Executor, loaded: DeploymentSpec, pool: LentPool) -> None:
        self.driver = executor.driver
        self._executor = executor
        self._loaded = loaded
        self._pool = pool

    def preview(self, deployment: DeploymentSpec) -> Plan | None:
        return self._pool.plan if self._is_loaded(deployment) else self._executor.preview(deployment)

    def prepare(self, deployment: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> Launch:
        if not self._is_loaded(deployment):
            return self._executor.prepare(deployment, wait, emit, why)
        shape, precision = self._loaded.shape, self._pool.plan.precision
        if deployment.shape.reads_images and not shape.reads_images:
            raise BadInput("the model was loaded for text alone. Pass `images=` with the column's name to `load`.")
        wanted = deployment.overrides.applied_to(deployment.constraints)
        is_as_quantized = shape.stored_quantization or wanted.quantize in ("auto", precision.method or "never")
        if wanted.dtype not in ("auto", precision.dtype) or not is_as_quantized:
            cure = why.replace("--fresh", "fresh=True") or "Load it again with the job's `dtype` and `quantize`."
            raise BadInput(f"the model is loaded in {precision}, and the job needs another precision. {cure}")
        return _LentLaunch(self._pool.plan, self._pool)

    def _is_loaded(self, deployment: DeploymentSpec) -> bool:
        return _identity(deployment) == _identity(self._loaded)


def _identity(deployment: DeploymentSpec) -> tuple[object, ...]:
    """What tells one load of a model from another, but for its precision."""
    shape = deployment.shape
    return folders_of(deployment.checkpoint), shape.output, shape.cut_layers


def folders_of(checkpoint: Checkpoint) -> list[Path]:
    return [one.folder.resolve() for one in (checkpoint, checkpoint.adapter) if one]
