"""Run a function in short-lived processes that see the devices, and collect what they report.

A bad link can hang a process inside the driver, so the doctor's own process never touches a card.
"""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from gpuplan.errors import first_line
from gpuplan.launcher.worker.main import die_with
from gpuplan.planner.hardware.types import Device

START_SECONDS = 600.0  # imports from a network mount can take minutes
SILENCE_SECONDS = 60.0  # between two reports, once every process has started


@dataclass(frozen=True)
class ProbeRank:
    """What one of the processes is given."""

    rank: int
    devices: Sequence[Device]  # CUDA numbers them in this order
    store_path: str  # for a rendezvous
    report: Callable[[Any], None]


@dataclass(frozen=True)
class _Started:
    pass


@dataclass(frozen=True)
class _Finished:
    pass


@dataclass(frozen=True)
class _Failed:
    message: str


def run_processes(
    work: Callable[[ProbeRank], None],
    devices: Sequence[Device],
    ranks: int,
    environment: Mapping[str, str] | None = None,
    silence_seconds: float = SILENCE_SECONDS,
) -> tuple[list[Any], str | None]:
    """Return the processes' reports, and what stopped them early, if anything did."""
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in devices if device.kind == "cuda"),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **(environment or {}),
    }
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                arguments = (work, rank, devices, f"{folder}/store", variables, theirs, os.getpid())
                process = context.Process(target=_main, args=arguments, daemon=True)
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _collect(pipes, silence_seconds)
        finally:
            for process in processes:
                process.kill()
                process.join(5)


def _collect(pipes: list[Any], silence_seconds: float) -> tuple[list[Any], str | None]:
    """The short timeout starts with the last process, so that import skew is never taken for a hung link."""
    reports: list[Any] = []
    started = finished = 0
    while finished < len(pipes):
        timeout_seconds = START_SECONDS if started < len(pipes) else silence_seconds
        ready = wait(pipes, timeout_seconds)
        if not ready:
            return reports, f"no answer in {timeout_seconds:.0f} s"
        for pipe in (pipe for pipe in pipes if pipe in ready):
            try:
                message = pipe.recv()
            except EOFError:
                return reports, "a probe process died"
            match message:
                case _Started():
                    started += 1
                case _Finished():
                    finished += 1
                case _Failed(trouble):
                    return reports, trouble
                case _:
                    reports.append(message)
    return reports, None


def _main(
    work: Callable[[ProbeRank], None],
    rank: int,
    devices: Sequence[Device],
    store_path: str,
    variables: dict[str, str],
    parent: Connection,
    parent_pid: int,
) -> None:
    die_with(parent_pid)
    os.environ.update(variables)
    import torch

    try:
        if devices[rank].kind == "cuda":
            torch.cuda.set_device(rank)  # before anything opens a context on the first card
        parent.send(_Started())
        work(ProbeRank(rank, devices, store_path, parent.send))
        parent.send(_Finished())
    except Exception as error:
        parent.send(_Failed(f"{devices[rank].label}: {first_line(error)}"))
    parent.recv()  # until it is killed: leaving would break the links that others are still testing
