"""Where a model runs. Every command starts one the same way: plan, fetch the weights, start workers."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from gpuplan.launcher.frontend.deployments import DeploymentSpec
from gpuplan.launcher.frontend.download import fetch_weights, require_packages
from gpuplan.launcher.ipc.commands import DEFAULT_POOL, PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Planned
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.pool.placement.live_hardware import live_hardware
from gpuplan.launcher.pool.placement.placer import Placer, TakeSnapshot
from gpuplan.launcher.pool.pool import Pool
from gpuplan.launcher.pool.standby import Standby
from gpuplan.planner.backends import BACKENDS
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Constraints, Plan


class Launch(Protocol):
    """A plan that fits, before any worker has started."""

    plan: Plan

    def start(self, config: PoolConfig, emit: Emit) -> WorkerPool: ...

    def plan_instead(self, deployment: DeploymentSpec) -> Plan | None:
        """That one's plan, on the devices as they were before the start. None if it would not fit."""


class Executor(Protocol):
    """This machine, or a Ray cluster."""

    driver: str | None  # the NVIDIA driver's version, where that is known

    def prepare(self, deployment: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> Launch:
        """Plan, or with `wait` wait until a plan fits. `why` is added to a refusal, or to the notice of a wait."""

    def preview(self, deployment: DeploymentSpec) -> Plan | None:
        """The plan as things are now, with nothing reserved. None where that cannot be told."""


@dataclass
class LocalLaunch:
    deployment: DeploymentSpec
    plan: Plan
    placer: Placer
    hardware: Hardware
    standby: Standby

    def start(self, config: PoolConfig, emit: Emit) -> Pool:
        return Pool(
            self.deployment.checkpoint, self.plan, self.placer, config, emit, self.standby, self.deployment.sample
        )

    def plan_instead(self, deployment: DeploymentSpec) -> Plan | None:
        plan = deployment.plan_on(self.hardware)
        return plan if plan.fits else None


class LocalExecutor:
    """This machine."""

    def __init__(self, take_snapshot: TakeSnapshot, config: PoolConfig = DEFAULT_POOL) -> None:
        self._config = config
        self._has_begun = False
        self.take_snapshot = take_snapshot
        hardware = take_snapshot()
        self.driver = hardware.driver
        self._unsaid_notes = list(hardware.notes)
        self.standby = Standby()

    @classmethod
    def live(
        cls, constraints: Constraints, config: PoolConfig = DEFAULT_POOL, needs_worker: bool = True
    ) -> "LocalExecutor":
        """If the first replica is likely to be one process, that is started now."""
        executor = cls(partial(live_hardware, constraints), config)
        spawns_workers = constraints.engine != "auto" and BACKENDS[constraints.engine].spawns_workers
        is_split = (constraints.pipeline or 1) * (constraints.tensor or 1) > 1
        if needs_worker and not spawns_workers and not is_split:
            executor.standby.start()
        return executor

    def preview(self, deployment: DeploymentSpec) -> Plan:
        return deployment.plan_on(self.take_snapshot())

    def prepare(self, deployment: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> LocalLaunch:
        while self._unsaid_notes:
            emit(Notice(self._unsaid_notes.pop(0)))
        checkpoint = deployment.checkpoint
        placer = Placer(
            shape=deployment.shape,
            workload=deployment.workload,
            constraints=deployment.constraints,
            take_snapshot=self.take_snapshot,
            emit=emit,
            overrides=deployment.overrides,
            config=self._config,
            has_begun=self._has_begun,
        )
        try:
            plan = placer.first(wait, why)
            require_packages(plan)
            emit(Planned(plan))
            if fetch_weights(checkpoint, emit):  # free memory may have changed meanwhile
                shown = plan
                plan = placer.first(wait=True)
                if (plan.layout, plan.batch) != (shown.layout, shown.batch):
                    emit(Planned(plan))
        except BaseException:
            placer.reservations.release()
            raise
        self._has_begun = True
        return LocalLaunch(deployment, plan, placer, placer.hardware(), self.standby)
