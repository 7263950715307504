"""A cluster's first plan: a snapshot of each node, one precision for all, and each node's own layout in it."""

import time
from dataclasses import dataclass, replace

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.cluster.membership import Member, Membership, cause
from gpuplan.launcher.cluster.ray_pool import RayPool
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Planned, Waiting
from gpuplan.launcher.pool.executor import DeploymentSpec
from gpuplan.launcher.pool.placement import LOOK_SECONDS, pinned_as
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Constraints, Plan
from gpuplan.planner.planner import make_plan

SETTLE_SECONDS = 10  # Ray's count of what is free lags, as after an earlier stage of this run


@dataclass
class RayLaunch:
    membership: Membership
    need: DeploymentSpec
    plan: Plan
    machines: list[Hardware]

    def start(self, pool_config: PoolConfig, emit: Emit) -> RayPool:
        return RayPool(self.membership, self.need, self.plan, pool_config, emit)

    def would_fit(self, constraints: Constraints) -> bool:
        return any(
            make_plan(self.need.shape, machine, self.need.workload, constraints).fits for machine in self.machines
        )


class RayExecutor:
    def prepare(self, need: DeploymentSpec, wait: bool, emit: Emit, why: str = "") -> RayLaunch:
        membership, said, patient_until = Membership(need.constraints), False, time.monotonic() + SETTLE_SECONDS
        while True:
            machines = survey(membership, need.constraints, emit)
            if (ideal := _best(need, [_emptied(machine) for machine in machines.values()] * wait)) is not None:
                need = _pinned(need, ideal)
            if (best := _best(need, list(machines.values()))) is not None:
                break
            for member in list(membership.members):
                membership.release(member, rest=False)
            refusals = [f"{member.name}: {_refusal(need, machine)}" for member, machine in machines.items()]
            refusal = "\n".join(refusals) or "Ray has no free GPU or core to grant. `ray status` shows who holds them."
            if not wait and (machines or time.monotonic() > patient_until):
                raise DoesNotFit(f"{refusal}\n  {why}".rstrip())
            if wait and not said and (said := bool(machines) or time.monotonic() > patient_until):
                emit(Waiting(f"Waiting for room on the cluster. {why}\n{refusal}"))
            time.sleep(LOOK_SECONDS)
        need, plans = _pinned(need, best), []
        share = need.workload.rows and -(-need.workload.rows // len(machines))
        for member, machine in machines.items():
            if plan := _fitting(replace(need, workload=replace(need.workload, rows=share)), machine):
                plans.append(plan)
            else:
                emit(Notice(f"{member.name} has no room for the model in {best.precision}, and is left out for now."))
                membership.release(member)
        plan = replace(best, replicas=tuple(replica for plan in plans for replica in plan.replicas), rejected=())
        plan = replace(plan, seconds=plan.replicas[0].load_seconds + (need.workload.rows or 0) / plan.rows_per_second)
        emit(Planned(plan))
        return RayLaunch(membership, need, plan, list(machines.values()))


def survey(membership: Membership, constraints: Constraints, emit: Emit) -> dict[Member, Hardware]:
    membership.recruit(constraints)
    machines, trouble = {}, None
    for member in list(membership.members):
        while (reply := member.reply()) is None:
            time.sleep(0.05)
        if isinstance(reply, Hardware) and not reply.fault:
            machines[member] = reply
            continue
        why = cause(reply) if isinstance(reply, BaseException) else getattr(reply, "fault", "")
        emit(Notice(trouble := f"{member.name} cannot be used: {why}"))
        membership.release(member, failed=True)
    if trouble and not machines:
        raise GpuplanError(f"{trouble}\n  Each node needs the same gpuplan and Python as this one.")
    return machines


def _fitting(need: DeploymentSpec, machine: Hardware) -> Plan | None:
    try:
        plan = make_plan(need.shape, machine, need.workload, need.constraints)
    except BadInput:  # the layout that was asked for may suit another node
        return None
    return plan if plan.fits else None


def _refusal(need: DeploymentSpec, machine: Hardware) -> str | None:
    return make_plan(need.shape, machine, need.workload, need.constraints).refusal


def _best(need: DeploymentSpec, machines: list[Hardware]) -> Plan | None:
    """The least quantized, and then the quickest."""
    plans = filter(None, (_fitting(need, machine) for machine in machines))
    return max(plans, key=lambda p: (getattr(p.precision.quantization, "bits", 16), p.rows_per_second), default=None)


def _pinned(need: DeploymentSpec, plan: Plan) -> DeploymentSpec:
    return replace(need, constraints=pinned_as(need.constraints, plan))


def _emptied(machine: Hardware) -> Hardware:
    return replace(machine, devices=tuple(device.emptied() for device in machine.devices))
