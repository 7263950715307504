"""Where a model runs. Every command starts one the same way: plan, fetch the weights, start workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from gpuplan.launcher.frontend.download import fetch_weights, require_packages
from gpuplan.launcher.frontend.workload import with_vllm_hint
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Planned, WorkerStatus
from gpuplan.launcher.pool.placement import Look, Placer, live_hardware
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.request import Request, Result
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Placement, Plan, Workload
from gpuplan.planner.planner import make_plan


@dataclass(frozen=True)
class DeploymentSpec:
    checkpoint: Checkpoint
    shape: ModelShape
    workload: Workload
    constraints: Constraints


class WorkerPool(Protocol):
    """What a table's run uses of a `Pool`. A cluster's nodes together offer the same."""

    plan: Plan
    paused: bool
    rows_left: int | None
    peaks: dict[str, tuple[Placement, int]]

    @property
    def ready(self) -> bool: ...

    @property
    def new_tokens(self) -> int: ...

    def room(self) -> int: ...

    def statuses(self) -> tuple[WorkerStatus, ...]: ...

    def submit(self, requests: Iterable[Request]) -> None: ...

    def poll(self, timeout_seconds: float) -> list[Result]: ...

    def close(self) -> list[Result]: ...


class Launch(Protocol):
    """A plan that fits, before any worker has started."""

    plan: Plan

    def start(self, pool_config: PoolConfig, emit: Emit) -> WorkerPool: ...

    def would_fit(self, constraints: Constraints) -> bool:
        """On the devices as they were before the start."""


class Executor(Protocol):
    def prepare(self, need: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> Launch:
        """`why` is added to a refusal, or to the notice of a wait."""


@dataclass
class LocalLaunch:
    need: DeploymentSpec
    plan: Plan
    placer: Placer
    hardware: Hardware

    def start(self, pool_config: PoolConfig, emit: Emit) -> Pool:
        return Pool(self.need.checkpoint, self.plan, self.placer, pool_config, emit)

    def would_fit(self, constraints: Constraints) -> bool:
        return make_plan(self.need.shape, self.hardware, self.plan.workload, constraints).fits


class LocalExecutor:
    """This machine."""

    def __init__(self, look: Look) -> None:
        self.look = look
        self._notes = list(look().notes)

    @classmethod
    def live(cls, constraints: Constraints) -> "LocalExecutor":
        return cls(partial(live_hardware, constraints))

    def prepare(self, need: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> LocalLaunch:
        while self._notes:
            emit(Notice(self._notes.pop(0)))
        placer = Placer(need.shape, need.workload, need.constraints, self.look, emit)
        try:
            plan = placer.first(wait, why)
            require_packages(plan, need.checkpoint)
            emit(Planned(with_vllm_hint(plan, need.checkpoint)))
            if fetch_weights(need.checkpoint, emit):  # memory may have changed meanwhile
                before, plan = plan, placer.first(wait=True)
                if (plan.layout, plan.batch) != (before.layout, before.batch):
                    emit(Planned(plan))
        except BaseException:
            placer.reservations.release()
            raise
        return LocalLaunch(need, plan, placer, placer.now())
