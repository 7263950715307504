"""The check's sections, in order. Each imports what it needs in its own process."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.gpu_check.paths import PATHS, EnginePath

SELECTABLE = ("kernels", "large-tensors", "families", *(path.name for path in PATHS), "offload", "doctor", "tests")
FIRST_PATHS = ("tuned", "vllm")


@dataclass(frozen=True)
class Section:
    name: str
    function: str  # `module:function` in this package; it takes the setting and `arguments`, and yields findings
    max_seconds: float
    arguments: tuple[Any, ...] = ()
    obstacle: str | None = None  # why it is left untested
    is_optional: bool = False  # if the whole runs out of time, it is untested, and has not failed


def plan_sections(chosen: list[str], devices: int) -> list[Section]:
    """Order the sections by how much only a card can tell of them. The optional ones take the time that is left."""
    sections = [Section("setup", "setup:run", 60)]
    if "kernels" in chosen:
        sections.append(Section("kernels", "suites:kernel_tests", 150))
    if "large-tensors" in chosen:
        sections.append(Section("large-tensors", "suites:large_tensor_tests", 60))
    if "families" in chosen:
        sections += [Section("family models", "family_models:run", 120), Section("families", "families:run", 270)]
    paths = [path for path in PATHS if path.name in chosen]
    for path in paths:
        if path.name in FIRST_PATHS:
            sections += _path_sections(path, devices)
    if "offload" in chosen:
        sections += [*_path_sections(PATHS[0], devices)[:-1], Section("offload", "offloading:run", 150)]
    if "doctor" in chosen:
        sections.append(Section("doctor", "suites:doctor", 300))
    for path in paths:
        if path.name not in FIRST_PATHS:
            sections += _path_sections(path, devices)
    if "tests" in chosen:
        sections.append(Section("tests", "suites:gpu_tests", 180))
    unique = list(dict.fromkeys(sections))  # paths share the model, and those of one precision their reference
    names = [section.name for section in unique]
    last_needed = names.index("tuned") if set(chosen) == set(SELECTABLE) else len(names)
    return [replace(section, is_optional=index > last_needed) for index, section in enumerate(unique)]


def _path_sections(path: EnginePath, devices: int) -> list[Section]:
    section = Section(path.name, "engine:run", path.max_seconds, (path,), path.obstacle(devices))
    if section.obstacle:
        return [section]
    name = "transformers" if path.quantize == "never" else f"transformers {path.quantize}"
    return [Section("model", "setup:write_model", 120), Section(name, "reference:run", 90, (path.quantize,)), section]
