"""Run a command that writes a JSON report, and watch its whole process tree from outside."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

EXAMPLES = Path(__file__).parents[1] / "examples"
GPUPLAN = [sys.executable, "-m", "gpuplan"]


@dataclass(frozen=True)
class Measured:
    report: dict[str, Any]
    process_seconds: float
    peak_bytes: int  # the sum of each process's own peak, so shared libraries count once for each


def measure(
    command: Sequence[object],
    watch: Callable[[list[psutil.Process]], None] = lambda _: None,
    env: dict[str, str] | None = None,
    statuses: Sequence[int] = (0,),
) -> Measured:
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        report = Path(folder, "report.json")
        started = time.perf_counter()
        process = psutil.Popen(
            [*map(str, command), "--report", report], stdout=log, stderr=log, env=os.environ | (env or {})
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                tree = [process, *process.children(recursive=True)]
                for member in tree:
                    if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text()):
                        peaks[member.pid] = max(peaks.get(member.pid, 0), 1024 * int(found[1]))
                watch(tree)
            time.sleep(0.25)
        seconds = time.perf_counter() - started
        if process.returncode not in statuses:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} failed:\n{log.read()}")
        return Measured(json.loads(report.read_text()), seconds, sum(peaks.values()))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
