import json
from pathlib import Path

import pytest

from gpuplan.planner.hardware.calibration import (
    VERSION,
    Calibration,
    calibration_path,
    load_calibrations,
    save_calibrations,
)

RELEASED = Path(__file__).with_name("released") / "calibration.json"  # as gpuplan 0.1.0 writes it
MEASURED = {"Tesla T4": Calibration(2.5e11, 4e13, 300 * 2**20)}


def store(text):
    calibration_path().write_text(text)


def test_a_released_calibration_is_read_whole_and_kept_beside_new_measurements():
    store(RELEASED.read_text())
    released = {
        "NVIDIA A100-SXM4-40GB": Calibration(1.3e12, 2.4e14, 450 * 2**20),
        "Example CPU": Calibration(9e9, 7e10),
    }
    assert load_calibrations() == released
    save_calibrations(MEASURED)
    assert load_calibrations() == released | MEASURED


def test_a_newer_versions_file_is_neither_used_nor_overwritten():
    newer = json.dumps(json.loads(RELEASED.read_text()) | {"version": VERSION + 1})
    store(newer)
    assert load_calibrations() == {}
    with pytest.raises(OSError, match="from a newer gpuplan"):
        save_calibrations(MEASURED)
    assert calibration_path().read_text() == newer


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version": 1, "devices": 3}'])
def test_a_damaged_file_is_replaced(text):
    store(text)
    save_calibrations(MEASURED)
    assert load_calibrations() == MEASURED
