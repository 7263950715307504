"""Measure each device, and send a test pattern between each pair: by torch.distributed, and by `Tensor.to`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from typing import Any

from gpuplan.launcher.doctor.processes import ProbeRank, run_processes
from gpuplan.planner.cost.rates import CPU_EFFICIENCY, FITTED
from gpuplan.planner.hardware.calibration import Calibration
from gpuplan.planner.hardware.types import Device
from gpuplan.units import MIB

Pair = tuple[int, int]  # source and target, as positions in the list of devices


@dataclass
class Findings:
    calibrations: dict[int, Calibration] = field(default_factory=dict)
    links: dict[Pair, bool] = field(default_factory=dict)  # whether the pattern arrived whole
    trouble: str | None = None  # what stopped the probe before its end


def all_pairs(devices: Sequence[Device]) -> list[Pair]:
    return [(source, target) for source, target in permutations(range(len(devices)), 2)]


def probe(devices: Sequence[Device], p2p: bool = True) -> Findings:
    """Measure the devices and test their links, with a process on each, as the native engine has."""
    environment = {} if p2p else {"NCCL_P2P_DISABLE": "1"}
    return _findings(*run_processes(_measure_and_send, devices, len(devices), environment))


def probe_copies(devices: Sequence[Device], through_host: bool = False) -> Findings:
    """Test card-to-card copies from one process, as accelerate makes them in the `generate` backend."""
    return _findings(*run_processes(partial(_copy, through_host=through_host), devices, ranks=1))


def _findings(reports: list[tuple[Any, Any]], trouble: str | None) -> Findings:
    findings = Findings(trouble=trouble)
    for key, value in reports:
        if isinstance(value, Calibration):
            findings.calibrations[key] = value
        else:
            findings.links[key] = value
    return findings


def _measure_and_send(member: ProbeRank) -> None:
    import torch
    import torch.distributed as dist

    from gpuplan.launcher.engine.distributed.communicator import PATTERN_SIZES, DistCommunicator, pattern

    rank, devices = member.rank, member.devices
    on_gpu = devices[rank].kind == "cuda"
    place = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    member.report((rank, _measure(place, devices[rank])))
    if len(devices) == 1:
        return
    DistCommunicator(rank, len(devices), 1, place, "nccl" if on_gpu else "gloo", member.store_path)
    for source, target in all_pairs(devices):
        patterns = [pattern(size, source) for size in PATTERN_SIZES]
        if rank == source:
            for sent in patterns:
                dist.send(sent.to(place), target)
        elif rank == target:
            buffers = [torch.zeros_like(sent, device=place) for sent in patterns]
            for buffer in buffers:
                dist.recv(buffer, source)
            whole = all(torch.equal(buffer.cpu(), sent) for buffer, sent in zip(buffers, patterns, strict=True))
            member.report(((source, target), whole))


def _copy(member: ProbeRank, through_host: bool) -> None:
    import torch

    from gpuplan.launcher.engine.distributed.communicator import LinkFault
    from gpuplan.launcher.engine.distributed.peer_copies import check_copy

    for source, target in all_pairs(member.devices):
        try:
            check_copy(torch.device("cuda", source), torch.device("cuda", target), through_host)
        except LinkFault:
            member.report(((source, target), False))
        else:
            member.report(((source, target), True))


def _measure(place: Any, device: Device) -> Calibration:
    """Time a read, a matrix product and a copy from the host.

    Rates are stored as a data sheet gives them, which the planner discounts.
    """
    import torch

    on_gpu = place.type == "cuda"
    side, dtype = (4096, torch.float16) if on_gpu else (768, torch.float32)
    block = torch.ones(256 * MIB // 4, device=place)
    matrix = torch.randn(side, side, device=place).to(dtype)

    def seconds(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            work().flatten()[0].item()  # waits for the device
            times.append(time.perf_counter() - started)
        return min(times)

    bytes_per_second = block.nbytes / seconds(block.sum) / (FITTED.weight_bandwidth if on_gpu else CPU_EFFICIENCY)
    flops = 2 * side**3 / seconds(lambda: matrix @ matrix) / (FITTED.matmul_flops if on_gpu else CPU_EFFICIENCY)
    if not on_gpu:
        return Calibration(bytes_per_second, flops)
    pinned = torch.zeros(block.shape, pin_memory=True)
    copy_rate = block.nbytes / seconds(lambda: block.copy_(pinned, non_blocking=True))
    return Calibration(bytes_per_second, flops, link_share=copy_rate / device.host_link.bytes_per_second)
