"""The nodes' pools as one. Rows wait here, and go to a node as its replicas ask for them."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import ray

from gpuplan.errors import DoesNotFit, GpuplanError
from gpuplan.launcher.cluster.membership import Member, Membership, cause
from gpuplan.launcher.cluster.node_actor import NodeUpdate
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Planned, Recovery, WorkerStatus
from gpuplan.launcher.pool.executor import DeploymentSpec
from gpuplan.launcher.pool.placement import LOOK_SECONDS
from gpuplan.launcher.request import Request, Result
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Placement, Plan
from gpuplan.units import count

CLOSE_SECONDS = 10


class RayPool:
    def __init__(
        self, membership: Membership, need: DeploymentSpec, plan: Plan, pool_config: PoolConfig, emit: Emit
    ) -> None:
        """`need` is pinned to the plan's precision, so that all nodes give the same answers."""
        self.membership, self.need, self.plan, self.pool_config, self.emit = membership, need, plan, pool_config, emit
        self.paused = False
        self.rows_left = plan.workload.rows
        self.peaks: dict[str, tuple[Placement, int]] = {}
        self._fingerprint = need.checkpoint.fingerprint()
        self._backlog: deque[Request] = deque()
        self._results: list[Result] = []
        self._founders = set(membership.members)
        self._past_tokens = 0
        self._recruit_at = 0.0
        self._last_words = "its last node has gone"

    @property
    def ready(self) -> bool:
        return any(member.update.ready for member in self.membership.members)

    @property
    def new_tokens(self) -> int:
        return self._past_tokens + sum(member.update.new_tokens for member in self.membership.members)

    def room(self) -> int:
        return max(0, sum(status.most_sequences for status in self.statuses()) + 8 - len(self._backlog))

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(status for member in self.membership.members for status in member.update.statuses)

    def submit(self, requests: Iterable[Request]) -> None:
        self._backlog.extend(requests)

    def poll(self, timeout_seconds: float) -> list[Result]:
        self.membership.wait(timeout_seconds)
        for member in list(self.membership.members):
            if (reply := member.reply()) is not None:
                self._hear(member, reply)
        if time.monotonic() >= self._recruit_at:
            self._recruit_at = time.monotonic() + LOOK_SECONDS
            self.membership.recruit(self.need.constraints)
            if self.membership.exhausted() and not self._results:
                raise GpuplanError(f"no node of the Ray cluster is left to run on: {self._last_words}")
        results, self._results = self._results, []
        return results

    def close(self) -> list[Result]:
        running = [member for member in self.membership.members if member.running]
        for member, last in [(member, member.actor.close.remote()) for member in running]:
            with contextlib.suppress(ray.exceptions.RayError):
                for update in ray.get([member.call, last], timeout=CLOSE_SECONDS):
                    if isinstance(update, NodeUpdate):
                        self._take(member, update)
        for member in list(self.membership.members):
            self._past_tokens += member.update.new_tokens
            self.membership.release(member, rest=False)
        return self._results

    def _hear(self, member: Member, reply: object) -> None:
        match reply:
            case Hardware():
                need = replace(self.need, workload=replace(self.need.workload, rows=self._share()))
                member.call = member.actor.start.remote(need, self._fingerprint, self.pool_config)
            case Plan():
                member.running = True
                if member not in self._founders:
                    self.emit(Recovery("node_joined", f"{member.name} joins, with {reply.layout}"))
                self._replan(member, reply)
                self._feed(member)
            case NodeUpdate():
                self._take(member, reply)
                self._feed(member)
            case BaseException():
                self._lose(member, reply)

    def _share(self) -> int | None:
        """Of the rows that are left, for one node."""
        return self.rows_left and -(-self.rows_left // len(self.membership.members))

    def _replan(self, member: Member, plan: Plan) -> None:
        others = tuple(replica for replica in self.plan.replicas if replica.devices[0].node != member.name)
        before = len(self.plan.placements)
        self.plan = replace(self.plan, replicas=others + plan.replicas)
        if len(self.plan.placements) != before:
            self.emit(Planned(self.plan))

    def _feed(self, member: Member) -> None:
        wanted = 0 if self.paused else min(member.update.wanted, len(self._backlog))
        requests = [self._backlog.popleft() for _ in range(wanted)]
        member.held |= {request.id: request for request in requests}
        member.call = member.actor.turn.remote(requests, self._share())

    def _take(self, member: Member, update: NodeUpdate) -> None:
        member.update = update
        self._results += [result for result in update.results if member.held.pop(result.id, None)]
        self._backlog.extendleft(member.held.pop(id) for id in update.returned)
        self.peaks |= {placement.device.label: (placement, peak) for placement, peak in update.peaks}
        if update.results:
            self.membership.worked(member)
        for event in update.events:
            self._replan(member, event.plan) if isinstance(event, Planned) else self.emit(event)

    def _lose(self, member: Member, error: BaseException) -> None:
        self._backlog.extendleft(reversed(member.held.values()))
        self._past_tokens += member.update.new_tokens
        self.membership.release(member, failed=not isinstance(error, DoesNotFit | TimeoutError))
        if isinstance(error, DoesNotFit | TimeoutError):  # it is asked again later
            return
        if isinstance(error, GpuplanError):
            self.membership.shun(member)
        why = str(error) if isinstance(error, GpuplanError) else cause(error)
        self._last_words = f"{member.name}: {why}"
        redone = f"; redoing {count(len(member.held), 'row')}" if member.held else ""
        self.emit(Recovery("node_lost", f"{member.name} is lost ({why.rstrip('.')}){redone}"))
