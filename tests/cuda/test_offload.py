"""Weights in host memory, at published models' widths; and leaving a vLLM that cannot start."""

import pytest

from tests.cuda.jobs import CudaJob, assert_peaks_as_planned
from tests.cuda.test_steps import script
from tests.support import nullcuda
from tests.support.nullcuda.hollow import hollow as write_hollow

pytestmark = pytest.mark.cuda_stand_in


@pytest.mark.parametrize(
    ("model", "layers", "keys", "card"),
    [
        pytest.param("llama-3.1-70b", 80, {}, "a6000", marks=pytest.mark.exhaustive),
        ("qwen3-30b-a3b", 48, {}, "3090"),
        pytest.param(
            "gpt-oss-20b", 36, {"packing": "mxfp4", "num_local_experts": 128}, "a6000", marks=pytest.mark.exhaustive
        ),
    ],
    ids=["llama-3.1-70b", "qwen3-30b-a3b", "gpt-oss-120b"],
)
def test_the_peak_and_the_copies_are_the_plans_and_only_a_router_makes_the_host_wait(
    model, layers, keys, card, tmp_path
):
    whole, few = (write_hollow(tmp_path / str(count), model, count, **keys) for count in (layers, 4))
    report = script("offload_counts", card, whole, few)
    device = report["device"]
    assert device["offloaded_layers"] == 4
    assert report["peak_bytes"] == pytest.approx(device["peak_bytes"], rel=0.02)
    for step in report["full"]:
        assert (step["syncs"], step["uploaded_bytes"]) == (1, pytest.approx(device["host_bytes"], rel=0.05))
    (lone,) = report["lone"]
    has_experts = model != "llama-3.1-70b"
    assert (lone["syncs"], lone["uploaded_bytes"] < device["host_bytes"] / 10) == (1 + 4 * has_experts, has_experts)


def test_a_pipeline_streams_on_every_stage_and_goes_on_if_the_driver_will_not_pin(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 8), rows=40, max_new_tokens=8, quantize="int8")
    machine = nullcuda.environment("3090", 2, no_pinning=True)
    job.run_on("3090", "--pipeline", 2, "--max-memory", "2.9GiB", cards=2, machine=machine)
    assert all(device["host_bytes"] for device in job.report["plan"]["devices"])
    assert (job.report["rows_failed"], job.recoveries) == (0, [])
    assert "the driver would not pin" in " ".join(job.said.split())
    assert_peaks_as_planned(job.report)


def test_an_fp8_cache(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 2)).run_on("3090", "--kv-dtype", "fp8")
    assert (job.report["plan"]["kv_dtype"], job.recoveries, job.counts.replays > 10) == ("fp8", [], True)
    assert_peaks_as_planned(job.report)


def test_a_vllm_that_cannot_start_is_left_for_the_native_engine(hollow, tmp_path):
    """An earlier run has found the native engine slow here, so `auto` takes a vLLM that was built for another torch."""
    from gpuplan.planner.hardware.calibration import save_speed
    from gpuplan.planner.hardware.measured import MeasuredSpeed, Setting

    (tmp_path / "site/vllm-0.32.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/vllm-0.32.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.32.0\n")
    (tmp_path / "site/vllm.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    save_speed(MeasuredSpeed(Setting(nullcuda.CARDS["a100"].name, "tuned", "bfloat16", 600_000_000), 10, {8.0: 1e4}))
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 2), rows=40, max_new_tokens=8)
    said = " ".join(job.run_on("a100", fault={"PYTHONPATH": str(tmp_path / "site")}).said.split())
    assert "vLLM is installed, and is predicted" in said and "undefined symbol" in said
    assert (job.recoveries, job.report["rows_failed"], len(job.rows)) == (["engine_changed"], 0, 40)
    assert (job.report["plan"]["path"], job.report["provenance"]["engines"]) == ("tuned", ["tuned"])
