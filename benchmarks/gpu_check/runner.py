"""Run one section in a process of its own, and keep what it has found if it crashes or passes its deadline."""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.gpu_check.findings import Finding, Setting
from benchmarks.gpu_check.sections import Section
from gpuplan.errors import GpuplanError, first_line

LOG_TAIL_CHARACTERS = 4000


@dataclass(frozen=True)
class SectionResult:
    name: str
    findings: list[Finding]
    seconds: float = 0.0
    log: str | None = None  # the end of its output, if it failed

    @property
    def failed(self) -> bool:
        return any(finding.status == "FAILED" for finding in self.findings)


def run_section(section: Section, setting: Setting, seconds_left: float) -> SectionResult:
    if section.obstacle:
        return SectionResult(section.name, [Finding("section", "untested", section.obstacle)])
    if seconds_left <= 0:
        advice = "no time was left; raise --seconds, or choose sections with --only"
        return SectionResult(section.name, [Finding("section", "FAILED", advice)])
    findings_file, log_file = setting.folder / f"{section.name}.jsonl", setting.folder / f"{section.name}.log"
    findings_file.touch()
    log_file.touch()
    limit_seconds, started = min(section.max_seconds, seconds_left), time.monotonic()
    process = multiprocessing.get_context("spawn").Process(
        target=_main, args=(section, setting, findings_file, log_file)
    )
    process.start()
    try:
        process.join(limit_seconds)
        exit_status = process.exitcode
    finally:
        _kill_tree(process)
    whole_lines = findings_file.read_text().split("\n")[:-1]
    findings = [Finding(**json.loads(line)) for line in whole_lines]
    if exit_status is None:
        findings.append(Finding("section", "FAILED", f"it was stopped at its deadline of {limit_seconds:.0f} s"))
    elif exit_status:
        findings.append(Finding("section", "FAILED", f"its process ended with status {exit_status}"))
    failed = any(finding.status == "FAILED" for finding in findings)
    log = log_file.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:] if failed else None
    return SectionResult(section.name, findings, time.monotonic() - started, log)


def _kill_tree(process: multiprocessing.process.BaseProcess) -> None:
    """By descent and not by process group, since a run's supervisor starts a session of its own."""
    if not process.is_alive():
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.join(5)


def _main(section: Section, setting: Setting, findings_file: Path, log_file: Path) -> None:
    with log_file.open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    with findings_file.open("a") as file:

        def record(finding: Finding) -> None:
            print(json.dumps(asdict(finding)), file=file, flush=True)

        try:
            function = pkgutil.resolve_name(f"{__package__}.{section.function}")
            for finding in function(setting, *section.arguments):
                record(finding)
        except GpuplanError as error:
            record(Finding("section", "FAILED", str(error)))
        except Exception as error:
            traceback.print_exc()
            record(Finding("section", "FAILED", f"{type(error).__name__}: {first_line(error)}"))
