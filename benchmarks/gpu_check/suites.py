"""The sections that run what the project has already: `doctor`, the tests marked `gpu`, and the kernels'."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.findings import FINDING_MARK, NO_VALUES, Finding, Setting
from benchmarks.gpu_check.setup import Setup
from gpuplan.errors import GpuplanError, require_all
from gpuplan.launcher.doctor.checks import run_checks
from gpuplan.planner.hardware.host import usable_cores

ROOT = Path(__file__).parents[2]
MAX_TEST_PROCESSES = 8  # the tests' time goes on compiling and imports, and each process has a CUDA context
KERNEL_TESTS = [
    f"tests/launcher/engine/kernels/test_{name}.py" for name in ("attention", "layers", "products", "sampling")
]


def doctor(setting: Setting) -> Iterator[Finding]:
    # A cache of its own, so that the other sections test the built-in figures whatever their order.
    os.environ["XDG_CACHE_HOME"] = str(setting.folder / "doctor-cache")
    for check in run_checks(setting.devices):
        yield Finding(check.name, check.status, check.detail)


def kernel_tests(setting: Setting) -> Iterator[Finding]:
    return _tests_on_cards(setting, KERNEL_TESTS, MAX_TEST_PROCESSES)


def large_tensor_tests(setting: Setting) -> Iterator[Finding]:
    return _tests_on_cards(setting, ["tests/launcher/engine/kernels/test_large_tensors.py"], max_processes=1)


def gpu_tests(setting: Setting) -> Iterator[Finding]:
    arguments = ["tests/cuda/test_real_cards.py", "-k", "not the_doctor"]  # that has a section of its own
    return _tests_on_cards(setting, arguments, MAX_TEST_PROCESSES // 2)


def _tests_on_cards(setting: Setting, arguments: list[str], max_processes: int) -> Iterator[Finding]:
    setup = Setup.read(setting)
    devices = setup.hardware(setting, len(setup.uuids)).devices
    if devices[0].kind != "cuda":
        yield Finding("pytest", "untested", "it needs a GPU")
        return
    require_all("running the tests", [("pytest", "pytest"), ("xdist", "pytest-xdist"), ("hypothesis", "hypothesis")])
    processes = max(1, min(max_processes, len(usable_cores()) // 2))
    if any(device.compute_mode == "exclusive" for device in devices):
        processes = 1
    visible = ",".join(device.uuid for device in devices)
    # With xdist even for one process, a test that aborts takes no other with it.
    arguments = [*arguments, "-n", str(processes), f"--basetemp={setting.folder / 'pytest'}"]
    for finding in pytest_findings(arguments, {"CUDA_VISIBLE_DEVICES": visible}):
        yield finding if setup.computes else Finding(finding.name, "untested", NO_VALUES)


def pytest_findings(arguments: list[str], variables: dict[str, str]) -> Iterator[Finding]:
    """Run pytest, and give each test's outcome as soon as it is known."""
    plugins = ["-p", "no:cacheprovider", "-p", f"{__package__}.pytest_findings"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables
    command = [sys.executable, "-m", "pytest", "-q", *plugins, *arguments]
    has_failure = False
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith(FINDING_MARK):
                finding = Finding(**json.loads(line.removeprefix(FINDING_MARK)))
                has_failure |= finding.status == "FAILED"
                yield finding
            else:
                print(line, end="", flush=True)  # into the section's log
    if process.returncode and not has_failure:
        raise GpuplanError(f"pytest exited with status {process.returncode}.")
