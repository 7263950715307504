"""The check's sections, in order. Each imports what it needs in its own process."""

from dataclasses import dataclass
from typing import Any

from benchmarks.gpu_check.paths import PATHS, EnginePath

SELECTABLE = (*(path.name for path in PATHS), "doctor", "tests")


@dataclass(frozen=True)
class Section:
    name: str
    function: str  # `module:function` in this package; it takes the setting and `arguments`, and yields findings
    max_seconds: float
    arguments: tuple[Any, ...] = ()
    obstacle: str | None = None  # why it is left untested


def plan_sections(chosen: list[str], devices: int) -> list[Section]:
    """The paths that every machine has come before the suites, and the optional ones take the time that is left."""
    paths = [path for path in PATHS if path.name in chosen]
    usual = [path for path in paths if not path.needs and path.constraints.min_devices == 1]
    sections = [Section("setup", "setup:run", 120)]
    for path in usual:
        sections += _path_sections(path, devices)
    if "doctor" in chosen:
        sections.append(Section("doctor", "suites:doctor", 240))
    if "tests" in chosen:
        sections.append(Section("tests", "suites:gpu_tests", 180))
    for path in paths:
        if path not in usual:
            sections += _path_sections(path, devices)
    return list(dict.fromkeys(sections))  # paths of one precision share their reference


def _path_sections(path: EnginePath, devices: int) -> list[Section]:
    section = Section(path.name, "engine:run", 120, (path,), path.obstacle(devices))
    if section.obstacle:
        return [section]
    name = "transformers" if path.quantize == "never" else f"transformers {path.quantize}"
    return [Section(name, "reference:run", 90, (path.quantize,)), section]
