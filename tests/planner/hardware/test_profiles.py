from pathlib import Path

import yaml

from gpuplan.planner.hardware.profiles import load_profile, save_profile
from gpuplan.planner.hardware.types import Process, Speed

RELEASED = Path(__file__).with_name("released") / "profile.yaml"  # as gpuplan 0.1.0 writes it
GIB = 2**30


def test_a_released_profile_is_read_whole(tmp_path):
    hardware = load_profile(str(RELEASED))
    idle, taken, unlisted, mig = hardware.devices
    assert (idle.total_bytes, idle.free_bytes, idle.reserved_bytes) == (40 * GIB, 39 * GIB, GIB // 2)
    assert taken.processes == (Process(4242, "alice", used_bytes=18 * GIB), Process(77, graphics=True))
    assert (taken.utilization_percent, taken.compute_mode) == (85, "exclusive")
    assert (unlisted.speed, unlisted.capability, unlisted.bfloat16) == (Speed(300e9, 60e12), (7, 5), False)
    assert mig.number == "3:1"
    assert hardware.nvlinked([idle, taken])
    assert not hardware.nvlinked([idle, unlisted])
    assert hardware.host.free_bytes == 200 * GIB

    save_profile(hardware, tmp_path / "again.yaml")
    assert yaml.safe_load((tmp_path / "again.yaml").read_text()) == yaml.safe_load(RELEASED.read_text())
