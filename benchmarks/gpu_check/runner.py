"""Run one section in a process of its own, and keep what it has found if it crashes or passes its deadline."""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.gpu_check.findings import Finding, Setting
from benchmarks.gpu_check.sections import Section
from gpuplan.errors import GpuplanError, first_line
from gpuplan.launcher.doctor.check import Status
from gpuplan.launcher.worker.main import die_with

LOG_TAIL_CHARACTERS = 4000
PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class SectionResult:
    name: str
    findings: list[Finding]
    seconds: float = 0.0
    log: str | None = None  # the end of its output, if it failed

    @property
    def failed(self) -> bool:
        return any(finding.status == "FAILED" for finding in self.findings)


def run_section(
    section: Section, setting: Setting, seconds_left: float, on_progress: Callable[[SectionResult], None]
) -> SectionResult:
    """Run a section to its end or its deadline. `on_progress` gets what it has found so far, whenever that grows."""
    if section.obstacle:
        return SectionResult(section.name, [Finding("section", "untested", section.obstacle)])
    out_of_time: Status = "untested" if section.is_optional else "FAILED"
    advice = "raise --seconds, or choose sections with --only"
    if seconds_left <= 0:
        return SectionResult(section.name, [Finding("section", out_of_time, f"no time was left; {advice}")])
    findings_file, log_file = setting.folder / f"{section.name}.jsonl", setting.folder / f"{section.name}.log"
    findings_file.touch()
    log_file.touch()
    limit_seconds, started = min(section.max_seconds, seconds_left), time.monotonic()
    process = multiprocessing.get_context("spawn").Process(
        target=_main, args=(section, setting, findings_file, log_file, os.getpid())
    )
    process.start()
    findings: list[Finding] = []
    try:
        while process.is_alive() and (elapsed := time.monotonic() - started) < limit_seconds:
            process.join(min(PROGRESS_SECONDS, limit_seconds - elapsed))
            if len(so_far := _read_findings(findings_file)) > len(findings):
                findings = so_far
                on_progress(SectionResult(section.name, findings, elapsed))
        exit_status = process.exitcode
    finally:
        _kill_tree(process)
        findings = _read_findings(findings_file)
        on_progress(SectionResult(section.name, findings, time.monotonic() - started))
    if exit_status is None and seconds_left < section.max_seconds:
        findings.append(Finding("section", out_of_time, f"it was stopped at the deadline of the whole; {advice}"))
    elif exit_status is None:
        findings.append(Finding("section", "FAILED", f"it was stopped at its deadline of {limit_seconds:.0f} s"))
    elif exit_status:
        findings.append(Finding("section", "FAILED", f"its process ended with status {exit_status}"))
    failed = any(finding.status == "FAILED" for finding in findings)
    log = log_file.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:] if failed else None
    return SectionResult(section.name, findings, time.monotonic() - started, log)


def _read_findings(file: Path) -> list[Finding]:
    whole_lines = file.read_text().split("\n")[:-1]
    return [Finding(**json.loads(line)) for line in whole_lines]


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


def _main(section: Section, setting: Setting, findings_file: Path, log_file: Path, parent_pid: int) -> None:
    die_with(parent_pid)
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
