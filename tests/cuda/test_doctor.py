"""`doctor` on the stand-in. It computes nothing, so these assert the checks that depend on no value."""

import json
import os
from dataclasses import replace

import pytest

from gpuplan.launcher.doctor.link_checks import copy_checks
from gpuplan.planner.fast_paths import FAST_PATHS
from gpuplan.planner.hardware.calibration import load_calibrations
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.units import MIB
from tests.support.commands import gpuplan
from tests.support.nullcuda import CARDS, environment

pytestmark = pytest.mark.cuda_stand_in


def test_on_one_card_the_doctor_recovers_measures_the_context_and_takes_the_fast_paths():
    done = gpuplan("doctor", "--json", env=os.environ | environment("h100", context_mib=530) | {"HF_HUB_OFFLINE": "1"})
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert all(check.keys() == {"name", "status", "detail"} for check in checks.values())
    on_a_card = [path for path, needs in FAST_PATHS.items() if needs.kind != "cpu"]
    assert {checks[path]["status"] for path in FAST_PATHS.keys() - on_a_card} == {"untested"}
    for name in ("driver and torch", "CUDA context", "memory prediction", *on_a_card):
        assert checks[name]["status"] == "ok", checks[name]
    assert "batch 16 -> 8" in checks["out-of-memory recovery"]["detail"]
    assert "it may now use" in checks["underestimate recovery"]["detail"]
    assert "a measured context of 530 MiB" in checks["memory prediction"]["detail"]
    assert load_calibrations()[CARDS["h100"].name].context_bytes == 530 * MIB
    # A card that gives wrong answers is not let through.
    assert checks["one device"]["status"] == "FAILED"
    assert done.returncode == 1


@pytest.mark.parametrize("bad", [False, True])
def test_copies_between_cards_are_tested_both_ways(bad, monkeypatch):
    variables = environment("a100", cards=2, bad_peer_copies=bad)
    listed = json.loads(gpuplan("inspect", "--json", env=os.environ | variables).stdout)["devices"]
    cards = load_profile("2xa100-80gb").devices
    devices = [replace(card, uuid=entry["uuid"]) for card, entry in zip(cards, listed, strict=True)]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    checks = list(copy_checks(devices))
    if bad:
        assert [(check.name, check.status) for check in checks] == [
            ("copy 0 -> 1", "FAILED"),
            ("copy 1 -> 0", "FAILED"),
        ]
        assert checks[0].detail == "the pattern arrived corrupted; runs go through host memory"
    else:
        assert [(check.name, check.status) for check in checks] == [("card-to-card copies", "ok")]
