import pytest

from gpuplan.errors import BadInput
from gpuplan.planner.hardware import host
from gpuplan.planner.hardware.calibration import Calibration, calibration_path, save_calibrations
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.host import cache_folder, cgroup_memory
from gpuplan.planner.hardware.visible_devices import visibility_setting
from tests.support.nvml import GIB, card


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".", 1)).write_text(f"{text}\n")


def test_a_limit_on_a_parent_cgroup_counts_and_cached_files_do_not(tmp_path):
    write(
        tmp_path / "job",
        memory_max=1000,
        memory_current=700,
        memory_stat="anon 400\ninactive_file 200\nactive_file 100",
    )
    write(tmp_path / "job/step", memory_max="max", memory_current=5)
    assert list(cgroup_memory(tmp_path, "0::/job/step")) == [(1000, 600)]


def test_the_older_cgroup_layout_is_read(tmp_path):
    write(tmp_path / "memory/slurm", memory_limit_in_bytes=1000, memory_usage_in_bytes=300)
    assert list(cgroup_memory(tmp_path, "5:cpu:/other\n4:memory:/slurm")) == [(1000, 700)]


def test_the_cache_follows_hf_home_and_transformers_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "hub"
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path / "scratch"))
    assert cache_folder() == tmp_path / "scratch"


def test_the_cpu_splits_into_devices_with_budgets():
    assert [(d.kind, d.free_bytes) for d in snapshot("cpu:3x100MiB").devices] == [("cpu", 100 * 2**20)] * 3
    assert [d.free_bytes for d in snapshot("cpu:200MiB").devices] == [200 * 2**20]


@pytest.mark.parametrize("setting", ["cpu:0", "cpu:2xlots", "cpus", "cpu:2x0", "cpu:9999"])
def test_a_wrong_cpu_setting_shows_the_right_form(setting):
    with pytest.raises(BadInput, match="cpu:2x1GiB"):
        snapshot(setting)


def test_a_calibration_is_used_and_a_damaged_one_is_passed_over(nvml):
    nvml.set(card())
    usual = snapshot().devices[0]
    save_calibrations({usual.name: Calibration(1e9, 2e9, GIB)})
    assert (snapshot().devices[0].context_bytes, snapshot().devices[0].speed.flops) == (GIB, 2e9)
    calibration_path().write_text('{"version": 1, "devices": {"x": 3')
    assert snapshot().devices[0] == usual


def test_soft_limits_old_quotas_and_slurms_grant_count(tmp_path, monkeypatch):
    for name, text in {"memory.max": "max", "memory.high": "900", "memory.current": "100"}.items():
        (tmp_path / name).write_text(text)
    assert list(cgroup_memory(tmp_path, "0::/")) == [(900, 800)]

    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("50000")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000")
    monkeypatch.setattr(host, "_cgroup_folders", lambda *_: [tmp_path / "cpu"])
    assert len(host.usable_cores()) == 1

    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    assert host.read_host().free_bytes < host.read_host().total_bytes == 2**31


def test_the_cache_is_where_the_hubs_client_puts_it(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("HF_HUB_CACHE", "$SCRATCH/models")
    assert str(host.cache_folder()) == "/scratch/models"


def test_grid_engines_grant_hides_the_other_cards():
    assert visibility_setting({"SGE_HGR_gpu": "gpu1 gpu3"}) == "1,3"
    assert visibility_setting({"SGE_HGR_gpu": "1", "CUDA_VISIBLE_DEVICES": "0"}) == "0"
