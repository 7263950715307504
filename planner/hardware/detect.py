"""This machine as it is now: its GPUs, or else its CPU."""

import re
from dataclasses import replace

from gpuplan.errors import BadInput
from gpuplan.planner.hardware.calibration import load_calibrations, load_speeds
from gpuplan.planner.hardware.failed_paths import with_failed_paths
from gpuplan.planner.hardware.host import CORE_SPEED, cpu_devices, cpu_model, read_host
from gpuplan.planner.hardware.nvml import read_gpus
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.hardware.types import names_cpu as names_cpu
from gpuplan.units import parse_bytes

MAX_CPU_DEVICES = 256
_CARDS = r"(cuda:|gpu:)?[0-9]{1,4}([-:][0-9]{1,4})?|(GPU|MIG)-\S*"


def snapshot(devices: str | None = None, cpu_count: int = 1) -> Hardware:
    """Read this machine's devices, with the user's calibrations and failed fast paths.

    `devices` is the flag of that name. `cpu_count` splits the CPU where the flag does not say how.
    """
    host = read_host()
    calibrations = load_calibrations()
    budget_bytes = None
    if devices and names_cpu(devices):
        cpu_count, budget_bytes = _cpu_setting(devices, cpu_count)
        hardware = Hardware((), host)
    else:
        hardware = read_gpus(host)
        if hardware.devices:
            gpus = (calibrations[d.name].applied_to(d) if d.name in calibrations else d for d in hardware.devices)
            return with_failed_paths(replace(hardware, devices=tuple(gpus), measured=load_speeds()))
        if not hardware.fault:
            hardware = replace(hardware, notes=(*hardware.notes, "No GPU found: using the CPU."))
    core = calibrations.get(cpu_model()[0])
    cpus = cpu_devices(host, cpu_count, budget_bytes, core.speed if core else CORE_SPEED)
    return with_failed_paths(replace(hardware, devices=cpus, measured=load_speeds()))


def check_devices_syntax(devices: str) -> None:
    """Refuse a value of `--devices` that could name no device on any machine."""
    if names_cpu(devices):
        _cpu_setting(devices, 1)
    elif devices and not all(re.fullmatch(_CARDS, entry.strip()) for entry in devices.split(",")):
        raise BadInput(f"`{devices[:80]}` names no devices. Write them like 2-7, 0,3 or cpu, or give UUIDs.")


def _cpu_setting(devices: str, default_count: int) -> tuple[int, int | None]:
    """Parse `cpu`, `cpu:2` or `cpu:2x1GiB` into a number of devices and each one's memory, if it is given."""
    match = re.fullmatch(r"cpu(?::(?:(\d+)(?:x(.+))?|(.+)))?", devices.strip(), re.IGNORECASE)
    try:
        if match:
            count = int(match[1] or default_count)
            budget = match[2] or match[3]
            budget_bytes = parse_bytes(budget) if budget else None
            if 0 < count <= MAX_CPU_DEVICES and budget_bytes != 0:
                return count, budget_bytes
    except ValueError:
        pass
    raise BadInput(f"--devices {devices}: write cpu, cpu:2 or cpu:2x1GiB (two devices of 1 GiB each).")
