"""The sections that run what the project has already: `doctor`, the tests marked `gpu`, and the kernels'."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_check.findings import Finding, Setting
from gpuplan.errors import GpuplanError, require_all
from gpuplan.launcher.doctor.checks import run_checks
from gpuplan.launcher.pool.live_hardware import live_hardware
from gpuplan.planner.hardware.host import usable_cores
from gpuplan.planner.plan import Constraints
from gpuplan.planner.search.options import offered_devices

ROOT = Path(__file__).parents[2]
MAX_TEST_PROCESSES = 4  # the tests' models are tiny, and their time goes on imports


def doctor(setting: Setting) -> Iterator[Finding]:
    # A cache of its own, so that the other sections test the built-in figures whatever their order.
    os.environ["XDG_CACHE_HOME"] = str(setting.folder / "doctor-cache")
    for check in run_checks(setting.devices):
        yield Finding(check.name, check.status, check.detail)


def gpu_tests(setting: Setting) -> Iterator[Finding]:
    devices = offered_devices(live_hardware(Constraints(devices=setting.devices)), setting.devices)
    if devices[0].kind != "cuda":
        yield Finding("pytest", "untested", "it needs a GPU")
        return
    require_all("running the tests", [("pytest", "pytest"), ("xdist", "pytest-xdist"), ("hypothesis", "hypothesis")])
    processes = max(1, min(MAX_TEST_PROCESSES, len(usable_cores()) // 2))
    if any(device.compute_mode == "exclusive" for device in devices):
        processes = 1
    junit = setting.folder / "junit.xml"
    command = [
        *(sys.executable, "-m", "pytest", "tests/test_gpu.py", "tests/kernels", "-q", "-n", str(processes)),
        *("-k", "not the_doctor"),  # it has a section of its own
        "--ignore=tests/kernels/test_models.py",  # those are for the interpreter
        *("-p", "no:cacheprovider", f"--basetemp={setting.folder / 'pytest'}", f"--junitxml={junit}"),
    ]
    visible = ",".join(device.uuid for device in devices)
    status = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": visible}).returncode
    findings = read_junit(junit) if junit.exists() else []
    yield from findings
    if status and not any(finding.status == "FAILED" for finding in findings):
        raise GpuplanError(f"pytest exited with status {status}.")


def read_junit(path: Path) -> list[Finding]:
    findings = []
    for case in ElementTree.parse(path).iter("testcase"):
        name = case.attrib["name"]
        failures, skips = case.findall("failure") + case.findall("error"), case.findall("skipped")
        if failures:
            message = failures[0].get("message", "").partition("\n")[0]
            findings.append(Finding(name, "FAILED", message[:300], {"traceback": failures[0].text}))
        elif skips:
            findings.append(Finding(name, "untested", skips[0].get("message", "")))
        else:
            findings.append(Finding(name, "ok", "passed"))
    return findings
