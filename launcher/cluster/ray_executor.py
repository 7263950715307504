"""A cluster's first plan: a snapshot of each node, one precision for all, and each node's own layout in it."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ray.autoscaler.sdk import request_resources

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.cluster.membership import Member, Membership, cause
from gpuplan.launcher.cluster.ray_pool import RayPool
from gpuplan.launcher.frontend.deployments import DeploymentSpec
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Planned, Waiting
from gpuplan.launcher.pool.placement.placer import SNAPSHOT_SECONDS, with_precision
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Constraints, Plan, Replica

SETTLE_SECONDS = 10  # Ray's count of what is free lags, as after an earlier step of this run
NOTHING_FREE = "Ray has no free GPU or core to grant. `ray status` shows who holds them."


@dataclass
class RayLaunch:
    membership: Membership
    deployment: DeploymentSpec
    plan: Plan
    machines: list[Hardware]

    def start(self, config: PoolConfig, emit: Emit) -> RayPool:
        return RayPool(self.membership, self.deployment, self.plan, config, emit)

    def plan_instead(self, deployment: DeploymentSpec) -> Plan | None:
        return _best(deployment, self.machines)


class RayExecutor:
    """The nodes of the Ray cluster that this process has joined."""

    driver: str | None = None  # known once nodes have been surveyed; several, if they differ

    _has_asked_autoscaler = False

    def close(self) -> None:
        """Take back what was asked of the autoscaler. The request would stand, and keep the nodes, for good."""
        if self._has_asked_autoscaler:
            request_resources(bundles=[])

    def preview(self, deployment: DeploymentSpec) -> None:
        """A node can be seen only by acquiring it."""

    def prepare(self, deployment: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> RayLaunch:
        # Each node would hold its own trial of float16, and they might differ.
        deployment = replace(deployment, overrides=replace(deployment.overrides, on_trial=False, on_vllm=False))
        membership = Membership(deployment.constraints, wait)
        if membership.num_missing_gpus:
            self._has_asked_autoscaler = True
            request_resources(bundles=[{"GPU": 1}] * membership.num_missing_gpus)
        if not membership.on_gpus and not deployment.constraints.devices:
            text = "The cluster has no GPUs now, so its CPUs are used. If it scales up, pass --max-gpus N --wait."
            emit(Notice(text, warning=True))
        settled_at = time.monotonic() + SETTLE_SECONDS
        announced = False
        while True:
            machines = survey(membership, deployment.constraints, emit)
            self.driver = ", ".join(sorted({m.driver for m in machines.values() if m.driver})) or self.driver
            if wait and (ideal := _best(deployment, map(Hardware.emptied, machines.values()))):
                deployment = _pinned(deployment, ideal)
            if best := _best(deployment, machines.values()):
                return _launch(membership, _pinned(deployment, best), best, machines, emit)

            for member in list(membership.members):
                membership.release(member, rest=False)
            refusals = [f"{member.name}: {deployment.plan_on(machine).refusal}" for member, machine in machines.items()]
            refusal = "\n".join(refusals) or NOTHING_FREE
            if machines or time.monotonic() > settled_at:
                if not wait:
                    raise DoesNotFit(f"{refusal}\n  {why}".rstrip())
                if not announced:
                    emit(Waiting(f"Waiting for room on the cluster. {why}\n{refusal}"))
                    announced = True
            time.sleep(SNAPSHOT_SECONDS)


def survey(membership: Membership, constraints: Constraints, emit: Emit) -> dict[Member, Hardware]:
    """Acquire the nodes that have something free, and take a snapshot of each."""
    membership.acquire(constraints)
    machines = {}
    trouble = None
    for member in list(membership.members):
        while (reply := member.reply()) is None:
            time.sleep(0.05)
        if isinstance(reply, Hardware) and not reply.fault:
            machines[member] = reply
            continue
        why = cause(reply) if isinstance(reply, BaseException) else getattr(reply, "fault", "")
        trouble = f"{member.name} cannot be used: {why}"
        emit(Notice(trouble))
        membership.release(member, failed=True)
    if trouble and not machines:
        raise GpuplanError(f"{trouble}\n  Each node needs the same gpuplan and Python as this one.")
    return machines


def _launch(
    membership: Membership, deployment: DeploymentSpec, best: Plan, machines: dict[Member, Hardware], emit: Emit
) -> RayLaunch:
    """Plan each node for its share of the rows, in the pinned precision, and join their replicas in one plan."""
    rows = deployment.workload.rows
    share = replace(deployment.workload, rows=rows and math.ceil(rows / len(machines)))
    replicas: list[Replica] = []
    for member, machine in machines.items():
        if node_plan := _fitting(replace(deployment, workload=share), machine):
            replicas += node_plan.replicas
        else:
            emit(Notice(f"{member.name} has no room for the model in {best.precision}, and is left out for now."))
            membership.release(member)
    plan = replace(best, replicas=tuple(replicas), rejected=(), alternatives=())
    seconds = plan.replicas[0].load_seconds + (rows or 0) / plan.rows_per_second
    plan = replace(plan, seconds=seconds, seconds_at_limit=seconds * best.seconds_at_limit / best.seconds)
    emit(Planned(plan))
    return RayLaunch(membership, deployment, plan, list(machines.values()))


def _fitting(deployment: DeploymentSpec, machine: Hardware) -> Plan | None:
    try:
        plan = deployment.plan_on(machine)
    except BadInput:  # the layout that was asked for may suit another node
        return None
    return plan if plan.fits else None


def _best(deployment: DeploymentSpec, machines: Iterable[Hardware]) -> Plan | None:
    """Of the nodes' plans, the least quantized, and then the quickest. None if it fits on no node."""

    def merit(plan: Plan) -> tuple[int, float]:
        return plan.precision.weight_bits, plan.rows_per_second

    plans = (_fitting(deployment, machine) for machine in machines)
    return max(filter(None, plans), key=merit, default=None)


def _pinned(deployment: DeploymentSpec, plan: Plan) -> DeploymentSpec:
    overrides = with_precision(deployment.overrides, plan.shape, plan.precision)
    return replace(deployment, overrides=overrides)
