"""Remember the fast paths that have killed or hung a worker in their own trial, so that later runs leave them out.

A record holds for one model of device, one driver and one set of package versions. Each is a file of its own, so that
runs which fail at the same moment lose none.
"""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path

from gpuplan.planner.hardware.host import user_cache
from gpuplan.planner.hardware.packages import package_version
from gpuplan.planner.hardware.types import Device, Hardware

logger = logging.getLogger(__name__)

VERSION = 1
PACKAGES = ("gpuplan", "torch", "triton", "transformers")


def records_folder() -> Path:
    return user_cache() / "gpuplan" / "failed-paths"


def remember_failure(device: Device, driver: str | None, path: str, cause: str) -> bool:
    """Record that `path` failed on such a device. False if the record cannot be written."""
    record = {"version": VERSION, "setting": _setting(device, driver), "path": path, "cause": cause}
    try:
        records_folder().mkdir(parents=True, exist_ok=True)
        _file(device, driver, path).write_text(json.dumps(record, indent=2))
    except OSError as error:
        logger.debug("the failure of %s is not kept: %r", path, error)
        return False
    return True


def forget_failure(device: Device, driver: str | None, path: str) -> None:
    """Delete the record, if there is one. Raises OSError if it cannot."""
    _file(device, driver, path).unlink(missing_ok=True)


def with_failed_paths(hardware: Hardware) -> Hardware:
    """Give each device the paths that are on record for it."""
    records = [record for record in map(_read, sorted(records_folder().glob("*.json"))) if record]
    devices = []
    for device in hardware.devices:
        failed = tuple(path for setting, path in records if setting == _setting(device, hardware.driver))
        devices.append(replace(device, failed_paths=failed))
    return replace(hardware, devices=tuple(devices))


def _read(file: Path) -> tuple[object, str] | None:
    """Read a record's setting and path. None if it is damaged, or of another version."""
    try:
        record = json.loads(file.read_text())
        return (record["setting"], str(record["path"])) if record["version"] == VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _file(device: Device, driver: str | None, path: str) -> Path:
    key = json.dumps([_setting(device, driver), path])
    return records_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _setting(device: Device, driver: str | None) -> dict[str, str | None]:
    versions = {name: package_version(name) for name in PACKAGES}
    return {"device": device.name, "driver": driver if device.kind == "cuda" else None, **versions}
