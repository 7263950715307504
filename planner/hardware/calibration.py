"""What has been measured on this user's devices, kept for later plans: by `doctor`, and by every run."""

import json
import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gpuplan.planner.hardware.host import user_cache
from gpuplan.planner.hardware.measured import AnswerLengths, MeasuredSpeed, Setting
from gpuplan.planner.hardware.types import Device, Speed

logger = logging.getLogger(__name__)

VERSION = 1
MAX_ENTRIES = 200  # of speeds, and of tasks' answer lengths: the newest

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Calibration:
    """One device's measured rates and context size. For a CPU, the rates are those of one core."""

    bytes_per_second: float
    flops: float
    context_bytes: int | None = None
    link_share: float | None = None  # of its PCIe link's rate: cards of one name may sit in unlike slots

    @property
    def speed(self) -> Speed:
        return Speed(self.bytes_per_second, self.flops)

    def applied_to(self, device: Device) -> Device:
        return replace(
            device,
            speed=self.speed,
            context_bytes=self.context_bytes or device.context_bytes,
            link_share=self.link_share or device.link_share,
        )


def calibration_path() -> Path:
    return user_cache() / "gpuplan" / "calibration.json"


def load_calibrations() -> dict[str, Calibration]:
    """The devices' rates, by name."""
    return _section("devices", _calibration)


def save_calibrations(measured: dict[str, Calibration]) -> Path:
    """Add `measured` to the saved calibrations. Raises OSError if it cannot, or if a newer gpuplan wrote the file."""
    # A run's speeds are ratios to the old rates, and go with them.
    speeds = {key: speed for key, speed in _section("speeds", _speed).items() if speed.setting.device not in measured}
    return _save(devices=load_calibrations() | measured, speeds=speeds)


def load_speeds() -> tuple[MeasuredSpeed, ...]:
    return tuple(_section("speeds", _speed).values())


def save_speed(speed: MeasuredSpeed) -> None:
    speeds = _section("speeds", _speed)
    key = " / ".join(map(str, asdict(speed.setting).values()))
    earlier = speeds.pop(key, None)
    _save_if_possible(speeds=speeds | {key: earlier.updated(speed) if earlier else speed})


def load_answer_lengths() -> dict[str, AnswerLengths]:
    """By a hash of the model and the task."""
    return _section("answer_lengths", _answer_lengths)


def save_answer_lengths(measured: dict[str, AnswerLengths]) -> None:
    others = {key: lengths for key, lengths in load_answer_lengths().items() if key not in measured}
    _save_if_possible(answer_lengths=others | measured)


def _calibration(entry: dict[str, Any]) -> Calibration | None:
    found = Calibration(**entry)
    numbers = (found.bytes_per_second, found.flops, found.context_bytes or 1, found.link_share or 1)
    return found if _are_positive(*numbers) else None


def _speed(entry: dict[str, Any]) -> MeasuredSpeed | None:
    factors = {float(size): factor for size, factor in entry["factors"].items()}
    found = MeasuredSpeed(Setting(**entry["setting"]), entry["load_seconds"], factors)
    return found if factors and _are_positive(found.load_seconds, found.setting.parameters, *factors.values()) else None


def _answer_lengths(entry: dict[str, Any]) -> AnswerLengths | None:
    found = AnswerLengths(entry["limit"], tuple(entry["quantiles"]))
    return found if found.quantiles and _are_positive(found.limit, *found.quantiles) else None


def _are_positive(*numbers: float) -> bool:
    return all(0 < number < math.inf for number in numbers)


def _section(name: str, parse: Callable[[dict[str, Any]], Entry | None]) -> dict[str, Entry]:
    """One part of the file. Empty if it cannot be used: a plan can do without."""
    try:
        stored = json.loads(calibration_path().read_text())
        if stored["version"] != VERSION:
            logger.debug("ignoring a calibration file of version %r", stored["version"])
            return {}
        return {key: parsed for key, entry in stored.get(name, {}).items() if (parsed := parse(entry))}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.debug("the calibration's %s are not used: %r", name, error)
        return {}


def _save_if_possible(**changed: dict[str, Any]) -> None:
    """A run must not fail for want of a cache."""
    try:
        _save(**changed)
    except OSError as error:
        logger.debug("what was measured is not kept: %r", error)


def _save(**changed: dict[str, Any]) -> Path:
    """Replace these parts of the file. Of two runs that end at one moment, one's lesson may be lost."""
    path = calibration_path()
    version = _stored_version(path)
    if version is not None and version > VERSION:
        raise FileExistsError(
            f"{path} is a version {version} calibration, from a newer gpuplan. Upgrade gpuplan, or delete the file."
        )
    sections: dict[str, dict[str, Any]] = {
        "devices": load_calibrations(),
        "speeds": _section("speeds", _speed),
        "answer_lengths": load_answer_lengths(),
    }
    stored = {
        name: {key: asdict(entry) for key, entry in list(entries.items())[-MAX_ENTRIES:]}
        for name, entries in (sections | changed).items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    partial.write_text(json.dumps({"version": VERSION, **stored}, indent=2))
    partial.replace(path)
    return path


def _stored_version(path: Path) -> int | None:
    """The file's version, or None if it is missing or damaged, and so may be replaced."""
    try:
        return int(json.loads(path.read_text())["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError):
        return None
