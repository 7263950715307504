"""A process on each device, which measures it and then trades a test pattern with each of the others."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from multiprocessing.connection import Connection, wait
from typing import Any

from gpuplan.errors import first_line
from gpuplan.launcher.worker.entry import die_with
from gpuplan.planner.calibration import Calibration
from gpuplan.planner.hardware import Device
from gpuplan.planner.snapshot import snapshot
from gpuplan.planner.timing import EFFICIENCY
from gpuplan.units import MIB

PATIENCE_SECONDS = 120
CONTEXT_GROWTH = 1.25  # a whole model loads more kernels than the probe does
Pair = tuple[int, int]


@dataclass
class Findings:
    calibrations: dict[int, Calibration] = field(default_factory=dict)
    links: dict[Pair, bool] = field(default_factory=dict)  # whether the pattern arrived whole
    trouble: str | None = None


def probe(devices: Sequence[Device], pairs: Sequence[Pair] | None = None) -> Findings:
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    pairs = list(permutations(range(len(devices)), 2)) if pairs is None else pairs
    findings, processes, ends = Findings(), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(len(devices)):
                ours, theirs = context.Pipe()
                arguments = (devices, rank, pairs, f"{folder}/meeting", theirs, os.getpid())
                processes.append(context.Process(target=_main, args=arguments, daemon=True))
                processes[-1].start()
                theirs.close()
                ends.append(ours)
            while not findings.trouble and (
                len(findings.calibrations) < len(devices) or len(findings.links) < len(pairs)
            ):
                _listen(ends, findings)
        finally:
            for process in processes:
                process.kill()
                process.join(5)
    return findings


def _listen(ends: list[Any], findings: Findings) -> None:
    if not (ready := wait(ends, PATIENCE_SECONDS)):
        findings.trouble = f"no answer in {PATIENCE_SECONDS} s"
    for end in (end for end in ends if end in ready):
        try:
            message = end.recv()
        except EOFError:
            message = "a probe process died"
        if isinstance(message, Calibration):
            findings.calibrations[ends.index(end)] = message
        elif isinstance(message, str):
            findings.trouble = findings.trouble or message
        else:
            findings.links[message[0]] = message[1]


def _main(
    devices: Sequence[Device], rank: int, pairs: Sequence[Pair], meeting: str, parent: Connection, parent_pid: int
) -> None:
    die_with(parent_pid)
    gpus = [device.uuid for device in devices if device.kind == "cuda"]
    os.environ.update(
        CUDA_VISIBLE_DEVICES=",".join(gpus), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )
    import torch
    import torch.distributed as dist

    from gpuplan.launcher.engine.links import PATTERN_SIZES, DirectLinks, pattern

    try:
        place = torch.device("cuda", rank) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(place)
        parent.send(_measure(devices[rank], place))
        if pairs:
            DirectLinks(rank, len(devices), 1, place, "nccl" if gpus else "gloo", meeting)
        for source, target in pairs:
            sent = [pattern(size, source).to(place) for size in PATTERN_SIZES]
            got = [torch.zeros_like(tensor) for tensor in sent]
            for tensor, buffer in zip(sent, got, strict=True):
                if rank in (source, target):
                    dist.send(tensor, target) if rank == source else dist.recv(buffer, source)
            if rank == target:
                parent.send(((source, target), all(map(torch.equal, sent, got))))
    except Exception as error:
        parent.send(f"{devices[rank].label}: {first_line(error)}")
    parent.recv()  # until it is killed: leaving would break the links that others are still testing


def _measure(device: Device, place: Any) -> Calibration:
    """Rates are stored as a data sheet would give them, which is what the planner discounts."""
    import torch

    on_gpu = device.kind == "cuda"
    side, dtype = (4096, torch.float16) if on_gpu else (768, torch.float32)
    block = torch.ones(256 * MIB // 4, device=place)
    matrix = torch.randn(side, side, device=place).to(dtype)
    heads = matrix[:256, :512].reshape(1, 8, 256, 64)

    def seconds(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            work().flatten()[0].item()  # waits for the device
            times.append(time.perf_counter() - started)
        return min(times)

    seconds(lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads))
    bytes_per_second = block.nbytes / seconds(block.sum) / EFFICIENCY
    flops = 2 * side**3 / seconds(lambda: matrix @ matrix) / EFFICIENCY
    return Calibration(
        bytes_per_second, flops, _context_bytes(device, torch.cuda.memory_reserved()) if on_gpu else None
    )


def _context_bytes(before: Device, reserved_bytes: int) -> int | None:
    """Our own line in NVML's list; where a container hides that, the fall in free memory on an idle card."""
    now = next(device for device in snapshot().devices if device.uuid == before.uuid)
    own = next((process.used_bytes for process in now.processes if process.pid == os.getpid()), None)
    held = own or (0 if before.busy else before.free_bytes - now.free_bytes)
    return int((held - reserved_bytes) * CONTEXT_GROWTH) if 0 < held - reserved_bytes < 2048 * MIB else None
