"""A replica's processes, as the supervisor sees them. They start together and die together."""

import contextlib
import os
import signal
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess

import psutil

from gpuplan.launcher.ipc import messages
from gpuplan.launcher.ipc.channel import Channel, Closed, WorkerPipes
from gpuplan.launcher.ipc.events import WorkerState, WorkerStatus
from gpuplan.launcher.ipc.messages import Assignment, Fault, FromWorker, Heartbeat, ToWorker
from gpuplan.launcher.pool.clock import AwakeClock
from gpuplan.launcher.pool.standby import Standby
from gpuplan.launcher.pool.tempdir import ReplicaTempDir
from gpuplan.launcher.request import GenerateRequest, Request
from gpuplan.launcher.run_dir import keep_working_folder
from gpuplan.launcher.worker import main
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import BatchLimits, devices_label

LOAD_PATIENCE = 5  # times the hang limit: imports from a network mount say nothing for minutes
STEP_PATIENCE = 10  # times the longest step so far
SLOW_LOAD_BYTES_PER_SECOND = 50e6
FAULT_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # a process earns these
Deliver = Callable[["ReplicaHandle", int, FromWorker | Closed], None]  # a message, and the rank that sent it


class ReplicaHandle:
    """Starts a replica's workers, and keeps what their messages have said. Only the pool's thread uses it."""

    def __init__(self, assignment: Assignment, folder: ReplicaTempDir, deliver: Deliver, standby: Standby) -> None:
        self.assignment = assignment
        self.label = assignment.replica.label
        self.devices = assignment.replica.devices
        self.batch = assignment.replica.batch  # as planned
        self.limits = self.batch  # as they are now
        self.is_leaving = False  # it gets no more requests, and is retired once its streams have ended
        self.was_rebudgeted = False
        self.unanswered_rebudgets = 0  # over its ranks
        self.ready = False
        self.credit = 0  # how many requests the driver rank has asked for
        self.in_flight: dict[int, Request] = {}
        self.idle_adapter_ranks: set[int] = set()
        self.paths_in_use: set[str] = set()  # the fast paths that some rank has turned on
        self._trials: dict[int, str | None] = {}  # the path that each rank is trying
        self.faults: dict[int, Fault] = {}  # by rank
        self.closed: list[int] = []  # ranks whose processes have gone, first to last
        self.heartbeat = Heartbeat(())  # the driver rank's latest
        self.peaks_bytes = [0] * len(self.devices)
        self.held_bytes = [0] * len(self.devices)
        self._folder = folder
        self._loaded: dict[int, messages.Loaded] = {}
        self._clock = AwakeClock()
        self._started_at = self._heard_at = self._clock.now()
        self.load_seconds = 0.0  # once it is ready
        self._longest_step_seconds = 0.0
        self._channels: list[Channel[ToWorker, FromWorker]] = []
        taken = standby.take(assignment)
        self._processes: list[SpawnProcess] = []
        for rank, (process, connection) in enumerate([taken] if taken else self._spawned()):
            self._processes.append(process)
            self._channels.append(Channel(connection, partial(deliver, self, rank)))
            self._channels[-1].send(assignment)

    def submit(self, requests: list[Request]) -> None:
        if not self.in_flight:  # an idle worker has had nothing to say
            self._heard_at = self._clock.now()
        self.in_flight |= {request.id: request for request in requests}
        self.credit = 0
        self.send(messages.Work(tuple(requests)))

    def abort(self, ids: Collection[int]) -> None:
        here = frozenset(id for id in ids if self.in_flight.pop(id, None))
        if here:
            self.send(messages.Cancel(here))

    def rebudget(self, limits: BatchLimits, budgets_bytes: tuple[int, ...]) -> None:
        self.limits = limits
        self.was_rebudgeted = True
        self.unanswered_rebudgets += self.assignment.ranks
        self.send(messages.Rebudget(limits, budgets_bytes))

    @property
    def is_streaming(self) -> bool:
        """True if a client has seen part of an answer here. In 16 bits, it might come out otherwise if redone."""
        return any(isinstance(request, GenerateRequest) and request.stream for request in self.in_flight.values())

    def send(self, message: ToWorker) -> None:
        """Send to the driver rank."""
        self._channels[self.assignment.driver].send(message)

    def handle(self, rank: int, message: FromWorker | Closed) -> None:
        """Note what a message says of the replica's state."""
        now = self._clock.now()
        if self.ready and self.in_flight and rank == self.assignment.driver:
            self._longest_step_seconds = max(self._longest_step_seconds, now - self._heard_at)
        self._heard_at = now
        match message:
            case messages.Loaded():
                self._loaded[rank] = message
            case messages.Trying(path):
                self._trials[rank] = path
            case messages.FastPathStatus(name, used=True):
                self.paths_in_use.add(name)
            case messages.IdleAdapter():
                self.idle_adapter_ranks.add(rank)
            case messages.Ready():
                self.ready = True
                self.load_seconds = now - self._started_at
            case messages.Credit(requests):
                self.credit = requests
            case messages.Rebudgeted():
                self.unanswered_rebudgets -= 1
            case Heartbeat(peaks):
                self.peaks_bytes[rank : rank + len(peaks)] = peaks
                self.held_bytes[rank : rank + len(message.held_bytes)] = message.held_bytes
                if rank == self.assignment.driver:
                    self.heartbeat = message
            case Fault():
                self.faults[rank] = replace(message, trial=self._trials.get(rank))
            case Closed():
                self.closed.append(rank)

    def hang(self, hang_seconds: float) -> Fault | None:
        """A fault, if the replica has work and has been silent for too long."""
        silent_seconds = self._clock.now() - self._heard_at
        if self.ready and not self.in_flight:
            return None
        if self.ready:
            limit = max(hang_seconds, STEP_PATIENCE * self._longest_step_seconds)
        else:
            limit = LOAD_PATIENCE * hang_seconds
            if not self._loaded:  # a quantized or remote-code checkpoint loads without reporting progress
                limit += self.assignment.checkpoint.weight_file_bytes / SLOW_LOAD_BYTES_PER_SECOND
        if silent_seconds <= limit:
            return None
        text = f"the worker said nothing for {limit:.0f} s"
        if any(map(_is_suspended, self.pids)):
            return Fault("suspended", text)
        return Fault("hang", text, trial=next(filter(None, self._trials.values()), None))

    def cause_of_death(self) -> Fault:
        """The most telling of the ranks' faults. When one rank fails, the others crash for want of it."""
        for fault in self.faults.values():
            if fault.kind not in ("crash", "kernel"):
                return fault
        silent = [rank for rank in self.closed if rank not in self.faults]
        for fault in filter(None, map(self._exit_fault, silent)):
            return fault
        ordinary = Fault("crash", "the worker ended by itself")
        return min(self.faults.values(), key=lambda fault: fault.kind != "kernel", default=ordinary)

    def _exit_fault(self, rank: int) -> Fault | None:
        """Say how a rank ended that sent no fault. None for a follower, which leaves quietly when its driver has."""
        process = self._processes[rank]
        process.join(2)
        exit_code = process.exitcode or 0
        if exit_code == 0:
            return None
        is_own_doing = exit_code > 0 or -exit_code in FAULT_SIGNALS
        text = f"the worker (pid {process.pid}) {_exit_text(exit_code)}"
        return Fault("kernel" if is_own_doing else "crash", text, trial=self._trials.get(rank))

    def first_to_fail(self) -> Device:
        """The device whose process went first."""
        return self.devices[next(iter(self.closed or self.faults), 0)]

    def device_trying(self, path: str) -> Device:
        """The device of a rank that is in this path's trial: one that has failed, if any has."""
        ranks = (*self.faults, *self.closed, *self._trials)
        return self.devices[next(rank for rank in ranks if self._trials.get(rank) == path)]

    def unallocated_bytes(self) -> list[int]:
        """For each device, what the replica will take but has not yet, so that NVML does not show it."""
        if self.ready:
            return [0] * len(self.devices)
        amounts = []
        for index, placement in enumerate(self.assignment.replica.placements):
            loaded = self._loaded.get(min(index, self.assignment.ranks - 1), messages.Loaded(0, 0))
            share = loaded.done_bytes / max(1, loaded.total_bytes)
            amounts.append(placement.footprint.budget_bytes - int(placement.footprint.weights_bytes * share))
        return amounts

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes if process.pid]

    def family_pids(self) -> list[int]:
        """The workers' pids, and those of the processes that they have started."""
        return [*self.pids, *(child.pid for child in self._children())]

    def statuses(self) -> Iterator[WorkerStatus]:
        for rank, pid in enumerate(self.pids):
            placements = self.assignment.placements(rank)
            loaded = self._loaded.get(rank, messages.Loaded(0, 0))
            yield WorkerStatus(
                label=devices_label([placement.device for placement in placements]),
                state=self._state(),
                loaded_bytes=loaded.done_bytes,
                load_bytes=loaded.total_bytes,
                sequences=self.heartbeat.sequences,
                most_sequences=self.heartbeat.max_num_seqs or self.batch.sequences,
                kv_share=self.heartbeat.kv_share,
                predicted_peak_bytes=sum(placement.footprint.peak_bytes for placement in placements),
                measured_peak_bytes=sum(self.peaks_bytes[rank : rank + len(placements)]),
                pids=(pid,),
            )

    def ask_to_stop(self) -> None:
        for channel in self._channels:
            channel.send(messages.Stop())

    def kill(self) -> None:
        for child in self._children():
            with contextlib.suppress(psutil.Error):
                child.kill()
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join(5)  # one that is stuck in the driver may never go
        self._folder.remove()

    def _state(self) -> WorkerState:
        if not self.ready:
            return "loading"
        return "working" if self.in_flight else "idle"

    def _children(self) -> list[psutil.Process]:
        """The ranks that a backend has started by itself."""
        with contextlib.suppress(psutil.Error):
            if self.assignment.backend.spawns_workers and self._processes[0].is_alive():
                return psutil.Process(self.pids[0]).children(recursive=True)
        return []

    def _spawned(self) -> Iterator[tuple[SpawnProcess, Connection]]:
        import torch.multiprocessing

        keep_working_folder()
        context = torch.multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        assignment = self.assignment
        ranks = range(assignment.ranks)
        driver_to_others = [(assignment.driver, rank) for rank in ranks if rank != assignment.driver]
        through_host = list(combinations(ranks, 2)) if assignment.route == "host" else []
        commands = _pipes(context.Pipe, driver_to_others, len(ranks))
        tensors = _pipes(context.Pipe, through_host, len(ranks))
        for rank in ranks:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=main.main,
                args=(rank, WorkerPipes(theirs, commands[rank], tensors[rank]), os.getpid()),
                daemon=not assignment.backend.spawns_workers,  # a daemon may have no children
            )
            process.start()
            for end in (theirs, *commands[rank].values(), *tensors[rank].values()):
                end.close()  # or the other end would never see this process go
            yield process, ours


def _is_suspended(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _exit_text(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    if exit_code == -signal.SIGKILL:
        return f"was killed (signal {-exit_code})"
    return f"was killed by {signal.strsignal(-exit_code)} (signal {-exit_code})"


def _pipes(
    pipe: Callable[[], tuple[Connection, Connection]], pairs: list[tuple[int, int]], ranks: int
) -> list[dict[int, Connection]]:
    """For each rank, its ends of the pipes between these pairs, by the rank at the other end."""
    ends: list[dict[int, Connection]] = [{} for _ in range(ranks)]
    for one, other in pairs:
        ends[one][other], ends[other][one] = pipe()
    return ends
