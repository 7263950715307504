"""The nodes' pools as one. Rows wait here, and go to a node as its replicas ask for them."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import ray

from gpuplan.errors import DoesNotFit, GpuplanError
from gpuplan.launcher.cluster.membership import Member, Roster, cause
from gpuplan.launcher.cluster.node_actor import News
from gpuplan.launcher.ipc.commands import Conduct
from gpuplan.launcher.ipc.events import Emit, Planned, Recovery, WorkerStatus
from gpuplan.launcher.pool.executor import Need
from gpuplan.launcher.pool.placement import LOOK_SECONDS
from gpuplan.launcher.request import Request, Result
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Placement, Plan
from gpuplan.units import count

CLOSE_SECONDS = 10


class Nodes:
    def __init__(self, roster: Roster, need: Need, plan: Plan, conduct: Conduct, emit: Emit) -> None:
        """`need` is pinned to the plan's precision, so that all nodes give the same answers."""
        self.roster, self.need, self.plan, self.conduct, self.emit = roster, need, plan, conduct, emit
        self.paused = False
        self.rows_left = plan.workload.rows
        self.peaks: dict[str, tuple[Placement, int]] = {}
        self._fingerprint = need.checkpoint.fingerprint()
        self._backlog: deque[Request] = deque()
        self._results: list[Result] = []
        self._founders = set(roster.members)
        self._past_tokens = 0
        self._recruit_at = 0.0
        self._last_words = "its last node has gone"

    @property
    def ready(self) -> bool:
        return any(member.news.ready for member in self.roster.members)

    @property
    def new_tokens(self) -> int:
        return self._past_tokens + sum(member.news.new_tokens for member in self.roster.members)

    def room(self) -> int:
        return max(0, sum(status.most_sequences for status in self.statuses()) + 8 - len(self._backlog))

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(status for member in self.roster.members for status in member.news.statuses)

    def submit(self, requests: Iterable[Request]) -> None:
        self._backlog.extend(requests)

    def poll(self, timeout_seconds: float) -> list[Result]:
        self.roster.wait(timeout_seconds)
        for member in list(self.roster.members):
            if (reply := member.reply()) is not None:
                self._hear(member, reply)
        if time.monotonic() >= self._recruit_at:
            self._recruit_at = time.monotonic() + LOOK_SECONDS
            self.roster.recruit(self.need.limits)
            if self.roster.exhausted() and not self._results:
                raise GpuplanError(f"no node of the Ray cluster is left to run on: {self._last_words}")
        results, self._results = self._results, []
        return results

    def close(self) -> list[Result]:
        running = [member for member in self.roster.members if member.running]
        for member, last in [(member, member.actor.close.remote()) for member in running]:
            with contextlib.suppress(ray.exceptions.RayError):
                for news in ray.get([member.call, last], timeout=CLOSE_SECONDS):
                    if isinstance(news, News):
                        self._take(member, news)
        for member in list(self.roster.members):
            self._past_tokens += member.news.new_tokens
            self.roster.release(member, rest=False)
        return self._results

    def _hear(self, member: Member, reply: object) -> None:
        match reply:
            case Hardware():
                need = replace(self.need, workload=replace(self.need.workload, rows=self._share()))
                member.call = member.actor.start.remote(need, self._fingerprint, self.conduct)
            case Plan():
                member.running = True
                if member not in self._founders:
                    self.emit(Recovery("node_joined", f"{member.name} joins, with {reply.layout}"))
                self._replan(member, reply)
                self._feed(member)
            case News():
                self._take(member, reply)
                self._feed(member)
            case BaseException():
                self._lose(member, reply)

    def _share(self) -> int | None:
        """Of the rows that are left, for one node."""
        return self.rows_left and -(-self.rows_left // len(self.roster.members))

    def _replan(self, member: Member, plan: Plan) -> None:
        others = tuple(replica for replica in self.plan.replicas if replica.devices[0].node != member.name)
        before = len(self.plan.placements)
        self.plan = replace(self.plan, replicas=others + plan.replicas)
        if len(self.plan.placements) != before:
            self.emit(Planned(self.plan))

    def _feed(self, member: Member) -> None:
        wanted = 0 if self.paused else min(member.news.wanted, len(self._backlog))
        requests = [self._backlog.popleft() for _ in range(wanted)]
        member.held |= {request.id: request for request in requests}
        member.call = member.actor.turn.remote(requests, self._share())

    def _take(self, member: Member, news: News) -> None:
        member.news = news
        self._results += [result for result in news.results if member.held.pop(result.id, None)]
        self._backlog.extendleft(member.held.pop(id) for id in news.returned)
        self.peaks |= {placement.device.label: (placement, peak) for placement, peak in news.peaks}
        if news.results:
            self.roster.worked(member)
        for event in news.events:
            self._replan(member, event.plan) if isinstance(event, Planned) else self.emit(event)

    def _lose(self, member: Member, error: BaseException) -> None:
        self._backlog.extendleft(reversed(member.held.values()))
        self._past_tokens += member.news.new_tokens
        self.roster.release(member, failed=not isinstance(error, DoesNotFit | TimeoutError))
        if isinstance(error, DoesNotFit | TimeoutError):  # it is asked again later
            return
        if isinstance(error, GpuplanError):
            self.roster.shun(member)
        why = str(error) if isinstance(error, GpuplanError) else cause(error)
        self._last_words = f"{member.name}: {why}"
        redone = f"; redoing {count(len(member.held), 'row')}" if member.held else ""
        self.emit(Recovery("node_lost", f"{member.name} is lost ({why.rstrip('.')}){redone}"))
