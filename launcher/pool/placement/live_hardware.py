"""A snapshot of this machine that is fit to run on, by its driver and by torch's build."""

import os
from dataclasses import replace

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.batch_job import NEEDS_GPUS
from gpuplan.launcher.pool.placement.software import installed_torch
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.torch_build import TorchBuild, find_mismatch
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Constraints
from gpuplan.planner.search.options import offered_devices


def live_hardware(constraints: Constraints) -> Hardware:
    """A snapshot to run on. Cards that cannot be used stop the run: the CPU is never a silent stand-in."""
    hardware = snapshot(constraints.devices, constraints.min_devices)
    if hardware.fault:
        raise GpuplanError(
            " ".join([hardware.fault, *hardware.notes, "To run on the CPU instead, pass `--devices cpu`."])
        )
    _check_batch_jobs_gpus(hardware)
    if hardware.devices[0].kind == "cpu":
        return hardware
    return runnable_hardware(installed_torch(), hardware, constraints.devices)


def _check_batch_jobs_gpus(hardware: Hardware) -> None:
    """Stop a job that `submit` planned for GPUs, if it has none or could only take those of others."""
    need = os.environ.get(NEEDS_GPUS)
    grants = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")
    is_ungranted = need == "granted" and "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, grants))
    if need and (hardware.devices[0].kind == "cpu" or is_ungranted):
        raise GpuplanError(
            "this job was planned for GPUs, but has none. Check its directives and its node; "
            "to run on the CPU, submit it with `--devices cpu`."
        )


def runnable_hardware(build: TorchBuild, hardware: Hardware, setting: str | None) -> Hardware:
    """Drop the cards that `build` has no kernels for. Raise if `--devices` names one, or if none is left."""
    try:
        cards = offered_devices(hardware, setting)
    except BadInput:  # the planner reports a wrong flag, and a card that dies in a run must not hide the others
        return hardware
    mismatch = find_mismatch(build, hardware, cards)
    if mismatch is None:
        return hardware
    numbers = ",".join(card.number for card in mismatch.usable)
    if mismatch.usable and not setting:
        note = f"{mismatch.cause} Using only `--devices {numbers}`.\n  {mismatch.fix}"
        return replace(hardware, devices=mismatch.usable, notes=(*hardware.notes, note))
    raise GpuplanError(f"{mismatch.cause}\n  {mismatch.fix}\n  Or pass `--devices {numbers or 'cpu'}`.")
