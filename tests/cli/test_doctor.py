import json
import os

import pytest

from gpuplan.launcher.doctor.probe import probe
from gpuplan.planner.calibration import load_calibrations
from gpuplan.planner.snapshot import snapshot
from tests.support.commands import gpuplan, with_fault
from tests.support.nvml import card


def test_the_probe_measures_each_device_and_finds_a_corrupted_link(fault):
    fault("corrupt_link")
    findings = probe(snapshot("cpu:2").devices)
    assert findings.links == {(0, 1): False, (1, 0): False}
    assert [found.flops > 1e8 for found in findings.calibrations.values()] == [True, True]


@pytest.mark.exhaustive
def test_the_doctor_runs_offline_finds_a_bad_link_and_still_gets_right_answers():
    done = gpuplan(
        "doctor", "--devices", "cpu", "--json", env=os.environ | with_fault("corrupt_link") | {"HF_HUB_OFFLINE": "1"}
    )
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 1
    assert [name for name, check in checks.items() if check["status"] == "FAILED"] == ["link 0 -> 1", "link 1 -> 0"]
    for name in ("one device", "replicas 2", "pipeline 2", "tensor 2", "out-of-memory recovery", "memory prediction"):
        assert checks[name]["status"] == "ok"
    assert "through host memory" in checks["pipeline 2"]["detail"]
    for name in ("driver and torch", "CUDA graphs", "variable-length attention"):
        assert checks[name]["status"] == "untested"
    assert all(found.flops > 1e8 for found in load_calibrations().values())
    assert len(load_calibrations()) == 1


def test_a_broken_driver_is_the_finding(nvml):
    nvml.set(card(), init="!18")
    done = gpuplan("doctor")
    assert done.returncode == 1
    assert "FAILED    The NVIDIA driver does not answer" in done.stdout
