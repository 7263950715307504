"""What `gpuplan doctor` measured on this user's devices, kept by device name for later plans."""

import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpuplan.planner.hardware.host import user_cache
from gpuplan.planner.hardware.types import Device, Speed

logger = logging.getLogger(__name__)

VERSION = 1


@dataclass(frozen=True)
class Calibration:
    """One device's measured rates and context size. For a CPU, the rates are those of one core."""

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
    """The saved calibrations, by device name. Empty if the file cannot be used: a plan can do without."""
    try:
        stored = json.loads(calibration_path().read_text())
        if stored["version"] != VERSION:
            logger.debug("ignoring a calibration file of version %r", stored["version"])
            return {}
        found = {name: Calibration(**entry) for name, entry in stored["devices"].items()}
        return {name: calibration for name, calibration in found.items() if _is_positive(calibration)}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.debug("no calibration is used: %r", error)
        return {}


def save_calibrations(measured: dict[str, Calibration]) -> Path:
    """Add `measured` to the saved calibrations. Raises OSError if it cannot, or if a newer gpuplan wrote the file."""
    path = calibration_path()
    version = _stored_version(path)
    if version is not None and version > VERSION:
        raise FileExistsError(
            f"{path} is a version {version} calibration, from a newer gpuplan. Upgrade gpuplan, or delete the file."
        )
    devices = {name: asdict(entry) for name, entry in (load_calibrations() | measured).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "devices": devices}, indent=2))
    return path


def _is_positive(calibration: Calibration) -> bool:
    return min(calibration.bytes_per_second, calibration.flops, calibration.context_bytes or 1) > 0


def _stored_version(path: Path) -> int | None:
    """The file's version, or None if it is missing or damaged, and so may be replaced."""
    try:
        return int(json.loads(path.read_text())["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError):
        return None
