"""The snapshot, through the real nvidia-ml-py and the stand-in library."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.profiles import load_profile
from tests.support.commands import gpuplan
from tests.support.nvml import GIB, RESERVED, card, uuid

STRANGER = 4_000_000  # no such process here, as a container would see it


def numbers():
    return [device.number for device in snapshot().devices if device.kind == "cuda"]


def test_inspect_shows_each_card_and_who_holds_it(nvml):
    nvml.set(
        card(nvlink_group=1),
        card(processes=[(os.getpid(), 2), (STRANGER, 22.22)], hidden_gib=3, nvlink_group=1),
        card(mode=3),
    )
    shown = json.loads(gpuplan("inspect", "--json").stdout)
    device = shown["devices"][1]
    assert (device["index"], device["uuid"], device["name"]) == (1, uuid(1), "NVIDIA RTX A6000")
    assert device["total_bytes"] == 48 * GIB
    assert device["free_bytes"] == 43 * GIB - RESERVED - int(22.22 * GIB)
    assert device["unaccounted_bytes"] == 3 * GIB
    assert (device["utilization_percent"], device["temperature_celsius"], device["power_watts"]) == (90, 41, 71.5)
    stranger, own = device["processes"]
    assert (stranger["pid"], stranger["user"], stranger["ours"]) == (STRANGER, None, False)
    assert (own["user"], own["ours"], own["used_bytes"]) == (psutil.Process().username(), True, 2 * GIB)
    assert "python" in own["command"] or "pytest" in own["command"]
    assert own["age_seconds"] > 0
    assert [(link["index"], link["kind"]) for link in device["links"]] == [(0, "nvlink"), (2, "pcie")]
    assert 0 < shown["host"]["free_bytes"] <= shown["host"]["total_bytes"]
    assert shown["host"]["cache_free_bytes"] > 0

    text = gpuplan("inspect").stdout
    for words in (
        "22.2 GiB",
        "x foreign",
        "# ours",
        "? hidden    3.0 GiB",
        "NVLink to GPU 0",
        "compute mode exclusive",
    ):
        assert words in text


@pytest.mark.parametrize("arguments", [["inspect"], ["--help"], ["run", "--help"]])
def test_inspect_and_help_import_nothing_heavy(nvml, arguments):
    nvml.set(card())
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpuplan", *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "gpuplan" in imported
    assert not imported & {"torch", "transformers", "numpy", "textual", "pydantic"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("3,1", ["3", "1"]),
        ("", []),
        ("0,2,-1,1", ["0", "2"]),
        ("0,9,1", ["0"]),
        ("0,1,0", []),
        ("1gpu2, 3", ["1", "3"]),
        ("NoDevFiles", []),
        (uuid(2), ["2"]),
        ("GPU-33,GPU-11", ["3", "1"]),
        ("GPU-", []),
        ("GPU-11,GPU-ff,GPU-22", ["1"]),
        ("GPU-11,2", ["1"]),
        ("1,GPU-22", ["1"]),
        ("MIG-41bbbbbb", ["4:1"]),
        (f"MIG-{uuid(4)}/1/0", ["4:0"]),
        (None, ["0", "1", "2", "3", "4:0", "4:1"]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(nvml, monkeypatch, setting, expected):
    nvml.set(card(), card(), card(), card(), card(slices=[card(10, load=None), card(20, load=None)], memory="!4"))
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert numbers() == expected
    assert snapshot().fault is None


def test_a_mig_slice_has_its_own_memory(nvml):
    nvml.set(card(80, memory="!4", slices=[card(10, load=None), card(20, load=None)]))
    assert [device.total_bytes for device in snapshot().devices] == [10 * GIB, 20 * GIB]


@pytest.mark.parametrize("lost", [{"handle": "!15"}, {"handle": "!999"}, {"memory": "!15"}])
def test_a_lost_card_gets_a_line_and_the_others_keep_their_numbers(nvml, monkeypatch, lost):
    nvml.set(card(), card(), card(**lost), card())
    assert numbers() == ["0", "1", "3"]
    assert "GPU 2 does not answer" in gpuplan("inspect").stdout
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert numbers() == ["3"]


@pytest.mark.parametrize(("code", "words"), [(18, "reboot"), (9, "Driver Not Loaded")])
def test_a_broken_driver_gets_a_plain_line(nvml, code, words):
    nvml.set(card(), init=f"!{code}")
    done = gpuplan("inspect")
    assert done.returncode == 0
    assert words in done.stdout


def test_a_card_that_reports_almost_nothing_still_shows(nvml):
    absent = dict.fromkeys(["load", "celsius", "milliwatts", "limit_milliwatts", "mode", "reserved", "capability"])
    nvml.set(card(processes=[(STRANGER, None)], name="\udcf8\udc95", **absent))
    (device,) = snapshot().devices
    assert (device.name, device.power_watts, device.processes[0].used_bytes) == ("NVIDIA GPU", None, None)
    assert "load not reported" in gpuplan("inspect").stdout


def test_an_older_drivers_process_list_is_read(nvml):
    nvml.set(card(compute="!13", compute_v2=f"{STRANGER}:{GIB}", graphics=f"{STRANGER + 1}:{GIB // 4}"))
    assert [(p.pid, p.graphics) for p in snapshot().devices[0].processes] == [(STRANGER, False), (STRANGER + 1, True)]


def test_a_card_with_unified_memory_gets_the_hosts(nvml):
    nvml.set(card(memory=None, name="NVIDIA GB10"))
    hardware = snapshot()
    assert hardware.devices[0].total_bytes == hardware.host.total_bytes


def test_memory_freed_between_two_readings_gives_no_negative_figure(nvml):
    nvml.set(card(processes=[(STRANGER, 30)], memory=f"{48 * GIB} {47 * GIB}"))
    assert snapshot().devices[0].unaccounted_bytes == 0
    nvml.set(card(processes=[(STRANGER, 40)]))
    assert snapshot().devices[0].free_bytes == 8 * GIB - RESERVED


def test_an_unlisted_card_gets_its_bandwidth_from_nvml(nvml):
    nvml.set(card(name="NVIDIA Future 9000", bus_bits=512, megahertz=10_000, capability="14 0"))
    (device,) = snapshot().devices
    assert (device.speed.bytes_per_second, device.bfloat16) == (1280e9, True)


def test_a_saved_profile_describes_the_same_machine(nvml, tmp_path):
    nvml.set(
        card(nvlink_group=1),
        card(processes=[(os.getpid(), 5)], hidden_gib=2, nvlink_group=1),
        card(16, name="Unlisted", capability="7 5", mode=3),
        card(slices=[card(10), card(20)]),
    )
    assert gpuplan("inspect", "--save-profile", tmp_path / "here.yaml").returncode == 0
    live, saved = snapshot(), load_profile(str(tmp_path / "here.yaml"))

    def facts(hardware):
        devices = hardware.devices
        figures = [(d.number, d.free_bytes, d.unaccounted_bytes, d.bfloat16, d.busy, d.compute_mode) for d in devices]
        return (
            figures,
            [d.speed.flops for d in devices],
            hardware.nvlinked(devices[:2]),
            hardware.nvlinked(devices[1:3]),
        )

    assert facts(saved) == facts(live)
    assert facts(live)[2:] == (True, False)


def test_each_process_has_its_latest_load_or_none_where_the_driver_keeps_none(nvml):
    held = [(os.getpid(), 2), (4_000_000, 1)]
    nvml.set(
        card(48, held, process_loads=f"{os.getpid()}:20 {os.getpid()}:70"),
        card(48, held, process_loads="!6"),
        card(48, held),
    )
    devices = snapshot().devices
    assert [[process.gpu_percent for process in device.processes] for device in devices] == [
        [70, 0],
        [0, 0],
        [None, None],
    ]
    assert [bool(process.cpu_seconds) for process in devices[0].processes] == [True, False]
