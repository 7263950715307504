"""Replicas that pull requests, and that are replaced when they fail. Submit, cancel, poll."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.ipc import messages
from gpuplan.launcher.ipc.channel import Closed
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Planned, Recovery, WorkerStatus
from gpuplan.launcher.ipc.messages import Assignment, Fault
from gpuplan.launcher.pool.contention import Neighbours
from gpuplan.launcher.pool.placement import LOOK_SECONDS, Placer
from gpuplan.launcher.pool.recovery import RECOVERY_KINDS, RecoveryPolicy
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.launcher.pool.request_queue import RequestQueue
from gpuplan.launcher.pool.tempdir import ReplicaTempDir
from gpuplan.launcher.request import Partial, Request, Result
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.plan import Placement, Plan, Replica
from gpuplan.units import count, size

STOP_SECONDS = 1.0
GROW_GAIN = 2  # the work that is left must take this many times a load


class Pool:
    def __init__(self, checkpoint: Checkpoint, plan: Plan, placer: Placer, pool_config: PoolConfig, emit: Emit) -> None:
        self.checkpoint, self.plan, self.placer, self.pool_config, self.emit = (
            checkpoint,
            plan,
            placer,
            pool_config,
            emit,
        )
        self.replicas: list[ReplicaHandle] = []
        self.queue = RequestQueue()
        self.paused = False
        self.rows_left: int | None = plan.workload.rows  # kept up by the owner, for later plans
        self.peaks: dict[str, tuple[Placement, int]] = {}
        self.fast_paths: dict[str, messages.FastPathStatus] = {}
        self.on_partial: Callable[[Partial], None] = lambda _: None
        self._inbox: SimpleQueue[tuple[ReplicaHandle, int, object] | None] = SimpleQueue()
        self._results: list[Result] = []
        self._neighbours = Neighbours()
        self._planned = {placement.device.uuid for placement in plan.placements}
        self._recovery = RecoveryPolicy(placer)
        self._waiting = False
        self._past_tokens = 0
        self._look_at = time.monotonic() + LOOK_SECONDS
        for replica in plan.replicas:
            self._start(plan, replica)

    @property
    def ready(self) -> bool:
        return any(replica.ready for replica in self.replicas)

    @property
    def new_tokens(self) -> int:
        return self._past_tokens + sum(replica.heartbeat.new_tokens for replica in self.replicas)

    def room(self) -> int:
        """How many requests to submit now, so that a replica never waits for its next ones."""
        return max(0, sum(r.assignment.replica.batch.sequences + 8 for r in self.replicas) - len(self.queue))

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(status for replica in self.replicas for status in replica.statuses())

    def submit(self, requests: Iterable[Request]) -> None:
        self.queue.add(requests)

    def cancel(self, ids: Collection[int]) -> None:
        self.queue.cancel(ids)
        for replica in self.replicas:
            if there := frozenset(id for id in ids if replica.held.pop(id, None)):
                replica.tell(messages.Cancel(there))

    def wake(self) -> None:
        """Make `poll` return. Safe from another thread or a signal handler."""
        self._inbox.put(None)

    def poll(self, timeout_seconds: float) -> list[Result]:
        self._feed()
        self._drain(0 if self._results else timeout_seconds)
        for replica in list(self.replicas):
            if replica.closed or replica.faults:
                self._drain(0.1)  # the rank that failed first may not be the first to be heard
                self._lose(replica, replica.cause_of_death())
            elif fault := replica.hang(self.pool_config.hang_seconds):
                self._lose(replica, fault)
        if time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + LOOK_SECONDS
            self._watch_neighbours()
            self._refill()
        self._feed()
        results, self._results = self._results, []
        return results

    def await_all(self) -> None:
        """Until every replica is ready."""
        while not self.replicas or not all(replica.ready for replica in self.replicas):
            self.poll(0.05)

    def answer(self, requests: Collection[Request]) -> list[Result]:
        """For a caller that has nothing else under way. In the order of their ids."""
        self.submit(requests)
        results: list[Result] = []
        while len(results) < len(requests):
            results += self.poll(0.2)
        return sorted(results, key=lambda result: result.id)

    def close(self) -> list[Result]:
        """Returns what finished meanwhile."""
        idle = [replica for replica in self.replicas if replica.ready and not replica.held]
        for replica in idle:
            replica.ask_to_stop()  # for their last word on memory
        deadline = time.monotonic() + STOP_SECONDS
        self._drain(0)
        while time.monotonic() < deadline and any(len(r.closed) < r.assignment.ranks for r in idle):
            self._drain(0.02)
        for replica in list(self.replicas):
            self._retire(replica)
        self.placer.reservations.release()
        return self._results

    def _start(self, plan: Plan, replica: Replica) -> None:
        scratch = ReplicaTempDir()
        assignment = Assignment(
            checkpoint=self.checkpoint,
            shape=plan.shape,
            precision=plan.precision,
            path=plan.path,
            workload=plan.workload,
            replica=replica,
            budgets_bytes=tuple(map(self._recovery.budget_bytes, replica.placements)),
            folder=scratch.path,
            route=self._recovery.route,
            oom_backoff=self._recovery.oom_backoff(replica.devices),
            link_seconds=min(60.0, self.pool_config.hang_seconds),
            constraints=self.placer.constraints,
        )
        self._neighbours.planned_beside(replica.devices)
        self.replicas.append(ReplicaHandle(assignment, scratch, lambda *letter: self._inbox.put(letter)))

    def _feed(self) -> None:
        if self.paused:
            return
        trusted = min(
            (r for r in self.replicas if r.ready), key=lambda r: self._recovery.failures(r.devices), default=None
        )
        for replica in self.replicas:
            if replica.wanted and (requests := self.queue.take(replica.wanted, replica.held, replica is trusted)):
                room = replica.assignment.replica.batch.kv_tokens
                self._too_long([request for request in requests if request.max_tokens > room])
                if fitting := [request for request in requests if request.max_tokens <= room]:
                    replica.give(fitting)

    def _too_long(self, requests: list[Request]) -> None:
        """Another replica may have a larger pool. If none has, the row fails alone."""
        most = max(other.assignment.replica.batch.kv_tokens for other in self.replicas)
        self.queue.add(request for request in requests if request.max_tokens <= most)
        self._results += [
            Result(
                request.id,
                (),
                "error",
                f"this row needs {request.max_tokens} tokens of KV cache ({len(request.prompt)} for its prompt), "
                f"and the plan has room for {most}",
            )
            for request in requests
            if request.max_tokens > most
        ]

    def _drain(self, timeout_seconds: float) -> None:
        with suppress(Empty):
            letter = self._inbox.get(timeout=timeout_seconds) if timeout_seconds else self._inbox.get_nowait()
            while True:
                if letter and letter[0] in self.replicas:
                    self._hear(*letter)
                letter = self._inbox.get_nowait()

    def _hear(self, replica: ReplicaHandle, rank: int, message: object) -> None:
        replica.heard(rank, message)
        match message:
            case messages.Done(results):
                self._results += [result for result in results if replica.held.pop(result.id, None)]
                self.queue.forget(result.id for result in results)
                self._recovery.worked(replica.devices)
            case messages.Streamed(partials):
                for partial in partials:
                    self.on_partial(partial)
            case messages.Resized(before, after, None):
                self._tell(
                    "regrown",
                    replica.devices,
                    f"{replica.label}: trying a larger batch again; batch {before} -> {after}",
                )
            case messages.Resized(before, after, cause):
                self._watch_neighbours()
                why = self._culprit(replica) or f"{replica.label}: out of memory ({cause})"
                self._tell("out_of_memory", replica.devices, f"{why}; batch {before} -> {after}")
            case messages.BudgetRaised(before_bytes, after_bytes):
                self._recovery.raise_budgets(replica)
                text = f"out of memory within the planned {size(before_bytes)}; it may now use {size(after_bytes)}"
                self._tell("budget_raised", replica.devices, f"{replica.label}: {text}")
            case messages.FastPathStatus(name, used, detail):
                self.fast_paths[name] = message
                if not used:
                    self.emit(Notice(f"{replica.label}: running without {name} ({detail})."))
            case messages.Ready():
                self._claim()
            case Closed():
                replica.closed.append(rank)

    def _lose(self, replica: ReplicaHandle, fault: Fault) -> None:
        if replica not in self.replicas:
            return
        self._retire(replica)
        if fault.kind == "fatal":
            raise (BadInput if fault.exit_status == BadInput.exit_status else GpuplanError)(fault.message)
        self._look_at = 0
        if fault.kind == "memory" and self._recovery.raise_budgets(replica):
            # The plan is to blame, not the rows or the devices.
            self.queue.give_back(replica.held.values(), None)
            text = (
                f"out of memory ({self._culprit(replica) or fault.message}); starting again with all that is on offer"
            )
            return self._tell("budget_raised", replica.devices, f"{replica.label}: {text}")
        lone_row = next(iter(replica.held)) if self.queue.isolating(replica.held) else None
        blamed = fault.kind in ("crash", "hang", "memory")
        failed = self.queue.give_back(replica.held.values(), fault if blamed else None)
        self._results += failed
        redone = f", and redoing {count(len(replica.held), 'row')}" if replica.held and not failed else ""
        response = self._recovery.respond(replica, fault, self._culprit(replica))
        self._tell(RECOVERY_KINDS[fault.kind], replica.devices, f"{replica.label}: {response}{redone}")
        for result in failed:
            pardon = "; the device that was dropped over it is taken back" * self._recovery.convict(result.id)
            self._tell("row_isolated", replica.devices, f"Giving up on one row: {result.error}{pardon}")
        if blamed and not failed and (suspect := self._recovery.failed(replica, fault, lone_row, bool(self.replicas))):
            self._tell("device_dropped", [suspect], f"{suspect.label} keeps failing, and is dropped")

    def _retire(self, replica: ReplicaHandle) -> None:
        replica.kill()
        self.replicas.remove(replica)
        self._past_tokens += replica.heartbeat.new_tokens
        for placement, peak in zip(replica.assignment.replica.placements, replica.peaks_bytes, strict=True):
            if peak >= self.peaks.get(placement.device.uuid, (placement, 0))[1]:
                self.peaks[placement.device.uuid] = placement, peak

    def _refill(self) -> None:
        """Put replicas on the planned devices that have none; with no replica left, or to grow, on any."""
        used = {device.uuid for replica in self.replicas for device in replica.devices}
        anywhere = not self.replicas or (self.pool_config.grow and self._repays_a_load())
        if not anywhere and not self._planned - used - self._recovery.dropped:
            return self._claim()

        def usable(device: Device) -> bool:
            if device.uuid in used | self._recovery.dropped:
                return False
            return not self.replicas or device.uuid in self._planned or (anywhere and not device.busy)

        sizes = [len(replica.devices) for replica in self.replicas]
        plan = self.placer.more(usable, sizes, self.rows_left and max(1, self.rows_left), self._unclaimed())
        if plan is None:
            return self._go_short()
        if plan.path != self.plan.path or (not used and plan.layout.tensor != self.plan.layout.tensor):
            self.plan = plan
            self.emit(Planned(plan))
        for replica in plan.replicas:
            if self._waiting or not {device.uuid for device in replica.devices} <= self._planned:
                kind = "grown" if used else "replanned"
                self._tell(
                    kind,
                    replica.devices,
                    f"{replica.label}: there is room; starting a replica with batch {replica.batch.sequences}",
                )
            self._planned |= {device.uuid for device in replica.devices}
            self._start(plan, replica)
        self._waiting = False

    def _go_short(self) -> None:
        self._claim()
        if not self.replicas and not self._waiting:
            if not self.placer.could_ever_fit(self._recovery.dropped):
                raise GpuplanError(f"the devices that are left cannot hold {self.checkpoint.name}.")
            self._waiting = True
            self._tell("waiting", (), self.placer.waiting_text(self.placer.now()))

    def _repays_a_load(self) -> bool:
        if not all(replica.ready for replica in self.replicas):
            return False
        pace = sum(replica.assignment.replica.rows_per_second for replica in self.replicas)
        return self.rows_left is None or self.rows_left / pace > GROW_GAIN * self.plan.replicas[0].load_seconds

    def _watch_neighbours(self) -> None:
        hardware = self.placer.now()
        pids = [pid for replica in self.replicas for pid in (*replica.pids, *(p.pid for p in replica.offspring()))]
        for replica in self.replicas:
            for device, wanted_bytes in replica.unclaimed() or [(device, 0) for device in replica.devices]:
                for arrival in self._neighbours.arrivals(hardware, device.uuid, pids, not replica.ready):
                    self._tell("neighbour", [device], str(arrival))
                    if arrival.device.free_bytes < wanted_bytes - device.context_bytes:
                        replica.faults[0] = Fault("neighbour", f"{arrival.process.label} took the memory")

    def _culprit(self, replica: ReplicaHandle) -> str | None:
        arrivals = (self._neighbours.latest.get(device.uuid) for device in replica.devices)
        return next((str(arrival) for arrival in arrivals if arrival), None)

    def _unclaimed(self) -> list[tuple[Device, int]]:
        return [amount for replica in self.replicas for amount in replica.unclaimed()]

    def _claim(self) -> None:
        self.placer.claim(self._unclaimed())

    def _tell(self, kind: str, devices: Iterable[Device], text: str) -> None:
        self.emit(Recovery(kind, text, tuple(device.index for device in devices)))
