"""The real `benchmarks.gpu_check`, where the packages that it must do without cannot be imported."""

import json
import os
import subprocess
import sys

from tests.support.commands import ROOT

ABSENT = ("textual", "openpyxl", "bitsandbytes")


def gpu_check(folder, *flags, env=None, startup=""):
    """Run it at its small size, and return the process and the report. `startup` runs in each of its processes."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n{startup}")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    report = folder / "report.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", "--size", "small", "--report", report, *map(str, flags)],
        cwd=ROOT,
        env=os.environ | (env or {}) | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done, json.loads(report.read_text()) if report.exists() else None


def findings_of(report, section):
    (found,) = (entry for entry in report["sections"] if entry["name"] == section)
    return {finding["name"]: finding for finding in found["findings"]}
