"""One machine's replicas of a model, behind one queue."""

import logging
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.ipc import messages
from gpuplan.launcher.ipc.channel import Closed
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Planned, Recovery, RecoveryKind, WorkerStatus
from gpuplan.launcher.ipc.messages import Assignment, Fault, FromWorker
from gpuplan.launcher.pool.autoscaler import Autoscaler
from gpuplan.launcher.pool.contention import Neighbours
from gpuplan.launcher.pool.giving.giver import Giver
from gpuplan.launcher.pool.host_copy import HostCopy
from gpuplan.launcher.pool.interface import Demand
from gpuplan.launcher.pool.learning import learn_speed
from gpuplan.launcher.pool.placement.placer import SNAPSHOT_SECONDS, Placer
from gpuplan.launcher.pool.recovery.path_faults import DroppedPaths, paths_to_drop
from gpuplan.launcher.pool.recovery.policy import RecoveryPolicy
from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.launcher.pool.request_queue import RequestQueue, max_extra_requests
from gpuplan.launcher.pool.standby import Standby
from gpuplan.launcher.pool.tempdir import ReplicaTempDir
from gpuplan.launcher.request import FailedResult, Partial, Request, Result, WholeRequest
from gpuplan.planner.backends import VLLM
from gpuplan.planner.fast_paths import listed
from gpuplan.planner.hardware.failed_paths import remember_failure
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.plan import Placement, Plan, Replica
from gpuplan.units import count, size

logger = logging.getLogger(__name__)

STOP_SECONDS = 1.0
LINK_TEST_SECONDS = 60.0
SPARE_REQUESTS = 8  # queued for each replica beyond its batch


