import json
import os
from dataclasses import replace

import pytest

from gpuplan.launcher.doctor.checks import store_calibration
from gpuplan.launcher.doctor.link_checks import link_checks
from gpuplan.launcher.doctor.memory import MemoryUse, measure_context
from gpuplan.launcher.doctor.probe import Findings, probe
from gpuplan.launcher.doctor.processes import run_processes
from gpuplan.planner.hardware.calibration import Calibration, load_calibrations
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.plan import Footprint, Placement
from gpuplan.units import GIB, MIB
from tests.support.commands import gpuplan, with_fault
from tests.support.nvml import card

WORKER, HOST_PID, NEIGHBOUR = 4_000_001, 4_000_002, 4_000_003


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


def test_a_slow_import_is_not_a_hung_link_and_a_hang_is(tmp_path, monkeypatch):
    """The first process to start takes longer over it than a link may be silent. Then rank 1 hangs."""
    (tmp_path / "sitecustomize.py").write_text(
        f"""
import os, sys, time
if "--multiprocessing-fork" in sys.orig_argv:
    try:
        os.mkdir({str(tmp_path / "first")!r})
        time.sleep(3)
    except FileExistsError:
        pass
"""
    )
    (tmp_path / "ranks.py").write_text(
        """
import time
def work(member):
    member.report(member.rank)
    if member.rank == 1:
        time.sleep(600)
"""
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    from ranks import work

    reports, trouble = run_processes(work, snapshot("cpu:2").devices, ranks=2, silence_seconds=1)
    assert sorted(reports) == [0, 1]
    assert trouble == "no answer in 1 s"


def test_only_the_first_pair_that_never_answered_is_blamed():
    findings = Findings(links={(0, 1): True}, trouble="no answer in 60 s")
    checks = link_checks(snapshot("cpu:3").devices, findings)
    assert [(check.name, check.status) for check in checks] == [("link 0 -> 2", "FAILED"), ("links (gloo)", "ok")]


@pytest.mark.parametrize(
    ("before", "after", "context_bytes"),
    [
        pytest.param(card(), card(processes=[(WORKER, 1.5)]), GIB // 2, id="its own line"),
        pytest.param(
            card(processes=[(NEIGHBOUR, 9)]),
            card(processes=[(NEIGHBOUR, 20), (WORKER, 1.5)]),
            GIB // 2,
            id="its own line, beside a neighbour",
        ),
        pytest.param(card(), card(processes=[(HOST_PID, 1.25)]), GIB // 4, id="the host's pids"),
        pytest.param(card(), card(hidden_gib=1.25), GIB // 4, id="no pids"),
        pytest.param(card(), card(processes=[(WORKER, None)], hidden_gib=1.25), GIB // 4, id="no figure"),
        pytest.param(card(load=80), card(hidden_gib=1.25), None, id="no pids, on a busy card"),
        pytest.param(card(), card(processes=[(HOST_PID, 1.25), (NEIGHBOUR, 0.5)]), None, id="a neighbour came"),
        pytest.param(card(), card(hidden_gib=9), None, id="a hidden neighbour came"),
        pytest.param(card(hidden_gib=9), card(hidden_gib=1.25), None, id="a hidden neighbour left"),
    ],
)
def test_the_context_is_what_nvml_shows_beyond_the_allocator(nvml, before, after, context_bytes):
    readings = []
    for state in (before, after):
        nvml.set(state)
        readings.append(snapshot().devices[0])
    assert measure_context(*readings, WORKER, reserved_bytes=GIB) == context_bytes


def test_the_memory_check_counts_the_measured_context_or_says_that_it_has_none(nvml):
    nvml.set(card())
    footprint = Footprint(0, 0, 0, 0, runtime_bytes=600 * MIB, load_peak_bytes=0, peak_bytes=4 * GIB, margin_bytes=GIB)
    assumed = MemoryUse(Placement(snapshot().devices[0], 0, range(1), footprint), 4 * GIB, context_bytes=None)
    assert assumed.within_budget
    assert "could not be measured" in str(assumed)
    measured = replace(assumed, context_bytes=2 * GIB)
    assert measured.peak_bytes == 6 * GIB - 600 * MIB
    assert not measured.within_budget


def test_a_stored_context_outlasts_a_doctor_that_cannot_measure_it_and_a_busy_card_stores_nothing(nvml):
    nvml.set(card(), card(name="NVIDIA L40S", load=90))
    devices = snapshot().devices
    findings = Findings(calibrations={0: Calibration(1e9, 2e9), 1: Calibration(1e9, 2e9)})
    store_calibration(devices, findings, {devices[0].name: 450 * MIB})
    store_calibration(devices, findings, {})
    assert load_calibrations() == {devices[0].name: Calibration(1e9, 2e9, 450 * MIB)}
