"""The doctor's checks, in the order that they are run and shown."""

import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from itertools import permutations
from pathlib import Path
from typing import Literal

from gpuplan.errors import GpuplanError
from gpuplan.launcher.doctor.probe import probe
from gpuplan.launcher.doctor.trials import LAYERS, Outcome, Trials
from gpuplan.launcher.messages import GRAPHS, VARLEN, Shortcut
from gpuplan.launcher.placer import live_hardware
from gpuplan.planner.calibration import save_calibrations
from gpuplan.planner.choices import offered_devices
from gpuplan.planner.hardware import Device
from gpuplan.planner.plan import Limits, Placement
from gpuplan.planner.snapshot import snapshot
from gpuplan.units import GIB, size

LEAST_FREE_BYTES = 3 * GIB
EXACT = Limits(dtype="float32", replicas=1)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "FAILED", "untested"]
    detail: str


def examine(setting: str | None) -> Iterator[Check]:
    versions = ", ".join(f"{name} {version(name)}" for name in ("gpuplan", "torch", "transformers", "accelerate"))
    yield Check("software", "ok", f"Python {platform.python_version()}, {versions}")
    try:
        hardware = live_hardware(Limits(devices=setting))
    except GpuplanError as error:
        yield Check("driver and torch", "FAILED", str(error))
        return
    if hardware.devices[0].kind == "cpu":
        hardware = hardware if len(hardware.devices) > 1 else snapshot("cpu:2")
        yield Check("driver and torch", "untested", "no GPU is used, so CUDA and NCCL are not tested")
    else:
        yield Check("driver and torch", "ok", " ".join([f"driver {hardware.driver}.", *hardware.notes]))
    devices = []
    for device in offered_devices(hardware, setting):
        if device.closed or (device.kind == "cuda" and device.free_bytes < LEAST_FREE_BYTES):
            yield Check(device.label, "untested", f"it is in use, with {size(device.free_bytes)} free")
        else:
            devices.append(device)
    whole = [device for device in devices if device.mig_slice is None] or devices[:1]  # a process gets one slice
    if not whole:
        return
    yield from _probed(whole)
    with tempfile.TemporaryDirectory() as folder:
        yield from _jobs(Trials(Path(folder), hardware), whole)


def _probed(devices: Sequence[Device]) -> Iterator[Check]:
    findings = probe(devices)
    for rank, device in enumerate(devices):
        if measured := findings.calibrations.get(rank):
            context = f", context {size(measured.context_bytes)}" if measured.context_bytes else ""
            rates = f"{measured.bytes_per_second / 1e9:.0f} GB/s, {measured.flops / 1e12:.3g} TFLOP/s"
            yield Check(device.label, "ok", f"{device.name}: {rates}{' a core' * (device.kind == 'cpu')}{context}")
        else:
            yield Check(device.label, "FAILED", f"{device.name}: {findings.trouble}")
    pairs = list(permutations(range(len(devices)), 2))
    backend = "NCCL" if devices[0].kind == "cuda" else "gloo"
    stuck = next((pair for pair in pairs if pair not in findings.links), None)
    for one, other in (pair for pair in pairs if pair == stuck or findings.links.get(pair) is False):
        why = findings.trouble if (one, other) == stuck else "the pattern arrived corrupted"
        yield Check(
            f"link {devices[one].number} -> {devices[other].number}", "FAILED", f"{why}; runs go through host memory"
        )
    if not pairs:
        yield Check("links (NCCL)", "untested", "there is one GPU; its two workers below talk over gloo")
    elif good := sum(findings.links.values()):
        yield Check(f"links ({backend})", "ok", f"{good} of {len(pairs)} directions carried the pattern whole")
    # A card that someone is computing on measures slow, and that must not outlast their job.
    idle = {devices[rank].name: found for rank, found in findings.calibrations.items() if not devices[rank].busy}
    try:
        yield Check("calibration", "ok" if idle else "untested", f"saved in {save_calibrations(idle)}")
    except OSError as error:
        yield Check("calibration", "FAILED", f"cannot save it: {error}")


def _jobs(trials: Trials, devices: list[Device]) -> Iterator[Check]:
    expected = trials.plain_tokens()

    def check(name: str, run: Callable[[], Outcome], judge: Callable[[Outcome], tuple[bool, str]]) -> Check:
        try:
            passed, detail = judge(run())
        except GpuplanError as error:
            passed, detail = False, str(error)
        return Check(name, "ok" if passed else "FAILED", detail)

    def same(outcome: Outcome) -> tuple[bool, str]:
        equal = sum(a == b for a, b in zip(outcome.tokens, expected, strict=True))
        events = "".join(f"; {recovery.text}" for recovery in outcome.recoveries[:1])
        return equal == len(expected), f"{equal} of {len(expected)} answers equal plain `generate`'s{events}"

    def recovered(outcome: Outcome) -> tuple[bool, str]:
        passed, detail = same(outcome)
        return passed and any(recovery.kind == "out_of_memory" for recovery in outcome.recoveries), detail

    first = devices[:1]
    yield check("one device", lambda: trials.run(first, EXACT), same)
    # With one card, two workers share it: planned on two halves, and then both placed on the card itself.
    half = replace(devices[0], free_bytes=devices[0].free_bytes // 2)
    several = devices if len(devices) > 1 else [half, replace(half, uuid="twin")]

    def untwinned(placement: Placement) -> Placement:
        return replace(placement, device=half) if placement.device.uuid == "twin" else placement

    n = min(len(several), LAYERS)
    for replicas, pipeline, tensor in [(n, 1, 1), (1, n, 1), (1, 1, 2), *[(1, 2, 2), (2, 2, 1)] * (n >= 4)]:
        limits = replace(EXACT, replicas=replicas, pipeline=pipeline, tensor=tensor)
        name = " x ".join(
            f"{k} {v}" for k, v in (("replicas", replicas), ("pipeline", pipeline), ("tensor", tensor)) if v > 1
        )
        yield check(name, partial(trials.run, several, limits, alter=untwinned), same)
    yield check("out-of-memory recovery", lambda: trials.run(first, EXACT, 2000, _starved), recovered)
    usual = cache(lambda: trials.run(first, Limits(replicas=1), 1000))  # in the device's own dtype
    yield check("memory prediction", usual, _within_budget)
    for name, (applies, needs) in {
        GRAPHS: (first[0].kind == "cuda", "a GPU"),
        VARLEN: ((first[0].capability or (0, 0)) >= (8, 0), "a GPU of compute capability 8.0 or later"),
    }.items():
        yield check(name, usual, partial(_taken, name)) if applies else Check(name, "untested", f"it needs {needs}")


def _taken(name: str, outcome: Outcome) -> tuple[bool, str]:
    verdict = outcome.shortcuts.get(name) or Shortcut(name, False, "it was not tried")
    return verdict.used, verdict.detail + "; runs do without it, more slowly" * (not verdict.used)


def _starved(placement: Placement) -> Placement:
    """A budget with room for only a fifth of the KV pool that the worker will ask for."""
    footprint = placement.footprint
    return replace(
        placement, footprint=replace(footprint, peak_bytes=footprint.peak_bytes - footprint.kv_bytes * 4 // 5)
    )


def _within_budget(outcome: Outcome) -> tuple[bool, str]:
    placement, measured = outcome.peaks[0]
    predicted = placement.footprint.peak_bytes
    passed = measured <= placement.footprint.budget_bytes and not outcome.recoveries and all(outcome.tokens)
    return passed, f"predicted {size(predicted)}, measured {size(measured)} ({measured / predicted - 1:+.0%})"
