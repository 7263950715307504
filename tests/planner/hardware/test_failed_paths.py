import json
from dataclasses import replace

import pytest

from gpuplan.planner.hardware import failed_paths
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.failed_paths import forget_failure, records_folder, remember_failure, with_failed_paths
from tests.support.nvml import card


@pytest.fixture
def machine(nvml):
    nvml.set(card(), card(), card(name="NVIDIA L40S"))
    hardware = snapshot()
    assert remember_failure(hardware.devices[0], hardware.driver, "paged attention", "it aborted")
    return hardware


def failed(hardware):
    return [device.failed_paths for device in hardware.devices]


def test_a_failure_holds_for_each_card_of_that_model_until_it_is_forgotten(machine):
    assert failed(snapshot()) == [("paged attention",), ("paged attention",), ()]
    forget_failure(machine.devices[1], machine.driver, "paged attention")
    assert failed(snapshot()) == [(), (), ()]


def test_another_driver_gets_a_new_try(machine):
    assert not any(failed(with_failed_paths(replace(machine, driver="999.1"))))


@pytest.mark.parametrize("upgraded", ["gpuplan", "torch", "triton"])
def test_another_version_gets_a_new_try(upgraded, machine, monkeypatch):
    version = failed_paths.package_version
    monkeypatch.setattr(failed_paths, "package_version", lambda name: "99" if name == upgraded else version(name))
    assert not any(failed(snapshot()))


def test_damaged_records_and_those_of_a_later_version_are_passed_over(machine):
    (file,) = records_folder().iterdir()
    later = json.loads(file.read_text()) | {"version": 2, "path": "CUDA graphs"}
    for number, content in enumerate([b"", b"[]", b"\xff", b'{"version": 1}', json.dumps(later).encode()]):
        (records_folder() / f"{number}.json").write_bytes(content)
    assert failed(snapshot())[0] == ("paged attention",)
