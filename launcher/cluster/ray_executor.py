"""A cluster's first plan: a snapshot of each node, one precision for all, and each node's own layout in it."""

import time
from dataclasses import dataclass, replace

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.cluster.membership import Member, Roster, cause
from gpuplan.launcher.cluster.ray_pool import Nodes
from gpuplan.launcher.ipc.commands import Conduct
from gpuplan.launcher.ipc.events import Emit, Notice, Planned
from gpuplan.launcher.pool.executor import Need
from gpuplan.launcher.pool.placement import LOOK_SECONDS, pinned_as
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Limits, Plan
from gpuplan.planner.planner import decide

SETTLE_SECONDS = 10  # Ray's count of what is free lags, as after an earlier stage of this run


@dataclass
class ClusterLaunch:
    roster: Roster
    need: Need
    plan: Plan
    machines: list[Hardware]

    def start(self, conduct: Conduct, emit: Emit) -> Nodes:
        return Nodes(self.roster, self.need, self.plan, conduct, emit)

    def would_fit(self, limits: Limits) -> bool:
        return any(decide(self.need.shape, machine, self.need.workload, limits).fits for machine in self.machines)


class Cluster:
    def prepare(self, need: Need, wait: bool, emit: Emit, why: str = "") -> ClusterLaunch:
        roster, said, patient_until = Roster(need.limits), False, time.monotonic() + SETTLE_SECONDS
        while True:
            machines = survey(roster, need.limits, emit)
            if (ideal := _best(need, [_emptied(machine) for machine in machines.values()] * wait)) is not None:
                need = _pinned(need, ideal)
            if (best := _best(need, list(machines.values()))) is not None:
                break
            for member in list(roster.members):
                roster.release(member, rest=False)
            refusals = [f"{member.name}: {_refusal(need, machine)}" for member, machine in machines.items()]
            refusal = "\n".join(refusals) or "Ray has no free GPU or core to grant. `ray status` shows who holds them."
            if not wait and (machines or time.monotonic() > patient_until):
                raise DoesNotFit(f"{refusal}\n  {why}".rstrip())
            if wait and not said and (said := bool(machines) or time.monotonic() > patient_until):
                emit(Notice(f"Waiting for room on the cluster. {why}\n{refusal}", warning=True))
            time.sleep(LOOK_SECONDS)
        need, plans = _pinned(need, best), []
        share = need.workload.rows and -(-need.workload.rows // len(machines))
        for member, machine in machines.items():
            if plan := _fitting(replace(need, workload=replace(need.workload, rows=share)), machine):
                plans.append(plan)
            else:
                emit(Notice(f"{member.name} has no room for the model in {best.precision}, and is left out for now."))
                roster.release(member)
        plan = replace(best, replicas=tuple(replica for plan in plans for replica in plan.replicas), rejected=())
        plan = replace(plan, seconds=plan.replicas[0].load_seconds + (need.workload.rows or 0) / plan.rows_per_second)
        emit(Planned(plan))
        return ClusterLaunch(roster, need, plan, list(machines.values()))


def survey(roster: Roster, limits: Limits, emit: Emit) -> dict[Member, Hardware]:
    roster.recruit(limits)
    machines, trouble = {}, None
    for member in list(roster.members):
        while (reply := member.reply()) is None:
            time.sleep(0.05)
        if isinstance(reply, Hardware) and not reply.fault:
            machines[member] = reply
            continue
        why = cause(reply) if isinstance(reply, BaseException) else getattr(reply, "fault", "")
        emit(Notice(trouble := f"{member.name} cannot be used: {why}"))
        roster.release(member, failed=True)
    if trouble and not machines:
        raise GpuplanError(f"{trouble}\n  Each node needs the same gpuplan and Python as this one.")
    return machines


def _fitting(need: Need, machine: Hardware) -> Plan | None:
    try:
        plan = decide(need.shape, machine, need.workload, need.limits)
    except BadInput:  # the layout that was asked for may suit another node
        return None
    return plan if plan.fits else None


def _refusal(need: Need, machine: Hardware) -> str | None:
    return decide(need.shape, machine, need.workload, need.limits).refusal


def _best(need: Need, machines: list[Hardware]) -> Plan | None:
    """The least quantized, and then the quickest."""
    plans = filter(None, (_fitting(need, machine) for machine in machines))
    return max(plans, key=lambda p: (getattr(p.precision.quantization, "bits", 16), p.rows_per_second), default=None)


def _pinned(need: Need, plan: Plan) -> Need:
    return replace(need, limits=pinned_as(need.limits, plan))


def _emptied(machine: Hardware) -> Hardware:
    return replace(machine, devices=tuple(device.emptied() for device in machine.devices))
