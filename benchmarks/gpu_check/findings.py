"""What the sections are given, and what they report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuplan.launcher.doctor.check import Status

ARITHMETIC = "arithmetic"  # the finding on which every value and time depends
TEST_PASSED = "passed"
FINDING_MARK = "finding: "  # starts a line of pytest's output that holds one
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

    def family_folder(self, family: str) -> Path:
        return self.folder / f"family-{family}"

    def reference_file(self, name: str) -> Path:
        """`name` is a family's, or a quantization's of the whole model."""
        return self.folder / f"reference-{name}.json"

    def speed_file(self, path: str) -> Path:
        return self.folder / f"speed-{path}.json"
