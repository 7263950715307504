"""The real `benchmarks.gpu_check`, where the packages that it must do without cannot be imported."""

import json
import os
import subprocess
import sys

from tests.support.commands import ROOT

ABSENT = ("textual", "openpyxl", "bitsandbytes")


def start_gpu_check(folder, *flags, env=None, startup=""):
    """Start it at its small size. `startup` runs in each of its processes."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n{startup}")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    arguments = ["--size", "small", "--report", folder / "report.json", *flags]
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}) | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def gpu_check(folder, *flags, **options):
    """Run it to its end, and return the process and the report."""
    process = start_gpu_check(folder, *flags, **options)
    stdout, stderr = process.communicate(timeout=600)
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr), report_in(folder)


def report_in(folder):
    report = folder / "report.json"
    return json.loads(report.read_text()) if report.exists() else None


def findings_of(report, section):
    (found,) = (entry for entry in report["sections"] if entry["name"] == section)
    return {finding["name"]: finding for finding in found["findings"]}
