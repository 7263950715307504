"""A replica's processes, as the supervisor sees them. They start together and die together."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from multiprocessing.connection import Connection

import psutil

from gpuplan.launcher.ipc import messages
from gpuplan.launcher.ipc.channel import Channel
from gpuplan.launcher.ipc.events import WorkerStatus
from gpuplan.launcher.ipc.messages import Assignment, Fault, Heartbeat
from gpuplan.launcher.pool.tempdir import ReplicaTempDir
from gpuplan.launcher.request import Request
from gpuplan.launcher.worker import main
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import devices_label

LOAD_PATIENCE = 5  # times the hang limit: imports from a network mount say nothing for minutes
STEP_PATIENCE = 10  # times the longest step so far
Deliver = Callable[["ReplicaHandle", int, object], None]  # a message, and the rank that sent it


class ReplicaHandle:
    def __init__(self, assignment: Assignment, scratch: ReplicaTempDir, deliver: Deliver) -> None:
        self.assignment, self._scratch = assignment, scratch
        self.label = assignment.replica.label
        self.devices = assignment.replica.devices
        self.ready = False
        self.wanted = 0
        self.held: dict[int, Request] = {}
        self.faults: dict[int, Fault] = {}
        self.closed: list[int] = []  # ranks whose processes have gone, first to last
        self.heartbeat = Heartbeat(())
        self.peaks_bytes = [0] * len(self.devices)
        self._loaded: dict[int, messages.Loaded] = {}
        self._heard_at = time.monotonic()
        self._longest_step_seconds = 0.0
        self._start(deliver)

    def give(self, requests: list[Request]) -> None:
        if not self.held:
            self._heard_at = time.monotonic()
        self.held |= {request.id: request for request in requests}
        self.wanted = 0
        self.tell(messages.Work(tuple(requests)))

    def tell(self, message: object) -> None:
        self._channels[self.assignment.driver].send(message)

    def heard(self, rank: int, message: object) -> None:
        now = time.monotonic()
        if self.ready and self.held and rank == self.assignment.driver:
            self._longest_step_seconds = max(self._longest_step_seconds, now - self._heard_at)
        self._heard_at = now
        match message:
            case messages.Loaded():
                self._loaded[rank] = message
            case messages.Ready():
                self.ready = True
            case messages.Credit(requests):
                self.wanted = requests
            case Heartbeat(peaks):
                self.peaks_bytes[rank : rank + len(peaks)] = peaks
                if rank == self.assignment.driver:
                    self.heartbeat = message
            case Fault():
                self.faults[rank] = message

    def hang(self, hang_seconds: float) -> Fault | None:
        limit = (
            max(hang_seconds, STEP_PATIENCE * self._longest_step_seconds)
            if self.ready
            else LOAD_PATIENCE * hang_seconds
        )
        # A quantized or remote-code checkpoint loads without progress, so its size sets its time.
        if not self.ready and not self._loaded:
            limit += self.assignment.checkpoint.weight_file_bytes / 50e6
        if (self.held or not self.ready) and time.monotonic() - self._heard_at > limit:
            return Fault("hang", f"the worker said nothing for {limit:.0f} s")
        return None

    def cause_of_death(self) -> Fault:
        """When one rank fails, the others fail for want of it. The most telling fault is the cause."""
        telling = [fault for fault in self.faults.values() if fault.kind != "crash"]
        silent = [rank for rank in self.closed if rank not in self.faults]
        if telling or not silent:
            return (telling or list(self.faults.values()))[0]
        process = self._processes[silent[0]]
        process.join(2)
        code = process.exitcode or 0
        how = (
            f"was killed by {signal.strsignal(-code)!s} (signal {-code})" if code < 0 else f"exited with status {code}"
        )
        return Fault("crash", f"the worker (pid {process.pid}) {how.replace('by Killed ', '')}")

    def unclaimed(self) -> list[tuple[Device, int]]:
        """What it will take but has not yet, so that NVML does not show it."""
        if self.ready:
            return []
        placements = self.assignment.replica.placements
        loaded = [self._loaded.get(min(at, self.assignment.ranks - 1)) for at in range(len(placements))]
        shares = [entry.done_bytes / max(1, entry.total_bytes) if entry else 0 for entry in loaded]
        return [
            (p.device, p.footprint.budget_bytes - int(p.footprint.weights_bytes * share))
            for p, share in zip(placements, shares, strict=True)
        ]

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes if process.pid]

    def offspring(self) -> list[psutil.Process]:
        """The processes that vLLM has started."""
        with contextlib.suppress(psutil.Error):
            if self.assignment.path == "vllm" and self._processes[0].is_alive():
                return psutil.Process(self.pids[0]).children(recursive=True)
        return []

    def statuses(self) -> Iterator[WorkerStatus]:
        for rank, pid in enumerate(self.pids):
            placements, loaded = self.assignment.placements(rank), self._loaded.get(rank, messages.Loaded(0, 0))
            yield WorkerStatus(
                devices_label([placement.device for placement in placements]),
                "loading" if not self.ready else "working" if self.held else "idle",
                loaded.done_bytes,
                loaded.total_bytes,
                self.heartbeat.sequences,
                self.heartbeat.most_sequences or self.assignment.replica.batch.sequences,
                self.heartbeat.kv_share,
                sum(placement.footprint.peak_bytes for placement in placements),
                sum(self.peaks_bytes[rank : rank + len(placements)]),
                (pid,),
            )

    def ask_to_stop(self) -> None:
        for channel in self._channels:
            channel.send(messages.Stop())

    def kill(self) -> None:
        for child in self.offspring():
            with contextlib.suppress(psutil.Error):
                child.kill()
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join(5)  # one that is stuck in the driver may never go
        self._scratch.remove()

    def _start(self, deliver: Deliver) -> None:
        import torch.multiprocessing

        context = torch.multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ranks, driver = range(self.assignment.ranks), self.assignment.driver
        orders = _pipes(context.Pipe, [(driver, rank) for rank in ranks if rank != driver], len(ranks))
        through_host = list(combinations(ranks, 2)) if self.assignment.route == "host" else []
        tensors = _pipes(context.Pipe, through_host, len(ranks))
        self._processes, self._channels = [], []
        for rank in ranks:
            ours, theirs = context.Pipe()
            pipes = main.WorkerPipes(theirs, orders[rank], tensors[rank])
            childless = self.assignment.path != "vllm"  # as a daemon must be
            process = context.Process(target=main.main, args=(rank, pipes, os.getpid()), daemon=childless)
            process.start()
            for end in (theirs, *orders[rank].values(), *tensors[rank].values()):
                end.close()  # or the other end would never see this process go
            self._processes.append(process)
            self._channels.append(Channel(ours, partial(deliver, self, rank)))
            self._channels[-1].send(self.assignment)


def _pipes(
    pipe: Callable[[], tuple[Connection, Connection]], pairs: list[tuple[int, int]], ranks: int
) -> list[dict[int, Connection]]:
    ends: list[dict[int, Connection]] = [{} for _ in range(ranks)]
    for one, other in pairs:
        ends[one][other], ends[other][one] = pipe()
    return ends
