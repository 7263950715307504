"""The doctor's checks, in the order that they are run and shown."""

import platform
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpuplan.errors import GpuplanError
from gpuplan.launcher.doctor.check import Check
from gpuplan.launcher.doctor.job_checks import JobChecks
from gpuplan.launcher.doctor.link_checks import copy_checks, link_checks
from gpuplan.launcher.doctor.probe import Findings, probe
from gpuplan.launcher.doctor.smoke_tests import Trials
from gpuplan.launcher.pool.placement.live_hardware import live_hardware
from gpuplan.launcher.pool.placement.software import installed_torch
from gpuplan.planner.hardware.calibration import load_calibrations, save_calibrations
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.packages import package_version
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.plan import Constraints
from gpuplan.planner.search.options import offered_devices
from gpuplan.units import GIB, size

MIN_FREE_BYTES = 3 * GIB
PACKAGES = ("gpuplan", "torch", "transformers", "accelerate")


def run_checks(setting: str | None, without: frozenset[str] = frozenset()) -> Iterator[Check]:
    """Run every check on the devices that `setting`, the `--devices` flag, names."""
    versions = ", ".join(f"{name} {package_version(name)}" for name in PACKAGES)
    yield Check("software", "ok", f"Python {platform.python_version()}, {versions}")
    try:
        hardware = live_hardware(Constraints(devices=setting))
    except GpuplanError as error:
        yield Check("driver and torch", "FAILED", str(error))
        return
    yield _driver(hardware)
    if hardware.devices[0].kind == "cpu" and len(hardware.devices) == 1:
        hardware = snapshot("cpu:2")
    free = []
    for device in offered_devices(hardware, setting):
        if device.closed or (device.kind == "cuda" and device.free_bytes < MIN_FREE_BYTES):
            yield Check(device.label, "untested", f"it is in use, with {size(device.free_bytes)} free")
        else:
            free.append(device)
    devices = [device for device in free if device.mig_slice is None] or free[:1]  # a process gets one slice
    if not devices:
        return
    findings = probe(devices)
    for rank, device in enumerate(devices):
        yield _rates(device, rank, findings)
    yield from link_checks(devices, findings)
    yield from copy_checks(devices)
    with tempfile.TemporaryDirectory() as folder:
        jobs = JobChecks(Trials(Path(folder), hardware, without), devices)
        yield from jobs
    yield store_calibration(devices, findings, jobs.contexts_bytes)


def _driver(hardware: Hardware) -> Check:
    if hardware.devices[0].kind == "cpu":
        return Check("driver and torch", "untested", "no GPU is used, so CUDA and NCCL are not tested")
    build = installed_torch()
    kernels = " ".join(build.archs) or "cards that it does not list"
    summary = f"driver {hardware.driver}; torch {build.version}, with kernels for {kernels}."
    return Check("driver and torch", "ok", " ".join([summary, *hardware.notes]))


def _rates(device: Device, rank: int, findings: Findings) -> Check:
    measured = findings.calibrations.get(rank)
    if measured is None:
        return Check(device.label, "FAILED", f"{device.name}: {findings.trouble}")
    rates = f"{measured.bytes_per_second / 1e9:.0f} GB/s, {measured.flops / 1e12:.3g} TFLOP/s"
    if device.kind == "cpu":
        rates += " a core"
    if measured.link_share:
        link = device.host_link
        rates += f", {measured.link_share * link.bytes_per_second / 1e9:.3g} GB/s from the host over {link}"
    return Check(device.label, "ok", f"{device.name}: {rates}")


def store_calibration(devices: Sequence[Device], findings: Findings, contexts_bytes: dict[str, int]) -> Check:
    """Save each idle device's rates and context. A context that could not be measured keeps its earlier value."""
    earlier = {name: calibration.context_bytes for name, calibration in load_calibrations().items()}
    contexts = earlier | contexts_bytes
    measured = {
        devices[rank].name: replace(rates, context_bytes=contexts.get(devices[rank].name))
        for rank, rates in findings.calibrations.items()
        if not devices[rank].busy  # it measures slow, and that must not outlast the other job
    }
    if not measured:
        return Check("calibration", "untested", "no idle device was measured, so nothing is saved")
    try:
        return Check("calibration", "ok", f"saved in {save_calibrations(measured)}")
    except OSError as error:
        return Check("calibration", "FAILED", f"cannot save it: {error}")
