"""What `gpuplan doctor` measured on this user's devices, kept by device name for later plans."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpuplan.planner.hardware.host import user_cache
from gpuplan.planner.hardware.types import Device, Speed

VERSION = 1


@dataclass(frozen=True)
class Calibration:
    """For a CPU, the rates are those of one core."""

    bytes_per_second: float
    flops: float
    context_bytes: int | None = None

    @property
    def speed(self) -> Speed:
        return Speed(self.bytes_per_second, self.flops)

    def applied_to(self, device: Device) -> Device:
        return replace(device, speed=self.speed, context_bytes=self.context_bytes or device.context_bytes)


def calibration_path() -> Path:
    return user_cache() / "gpuplan" / "calibration.json"


def load_calibrations() -> dict[str, Calibration]:
    """None, if the file is missing or unreadable: a plan can do without."""
    try:
        stored = json.loads(calibration_path().read_text())
        if stored["version"] != VERSION:
            return {}
        found = {name: Calibration(**entry) for name, entry in stored["devices"].items()}
        return {n: c for n, c in found.items() if min(c.bytes_per_second, c.flops, c.context_bytes or 1) > 0}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def save_calibrations(measured: dict[str, Calibration]) -> Path:
    devices = {name: asdict(entry) for name, entry in (load_calibrations() | measured).items()}
    path = calibration_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "devices": devices}, indent=2))
    return path
