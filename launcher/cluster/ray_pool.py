"""The nodes' pools as one. Requests wait here, and go to a node as its replicas ask for them."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace

import ray

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.cluster.membership import Member, Membership, cause
from gpuplan.launcher.cluster.node_actor import NodeUpdate
from gpuplan.launcher.frontend.deployments import DeploymentSpec
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Planned, Recovery, WorkerStatus
from gpuplan.launcher.pool.interface import Demand
from gpuplan.launcher.pool.placement.placer import SNAPSHOT_SECONDS
from gpuplan.launcher.pool.pool import SPARE_REQUESTS
from gpuplan.launcher.pool.request_queue import max_extra_requests, take_whole_groups
from gpuplan.launcher.request import Partial, Request, Result
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.files.fingerprint import fingerprint
from gpuplan.planner.plan import Placement, Plan
from gpuplan.units import count

CLOSE_SECONDS = 10


class RayPool:
    """Implements `WorkerPool`, in the supervisor. Each member always has one call to its actor under way."""

    def __init__(
        self, membership: Membership, deployment: DeploymentSpec, plan: Plan, config: PoolConfig, emit: Emit
    ) -> None:
        """`deployment` is pinned to the plan's precision, so that all nodes give the same answers."""
        self.membership = membership
        self.deployment = deployment
        self.plan = plan
        self.config = config
        self.emit = emit
        self.peaks: dict[str, tuple[Placement, int]] = {}
        self._demand = Demand(rows_left=plan.workload.rows)
        self._fingerprint = fingerprint(deployment.checkpoint)
        self._queue: deque[Request] = deque()
        self._outputs: list[Partial | Result] = []
        self._first_members = set(membership.members)
        self._retired_tokens = 0
        self._acquire_at = 0.0
        self._last_error = "its last node has gone"

    @property
    def ready(self) -> bool:
        return any(member.update.ready for member in self.membership.members)

    @property
    def new_tokens(self) -> int:
        return self._retired_tokens + sum(member.update.new_tokens for member in self.membership.members)

    @property
    def _max_extra(self) -> int:
        return max_extra_requests(self.plan, len(self.plan.replicas))

    def room(self) -> int:
        wanted = sum(status.most_sequences + self._max_extra for status in self.statuses()) + SPARE_REQUESTS
        return max(0, wanted - len(self._queue))

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(status for member in self.membership.members for status in member.update.statuses)

    def set_demand(self, demand: Demand) -> None:
        self._demand = demand

    def submit(self, requests: Iterable[Request]) -> None:
        self._queue.extend(requests)

    def abort(self, ids: Collection[int]) -> None:
        """Drop these requests. A node finishes one that it has begun, and its result is ignored."""
        self._queue = deque(request for request in self._queue if request.id not in ids)
        for member in self.membership.members:
            for id in ids:
                member.in_flight.pop(id, None)

    def poll(self, timeout_seconds: float) -> list[Partial | Result]:
        self.membership.wait(timeout_seconds)
        for member in list(self.membership.members):
            reply = member.reply()
            if reply is not None:
                self._handle(member, reply)
        if time.monotonic() >= self._acquire_at:
            self._acquire_at = time.monotonic() + SNAPSHOT_SECONDS
            self.membership.acquire(self.deployment.constraints)
            if self.membership.exhausted() and not self._outputs:
                raise GpuplanError(f"no node of the Ray cluster is left to run on: {self._last_error}")
        outputs = self._outputs
        self._outputs = []
        return outputs

    def close(self) -> list[Partial | Result]:
        closing = [(member, member.actor.close.remote()) for member in self.membership.members if member.running]
        for member, last_call in closing:
            with contextlib.suppress(ray.exceptions.RayError):
                for reply in ray.get([member.call, last_call], timeout=CLOSE_SECONDS):
                    if isinstance(reply, NodeUpdate):
                        self._apply(member, reply)
        for member in list(self.membership.members):
            self._retired_tokens += member.update.new_tokens
            self.membership.release(member, rest=False)
        return self._outputs

    def _handle(self, member: Member, reply: object) -> None:
        """Take the reply to a member's call, and make its next call."""
        match reply:
            case Hardware():
                workload = replace(self.deployment.workload, rows=self._rows_a_node())
                deployment = replace(self.deployment, workload=workload)
                member.call = member.actor.start.remote(deployment, self._fingerprint, self.config)
            case Plan():
                member.running = True
                if member not in self._first_members:
                    self.emit(Recovery("node_joined", f"{member.name} joins, with {reply.layout}"))
                self._merge_plan(member, reply)
                self._dispatch(member)
            case NodeUpdate():
                self._apply(member, reply)
                self._dispatch(member)
            case BaseException():
                self._recover(member, reply)

    def _rows_a_node(self) -> int | None:
        rows_left = self._demand.rows_left
        return None if rows_left is None else math.ceil(rows_left / len(self.membership.members))

    def _merge_plan(self, member: Member, plan: Plan) -> None:
        """Put a node's own replicas into the cluster's plan."""
        others = tuple(replica for replica in self.plan.replicas if replica.devices[0].node != member.name)
        before = len(self.plan.placements)
        self.plan = replace(self.plan, replicas=others + plan.replicas)
        if len(self.plan.placements) != before:
            self.emit(Planned(self.plan))

    def _dispatch(self, member: Member) -> None:
        wanted = 0 if self._demand.paused else member.update.credit
        requests = take_whole_groups(self._queue, wanted, self._max_extra)
        member.in_flight |= {request.id: request for request in requests}
        member.call = member.actor.poll.remote(requests, self._rows_a_node())

    def _apply(self, member: Member, update: NodeUpdate) -> None:
        member.update = update
        for output in update.outputs:
            if output.id in member.in_flight:
                self._outputs.append(output)
                if not isinstance(output, Partial):
                    del member.in_flight[output.id]
                    self.membership.succeeded(member)
        self._queue.extendleft(member.in_flight.pop(id) for id in update.returned if id in member.in_flight)
        self.peaks |= {placement.device.label: (placement, peak) for placement, peak in update.peaks}
        for event in update.events:
            if isinstance(event, Planned):
                self._merge_plan(member, event.plan)
            else:
                self.emit(event)

    def _recover(self, member: Member, error: BaseException) -> None:
        """Give a node back to Ray, and requeue its requests."""
        self._queue.extendleft(reversed(member.in_flight.values()))
        self._retired_tokens += member.update.new_tokens
        only_busy = isinstance(error, DoesNotFit | TimeoutError)
        self.membership.release(member, failed=not only_busy)
        if only_busy:  # it is asked again later
            return
        if isinstance(error, BadInput):  # any other fault may pass, as a busy Hub's does
            self.membership.exclude(member)
        why = str(error) if isinstance(error, GpuplanError) else cause(error)
        self._last_error = f"{member.name}: {why}"
        redone = f"; redoing {count(len(member.in_flight), 'row')}" if member.in_flight else ""
        self.emit(Recovery("node_lost", f"{member.name} is lost ({why.rstrip('.')}){redone}"))
