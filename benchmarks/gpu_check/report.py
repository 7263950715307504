"""The report: JSON for programs, and the same findings as text beside it."""

import json
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.findings import ARITHMETIC, TEST_PASSED
from benchmarks.gpu_check.runner import SectionResult
from gpuplan.planner.hardware.packages import package_version
from gpuplan.planner.hardware.types import Device
from gpuplan.units import count

VERSION = 1
PACKAGES = ("gpuplan", "torch", "transformers", "accelerate", "triton", "bitsandbytes", "nvidia-ml-py", "vllm")


def versions(driver: str | None) -> dict[str, str | None]:
    return {"python": platform.python_version(), "driver": driver} | {name: package_version(name) for name in PACKAGES}


@dataclass
class Report:
    devices: list[Device]
    versions: dict[str, str | None]
    planned: list[str]  # the names of the sections
    sections: list[SectionResult] = field(default_factory=list)
    under_way: SectionResult | None = None  # what the first unfinished section has found so far

    @property
    def all_sections(self) -> list[SectionResult]:
        return [*self.sections, self.under_way] if self.under_way else self.sections

    @property
    def unfinished(self) -> list[str]:
        return self.planned[len(self.sections) :]

    @property
    def passed(self) -> bool:
        return not self.unfinished and not any(section.failed for section in self.sections)

    @property
    def caveat(self) -> str | None:
        findings = [finding for section in self.all_sections for finding in section.findings]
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
            "sections": [asdict(section) for section in self.all_sections],
            "unfinished": self.unfinished,
        }

    def heading(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items() if version)
        return f"{', '.join(device.name for device in self.devices)}\n{software}"

    def verdict(self) -> str:
        statuses = [finding.status for section in self.all_sections for finding in section.findings]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "FAILED", "untested"))
        seconds = sum(section.seconds for section in self.sections)
        lines = [f"{'Passed' if self.passed else 'Not passed'}: {counts}, in {seconds:.0f} s."]
        if self.unfinished:
            lines.append(f"Unfinished: {', '.join(self.unfinished)}.")
        if self.caveat:
            lines.append(self.caveat)
        return "\n".join(lines)

    def write(self, path: Path) -> None:
        text = "\n\n".join([self.verdict(), self.heading(), *map(section_text, self.all_sections)])
        draft = path.with_name(f".{path.name}.part")  # a kill in mid-write must not lose what was saved
        draft.write_text(json.dumps(self.to_json(), indent=2))
        draft.replace(path)
        summary_path(path).write_text(text + "\n")


def summary_path(path: Path) -> Path:
    return path.with_name(f"{path.name.removesuffix('.json')}.txt")


def section_text(section: SectionResult) -> str:
    """List a section's findings. The tests that passed are only counted."""
    others = [finding for finding in section.findings if finding.detail != TEST_PASSED]
    lines = [f"  {finding.status:<9}{finding.name}: {finding.detail}" for finding in others]
    if num_passed := len(section.findings) - len(others):
        lines.append(f"  {'ok':<9}{count(num_passed, 'test')}")
    return "\n".join([f"{section.name} ({section.seconds:.0f} s)", *lines])
