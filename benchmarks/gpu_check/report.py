"""The report: JSON for programs, and the same findings as text beside it."""

import json
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.findings import ARITHMETIC
from benchmarks.gpu_check.runner import SectionResult
from gpuplan.launcher.pool.software import package_version
from gpuplan.planner.hardware.types import Device

VERSION = 1
PACKAGES = ("gpuplan", "torch", "transformers", "accelerate", "triton", "bitsandbytes", "nvidia-ml-py")


def versions(driver: str | None) -> dict[str, str | None]:
    return {"python": platform.python_version(), "driver": driver} | {name: package_version(name) for name in PACKAGES}


@dataclass
class Report:
    devices: list[Device]
    versions: dict[str, str | None]
    planned: list[str]  # the names of the sections
    sections: list[SectionResult] = field(default_factory=list)

    @property
    def unfinished(self) -> list[str]:
        return self.planned[len(self.sections) :]

    @property
    def passed(self) -> bool:
        return not self.unfinished and not any(section.failed for section in self.sections)

    @property
    def caveat(self) -> str | None:
        findings = [finding for section in self.sections for finding in section.findings]
        if any(finding.name == ARITHMETIC and finding.status == "FAILED" for finding in findings):
            return "The device does not compute, as under the CUDA stand-in: values and times here mean nothing."
        if self.devices[0].kind == "cpu":
            return "This ran on the CPU, and says nothing of a GPU."
        return None

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "passed": self.passed,
            "caveat": self.caveat,
            "devices": [device.name for device in self.devices],
            "versions": self.versions,
            "sections": [asdict(section) for section in self.sections],
            "unfinished": self.unfinished,
        }

    def heading(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items() if version)
        return f"{', '.join(device.name for device in self.devices)}\n{software}"

    def verdict(self) -> str:
        statuses = [finding.status for section in self.sections for finding in section.findings]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "FAILED", "untested"))
        seconds = sum(section.seconds for section in self.sections)
        lines = [f"{'Passed' if self.passed else 'Not passed'}: {counts}, in {seconds:.0f} s."]
        if self.unfinished:
            lines.append(f"Unfinished: {', '.join(self.unfinished)}.")
        if self.caveat:
            lines.append(self.caveat)
        return "\n".join(lines)

    def write(self, path: Path) -> None:
        text = "\n\n".join([self.verdict(), self.heading(), *map(section_text, self.sections)])
        path.write_text(json.dumps(self.to_json(), indent=2))
        summary_path(path).write_text(text + "\n")


def summary_path(path: Path) -> Path:
    return path.with_name(f"{path.name.removesuffix('.json')}.txt")


def section_text(section: SectionResult) -> str:
    lines = [f"  {finding.status:<9}{finding.name}: {finding.detail}" for finding in section.findings]
    return "\n".join([f"{section.name} ({section.seconds:.0f} s)", *lines])
