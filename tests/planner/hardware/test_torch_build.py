"""Which builds of torch run where, and what the user is told to install."""

from dataclasses import replace

import pytest
import torch

from gpuplan.errors import GpuplanError
from gpuplan.launcher.pool.placement.live_hardware import runnable_hardware
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.torch_build import WHEELS, TorchBuild, find_mismatch
from tests.support.nvml import card

PYPI = TorchBuild("2.13.0+cu130", (13, 0), ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"))
CU126 = TorchBuild("2.13.0+cu126", (12, 6), ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"))
CPU_ONLY = TorchBuild("2.13.0+cpu", None, ())
K80, V100, A100, L40S, H100, B200, B300, RTX5090 = "3 7", "7 0", "8 0", "8 9", "9 0", "10 0", "10 3", "12 0"


def command(version, tag):
    return f"pip install torch=={version}+{tag} --index-url https://download.pytorch.org/whl/{tag}"


@pytest.fixture
def machine(nvml):
    def read(*capabilities, driver="580.65.06", driver_cuda=None):
        cards = [card(name="Card", capability=capability) for capability in capabilities]
        nvml.set(*cards, driver=driver, driver_cuda=driver_cuda)
        return snapshot()

    return read


def mismatch_of(build, hardware):
    return find_mismatch(build, hardware, hardware.devices)


@pytest.mark.parametrize(
    ("build", "capability", "driver", "driver_cuda"),
    [
        pytest.param(PYPI, H100, "580.65.06", 13000, id="exact"),
        pytest.param(PYPI, L40S, "580.65.06", None, id="an sm_86 binary on sm_89"),
        pytest.param(PYPI, B300, "590.44", 13010, id="an sm_100 binary on sm_103"),
        pytest.param(CU126, V100, "525.60.13", 12000, id="minor-version compatibility"),
        pytest.param(CU126, A100, "580.65.06", 13000, id="a newer driver"),
        pytest.param(PYPI, A100, "535.104.05", 13000, id="a forward-compatibility package"),
        pytest.param(replace(CU126, archs=("compute_90",)), B200, "570.86", 12080, id="PTX"),
        pytest.param(replace(PYPI, archs=("sm_100f",)), B300, "580.65.06", None, id="a family binary"),
        pytest.param(replace(PYPI, archs=()), V100, "580.65.06", None, id="torch lists no kernels"),
        pytest.param(PYPI, None, None, None, id="NVML reports nothing"),
    ],
)
def test_a_build_that_runs_is_let_through(machine, build, capability, driver, driver_cuda):
    assert mismatch_of(build, machine(capability, driver=driver, driver_cuda=driver_cuda)) is None


@pytest.mark.parametrize(
    ("build", "capability", "driver", "cause", "fix"),
    [
        (PYPI, A100, "535.104.05", "driver 580 or later; this machine's is 535.104.05", command("2.13.0", "cu126")),
        (PYPI, V100, "580.65.06", "no kernels for GPU 0 (Card, sm_70)", command("2.13.0", "cu126")),
        (PYPI, V100, "535.104.05", "driver 580", command("2.13.0", "cu126")),
        (PYPI, RTX5090, "570.86", "driver 580", command("2.11.0", "cu128")),
        (CU126, B200, "580.65.06", "no kernels for GPU 0 (Card, sm_100)", command("2.13.0", "cu130")),
        (CPU_ONLY, H100, "580.65.06", "CPU-only build", command("2.13.0", "cu130")),
        (CPU_ONLY, H100, "550.54", "CPU-only build", command("2.13.0", "cu126")),
        (replace(PYPI, version="2.15.0"), V100, "580.65.06", "sm_70", command("2.14.1", "cu126")),
        (replace(PYPI, version="2.13.0a0+git1"), V100, "580.65.06", "sm_70", command("2.14.1", "cu126")),
        (replace(PYPI, archs=("sm_100a",)), B300, "580.65.06", "sm_103", command("2.13.0", "cu130")),
        (replace(PYPI, archs=("sm_86", "compute_86")), A100, "580.65.06", "sm_80", command("2.13.0", "cu130")),
        (CU126, A100, "470.82", "driver 525 or later", "Upgrade to NVIDIA driver 525 or later"),
        (PYPI, K80, "580.65.06", "sm_37", "No published build"),
        (replace(PYPI, machine="aarch64"), V100, "580.65.06", "sm_70", "No published build"),
    ],
)
def test_a_build_that_cannot_run_gets_its_cause_and_its_fix(machine, build, capability, driver, cause, fix):
    mismatch = mismatch_of(build, machine(capability, driver=driver))
    assert cause in mismatch.cause
    assert fix in mismatch.fix


def test_ptx_does_not_count_on_a_driver_that_is_older_than_the_build(machine):
    build = replace(CU126, archs=("sm_80", "compute_80"))
    assert mismatch_of(build, machine(H100, driver="560.35", driver_cuda=12060)) is None
    assert "no kernels" in mismatch_of(build, machine(H100, driver="535.104.05", driver_cuda=12020)).cause


def test_cards_that_no_one_build_covers_are_offered_a_subset(machine):
    fix = mismatch_of(CPU_ONLY, machine(V100, B200, A100)).fix
    assert f"`--devices 0,2`:  {command('2.13.0', 'cu126')}" in fix


def test_a_card_with_no_kernels_is_left_out_with_a_note(machine):
    hardware = runnable_hardware(PYPI, machine(V100, A100), None)
    assert [device.index for device in hardware.devices] == [1]
    assert "no kernels for GPU 0" in hardware.notes[-1]
    assert command("2.13.0", "cu126") in hardware.notes[-1]


def test_only_the_cards_that_devices_names_are_judged(machine):
    hardware = machine(V100, A100)
    assert runnable_hardware(PYPI, hardware, "1") == hardware
    with pytest.raises(GpuplanError, match=r"(?s)no kernels for GPU 0.*cu126.*--devices 1`"):
        runnable_hardware(PYPI, hardware, "0,1")
    with pytest.raises(GpuplanError, match="--devices cpu"):
        runnable_hardware(PYPI, hardware, "0")


def test_a_named_card_that_has_died_does_not_hide_the_others(machine):
    assert len(runnable_hardware(PYPI, machine(A100), "0,1").devices) == 1


def test_the_table_of_wheels_agrees_with_torchs_own():
    published = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {})
    if not isinstance(published.get("12.6"), dict):
        pytest.skip("this torch does not list its builds by host architecture")
    ours = {"{}.{}".format(*wheel.cuda): {host: set(sms) for host, sms in wheel.sms.items()} for wheel in WHEELS}
    for cuda in ours.keys() & published.keys():
        assert ours[cuda] == published[cuda]