class Pool:
    """Starts replicas, feeds them as they ask, and replaces those that fail. It implements `WorkerPool`.

    It lives in the supervisor, and only `wake` may be called from another thread. Every request that was submitted,
    and has neither a result nor been aborted, is either in `queue` or in exactly one replica's `in_flight`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        placer: Placer,
        config: PoolConfig,
        emit: Emit,
        standby: Standby | None = None,
        sample: tuple[WholeRequest, ...] = (),
    ) -> None:
        self._sample = sample
        self._standby = standby or Standby()
        self.checkpoint = checkpoint
        self.plan = plan
        self.placer = placer
        self.config = config
        self.emit = emit
        self.replicas: list[ReplicaHandle] = []
        self.queue = RequestQueue()
        self.peaks: dict[str, tuple[Placement, int]] = {}
        self.fast_paths: dict[str, messages.FastPathStatus] = {}
        # The channels' threads put messages here. None only wakes `poll`.
        self._inbox: SimpleQueue[tuple[ReplicaHandle, int, FromWorker | Closed] | None] = SimpleQueue()
        self._outputs: list[Partial | Result] = []
        self._demand = Demand(rows_left=plan.workload.rows)
        self._neighbours = Neighbours()
        self._recovery = RecoveryPolicy(placer.constraints)
        self._autoscaler = Autoscaler(placer, plan, config, emit)
        self._giver = Giver(placer, config, self._neighbours, self._move, emit)
        self._host_copy: HostCopy | None = None  # while some replica streams weights
        self._retired_tokens = 0
        self._warnings: set[str] = set()
        self._snapshot_at = time.monotonic() + SNAPSHOT_SECONDS
        for replica in plan.replicas:
            self._start(plan, replica)

    @property
    def ready(self) -> bool:
        return any(replica.ready for replica in self.replicas)

    @property
    def asleep(self) -> bool:
        """True while the model is unloaded for want of requests. The next one loads it."""
        return self._autoscaler.asleep

    @property
    def new_tokens(self) -> int:
        return self._retired_tokens + sum(replica.heartbeat.new_tokens for replica in self.replicas)

    @property
    def _max_extra(self) -> int:
        return max_extra_requests(self.plan, len(self.replicas))

    def room(self) -> int:
        wanted = sum(replica.limits.max_sequences + SPARE_REQUESTS + self._max_extra for replica in self.replicas)
        return max(0, wanted - len(self.queue))

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(status for replica in self.replicas for status in replica.statuses())

    def set_demand(self, demand: Demand) -> None:
        self._demand = demand

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        self.queue.add(requests)
        self._giver.expect(max((request.max_tokens for request in requests), default=0))
        if requests and self.asleep:
            self._snapshot_at = 0  # at once

    def abort(self, ids: Collection[int]) -> None:
        self.queue.cancel(ids)
        for replica in self.replicas:
            replica.abort(ids)

    def wake(self) -> None:
        """Make `poll` return. Safe from another thread or a signal handler."""
        self._inbox.put(None)

    def poll(self, timeout_seconds: float) -> list[Partial | Result]:
        self._dispatch()
        if self.queue or any(replica.in_flight or not replica.ready for replica in self.replicas):
            self._autoscaler.note_work()
        self._receive(0 if self._outputs else timeout_seconds)
        for replica in list(self.replicas):
            if replica.closed or replica.faults:
                self._receive(0.1)  # the rank that failed first may not be the first to be heard
                self._recover(replica, replica.cause_of_death())
            elif hang := replica.hang(self.config.hang_seconds):
                self._recover(replica, hang)
        is_due = time.monotonic() >= self._snapshot_at
        if is_due or self._giver.is_due():
            self._giver.review(self._watch_neighbours())
        self._let_go_of_leavers()
        if is_due:
            self._snapshot_at = time.monotonic() + SNAPSHOT_SECONDS
            for replica in self._autoscaler.surplus(self.replicas, self._demand):
                self._retire(replica)
            self._scale_up()
        self._dispatch()
        return self._take_outputs()

    def close(self) -> list[Partial | Result]:
        idle = [replica for replica in self.replicas if replica.ready and not replica.in_flight]
        for replica in idle:
            replica.ask_to_stop()  # for a last heartbeat, with the peak
        deadline = time.monotonic() + STOP_SECONDS
        self._receive(0)
        while time.monotonic() < deadline and any(len(r.closed) < r.assignment.ranks for r in idle):
            self._receive(0.02)
        for replica in list(self.replicas):
            self._retire(replica)
        self.placer.reservations.release()
        self._giver.close()
        return self._take_outputs()

    def _take_outputs(self) -> list[Partial | Result]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def _start(self, plan: Plan, replica: Replica) -> None:
        folder = ReplicaTempDir()
        if replica.offloads and plan.backend.streams_weights and self._host_copy is None:
            self._host_copy = HostCopy(replica.devices[0].kind)
        assignment = Assignment(
            checkpoint=self.checkpoint,
            shape=plan.shape,
            precision=plan.precision,
            backend=plan.backend,
            workload=plan.workload,
            replica=replica,
            budgets_bytes=tuple(map(self._recovery.budget_bytes, replica.placements)),
            folder=folder.path,
            host_copy=self._host_copy.path if self._host_copy else "",
            sample=self._sample,
            route=self._recovery.route,
            oom_backoff=self._recovery.oom_backoff(replica.devices),
            link_seconds=min(LINK_TEST_SECONDS, self.config.hang_seconds),
            heeds_asks=self.placer.heeds_asks,
            constraints=self.placer.constraints,
        )
        self._neighbours.planned_beside(replica.devices)
        handle = ReplicaHandle(assignment, folder, lambda *delivery: self._inbox.put(delivery), self._standby)
        self.replicas.append(handle)
        self._giver.add(handle, plan)
        self._update_host_weights()
        budgets = ", ".join(map(size, assignment.budgets_bytes))
        logger.debug(
            "%s: started pids %s, with %s and budgets of %s", handle.label, handle.pids, replica.batch, budgets
        )

    def _update_host_weights(self) -> None:
        """Post what the replicas keep in host memory, and free that once none needs it."""
        loaded, loading = (
            [one for handle in self.replicas if handle.ready == ready for one in handle.assignment.replica.placements]
            for ready in (True, False)
        )
        self.placer.hold_host_weights(loaded, loading)
        if self._host_copy and not any(placement.offload for placement in (*loaded, *loading)):
            self._host_copy.close()
            self._host_copy = None

    def _dispatch(self) -> None:
        """Give each replica as many requests as it has credit for."""
        if self._demand.paused:
            return
        ready = [replica for replica in self.replicas if replica.ready and not replica.is_leaving]
        soundest = min(ready, key=lambda replica: self._recovery.failures(replica.devices), default=None)
        for replica in ready:
            if not replica.credit:
                continue
            fitting = []
            for request in self.queue.take(replica.credit, replica.in_flight, replica is soundest, self._max_extra):
                if request.max_tokens <= replica.limits.kv_tokens:
                    fitting.append(request)
                else:
                    self._requeue_or_fail(request)
            if fitting:
                replica.submit(fitting)

    def _requeue_or_fail(self, request: Request) -> None:
        """For a request that is too long for one replica's KV cache. Another's may be larger, or it may grow back."""
        largest = max(max(replica.batch.kv_tokens, replica.limits.kv_tokens) for replica in self.replicas)
        if request.max_tokens <= largest:
            self.queue.add([request])
            return
        error = (
            f"this row needs {request.max_tokens} tokens of KV cache ({request.num_prompt_tokens} for its prompt), "
            f"and the plan has room for {largest}"
        )
        self._outputs.append(FailedResult(request.id, error))

    def _receive(self, timeout_seconds: float) -> None:
        """Handle all the messages that have come, waiting up to the timeout for the first."""
        with suppress(Empty):
            delivery = self._inbox.get(block=timeout_seconds > 0, timeout=timeout_seconds)
            while True:
                if delivery and delivery[0] in self.replicas:  # a retired replica's rows have been requeued
                    self._handle(*delivery)
                delivery = self._inbox.get_nowait()

    def _handle(self, replica: ReplicaHandle, rank: int, message: FromWorker | Closed) -> None:
        replica.handle(rank, message)
        match message:
            case messages.Done(results):
                self._outputs += [result for result in results if replica.in_flight.pop(result.id, None)]
                self.queue.forget(result.id for result in results)
                self._recovery.succeeded(replica.devices)
            case messages.Streamed(partials):
                self._outputs += partials
            case messages.Resized(before, after, None):
                text = f"{replica.label}: trying a larger batch again; batch {before} -> {after}"
                self._report("regrown", replica.devices, text)
            case messages.Resized(before, after, cause):
                self._watch_neighbours()
                why = self._neighbours.culprit(replica.devices) or f"{replica.label}: out of memory ({cause})"
                self._report("out_of_memory", replica.devices, f"{why}; batch {before} -> {after}")
            case messages.BudgetRaised(before_bytes, after_bytes):
                self._recovery.raise_budgets(replica.assignment)
                text = f"out of memory within the planned {size(before_bytes)}; it may now use {size(after_bytes)}"
                self._report("budget_raised", replica.devices, f"{replica.label}: {text}")
            case messages.FastPathStatus(name, used, detail):
                logger.debug("%s: fast path %r, used: %s (%s)", replica.label, name, used, detail)
                if name not in self.fast_paths or self.fast_paths[name].used:
                    self.fast_paths[name] = message  # one rank's failure is not hidden by another's success
                    if not used:
                        self._report(
                            "path_dropped", replica.devices, f"{replica.label}: running without {name} ({detail})"
                        )
            case messages.UnusedTensors(names):
                self._warn(f"The config has no place for {count(len(names), 'stored tensor')}, such as {names[0]}.")
            case messages.Unpinned(n_bytes):
                text = f"the driver would not pin {size(n_bytes)} of the weights in host memory, so steps are slower"
                self._warn(f"{replica.label}: {text} than planned.")
            case messages.IdleAdapter() if len(replica.idle_adapter_ranks) == replica.assignment.ranks:
                self._warn("The adapter changes nothing: the answers will be the base model's. Was it saved untrained?")
            case messages.Ready():
                logger.debug("%s: ready", replica.label)
                if self.placer.overrides.on_trial:
                    self.placer.end_trial(self.plan.precision.dtype)
                self._autoscaler.reserve_for(self.replicas)
                self._update_host_weights()
                self._giver.has_news = True
            case messages.Rebudgeted() if not replica.unanswered_rebudgets:
                self._giver.has_news = True

    def _warn(self, text: str) -> None:
        """Give a warning once, though every replica may call for it."""
        if text not in self._warnings:
            self._warnings.add(text)
            self.emit(Notice(text, warning=True))

    def _recover(self, replica: ReplicaHandle, fault: Fault) -> None:
        """Retire a replica that has failed, and requeue its rows. `_scale_up` then starts its successor."""
        if replica not in self.replicas:
            return
        logger.debug("%s: %s, with %d rows in flight", replica.label, fault, len(replica.in_flight))
        self._retire(replica)
        if self._may_leave_vllm(replica, fault):
            self._leave_vllm(replica, fault)
            return
        if fault.kind == "fatal":
            error = BadInput if fault.exit_status == BadInput.exit_status else GpuplanError
            raise error(fault.message)
        self._snapshot_at = 0  # at once

        if fault.kind == "precision":
            self._leave_float16(replica, fault)
            return
        if dropped := paths_to_drop(fault, replica.paths_in_use):
            self._drop_paths(replica, fault, dropped)
            return
        if fault.kind == "memory" and self._giver.excuses(replica):
            self.queue.requeue(replica.in_flight.values(), fault=None)
            text = "out of memory in what it had kept for itself; starting again, and giving no more away"
            self._report("out_of_memory", replica.devices, f"{replica.label}: {text}")
            return
        lone_row = self.queue.quarantined(replica.in_flight)
        response = self._recovery.respond(replica.assignment, fault, self._neighbours.culprit(replica.devices))
        self.placer.learn(response.generate_because, response.links_through_host)
        poisoned = self.queue.requeue(replica.in_flight.values(), fault if response.blames else None)
        self._outputs += poisoned

        text = f"{replica.label}: {response.text}"
        if replica.in_flight and not poisoned:
            text += f", and redoing {count(len(replica.in_flight), 'row')}"
        self._report(response.kind, replica.devices, text)
        for result in poisoned:
            text = f"Giving up on one row: {result.error}"
            if self._recovery.restore_devices_dropped_over(result.id):
                text += "; the device that was dropped over it is taken back"
            self._report("row_isolated", replica.devices, text)
        if response.blames and not poisoned:
            self._count_failure(replica, fault, lone_row)

    def _may_leave_vllm(self, replica: ReplicaHandle, fault: Fault) -> bool:
        """True if vLLM, which nobody asked for, has failed to start, and our own engines can run the model."""
        is_unasked = replica.assignment.backend == VLLM and self.placer.constraints.engine == "auto"
        return is_unasked and not replica.ready and fault.kind != "neighbour" and not self.plan.shape.needs_vllm

    def _leave_vllm(self, replica: ReplicaHandle, fault: Fault) -> None:
        self.placer.leave_vllm()
        for other in [other for other in self.replicas if not other.ready]:
            self._retire(other)
        self._snapshot_at = 0  # at once
        cause = fault.message.partition(" The run's log")[0]
        self._report("engine_changed", replica.devices, f"{replica.label}: {cause}; using gpuplan's own engine instead")

    def _leave_float16(self, replica: ReplicaHandle, fault: Fault) -> None:
        """Start again in float32. The first replica to end the trial decides for all, before any has had a row."""
        if not self.placer.overrides.on_trial:
            return
        self.placer.end_trial("float32")
        for other in list(self.replicas):
            self._retire(other)
        self._report("dtype_widened", replica.devices, f"{fault.message}, so the model runs in float32")

    def _drop_paths(self, replica: ReplicaHandle, fault: Fault, dropped: DroppedPaths) -> None:
        """Have a replica come back without some fast paths. Neither its rows nor its devices are blamed."""
        self.placer.leave_out(dropped.paths)
        self.queue.requeue(replica.in_flight.values(), fault=None)
        self.fast_paths |= {path: messages.FastPathStatus(path, False, fault.message) for path in dropped.suspects}
        text = f"{replica.label}: {fault.message}; running without {listed(dropped.suspects)}"
        if dropped.in_own_trial:
            (path,) = dropped.paths
            text += ", whose trial that was"
            if remember_failure(replica.device_trying(path), self.placer.hardware().driver, path, fault.message):
                text += ". Later runs do too, until it passes `gpuplan doctor`"
        elif replica.in_flight:
            text += f", and redoing {count(len(replica.in_flight), 'row')}"
        self._report("path_dropped", replica.devices, text)

    def _count_failure(self, replica: ReplicaHandle, fault: Fault, lone_row: int | None) -> None:
        """Drop a device that keeps failing, if the job can go on without it."""
        if not self._recovery.count_failure(replica.devices):
            return
        suspect = replica.first_to_fail()
        if self.replicas or self.placer.could_ever_fit(without=self._recovery.dropped | {suspect.uuid}):
            self._recovery.drop(suspect, replica.devices, lone_row)
            self._report("device_dropped", [suspect], f"{suspect.label} keeps failing, and is dropped")
            return
        cannot_start = bool(replica.faults) and not replica.ready
        if cannot_start or self._recovery.hopeless(replica.devices):
            failures = self._recovery.failures(replica.devices)
            raise GpuplanError(
                f"{replica.label} failed {failures} times in a row, and no other device can take over: {fault.message}"
            )

    def _retire(self, replica: ReplicaHandle) -> None:
        replica.kill()
        self.replicas.remove(replica)
        self._giver.remove(replica)
        self._update_host_weights()
        learn_speed(replica, self.placer.hardware)
        self._retired_tokens += replica.heartbeat.new_tokens
        for placement, peak_bytes in zip(replica.assignment.replica.placements, replica.peaks_bytes, strict=True):
            _, earlier_bytes = self.peaks.get(placement.device.uuid, (placement, 0))
            if peak_bytes >= earlier_bytes:
                self.peaks[placement.device.uuid] = placement, peak_bytes

    def _let_go_of_leavers(self) -> None:
        """Retire the replicas that are giving way, once their streams have ended. Their rows are not blamed."""
        for replica in [replica for replica in self.replicas if replica.is_leaving and not replica.is_streaming]:
            self._retire(replica)
            self.queue.requeue(replica.in_flight.values(), fault=None)
            self._autoscaler.vacate(replica)
            self._autoscaler.reserve_for(self.replicas)

    def _move(self, replica: ReplicaHandle) -> bool:
        plan = self._autoscaler.successor(replica, self.replicas, self._recovery.dropped, self._demand.rows_left)
        if plan:
            self._start(plan, plan.replicas[0])
        return plan is not None

    def _scale_up(self) -> None:
        dropped = self._recovery.dropped
        plan = self._autoscaler.further_replicas(self.replicas, dropped, self._giver.avoids, self._demand)
        if plan is None:
            return
        new_split = not self.replicas and plan.layout.tensor != self.plan.layout.tensor
        if new_split or (plan.backend, plan.precision.dtype) != (self.plan.backend, self.plan.precision.dtype):
            self.plan = plan
            self.emit(Planned(plan))
        for replica in plan.replicas:
            self._start(plan, replica)

    def _watch_neighbours(self) -> Hardware:
        """Take a snapshot. Report who has taken memory on our cards, and fail a load that no longer fits."""
        hardware = self.placer.hardware()
        own_pids = {pid for replica in self.replicas for pid in replica.family_pids()}
        for replica in self.replicas:
            for device, wanted_bytes in zip(replica.devices, replica.unallocated_bytes(), strict=True):
                for arrival in self._neighbours.arrivals(hardware, device.uuid, own_pids, loading=not replica.ready):
                    self._report("neighbour", [device], str(arrival))
                    if arrival.device.free_bytes < wanted_bytes - device.context_bytes:
                        replica.faults[0] = Fault("neighbour", f"{arrival.process.label} took the memory")
        return hardware

    def _report(self, kind: RecoveryKind, devices: Iterable[Device], text: str) -> None:
        self.emit(Recovery(kind, text, tuple(device.index for device in devices)))
