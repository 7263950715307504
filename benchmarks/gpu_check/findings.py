"""What the sections are given, and what they report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuplan.launcher.doctor.check import Status

ARITHMETIC = "arithmetic"  # the finding on which every value and time depends
NO_VALUES = "it ran, on a device that does not compute"


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    folder: Path  # scratch, shared by the sections
    devices: str | None  # the flag
    size: str | None  # None: the largest model that fits

    @property
    def model_folder(self) -> Path:
        return self.folder / "model"

    @property
    def setup_file(self) -> Path:
        return self.folder / "setup.json"

    def reference_file(self, quantize: str) -> Path:
        return self.folder / f"reference-{quantize}.json"
