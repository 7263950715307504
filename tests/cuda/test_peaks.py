"""The real command on every path: it ends with no recovery, drops no fast path, and peaks where its plan says."""

import re

import pytest

from tests.cuda.jobs import CudaJob, assert_peaks_as_planned
from tests.support import nullcuda
from tests.support.commands import ROOT, SHARED, SMOL, TableJob, needs_shared, read_csv, with_fault
from tests.support.nullcuda.hollow import hollow as write_hollow

pytestmark = pytest.mark.cuda_stand_in
GENERATE = ("--engine", "generate")


def check(job, spare_mib=512, **planned):
    report = job.report
    assert {key: report["plan"][key] for key in planned} == planned
    assert {device["kind"] for device in report["plan"]["devices"]} == {"cuda"}
    assert (report["rows_failed"], report["rows_not_reached"], job.recoveries) == (0, 0, [])
    assert "running without" not in job.said
    assert_peaks_as_planned(report, spare_mib)


def layout(pipeline=1, tensor=1):
    return {"replicas": 1, "pipeline": pipeline, "tensor": tensor}


@needs_shared
@pytest.mark.parametrize(("card", "dtype", "quantization"), [("a100", "bfloat16", None), ("t4", "float16", "int8")])
def test_the_summarise_example_runs_on_a_whole_llama_8b(card, dtype, quantization, tmp_path):
    model = write_hollow(tmp_path / "model", "llama-3.1-8b", tokenizer=SMOL)
    job = TableJob(tmp_path, model, [])
    (tmp_path / "job.yaml").write_text((ROOT / "examples/summarise.yaml").read_text().replace(SMOL, str(model)))
    (tmp_path / "in.csv").write_bytes((SHARED / "data/mts-dialog/validation.csv").read_bytes())
    machine = nullcuda.environment(card)
    job.said = job.run("--devices", "0", env=machine)
    check(job, path="tuned", dtype=dtype, quantization=quantization)
    assert job.report["plan"]["model"]["parameters"] == 8_030_261_248
    assert len(read_csv(job.output)) == 100
    assert nullcuda.counts(machine).replays > 2  # the trial makes two


@pytest.mark.parametrize(
    ("card", "model", "dtype", "keys"),
    [
        ("h100", "llama-3.1-8b", "bfloat16", {"temperature": 0.8, "top_p": 0.9}),
        ("t4", "llama-3.2-3b", "float16", {}),
        ("3090", "gemma-2-9b", "bfloat16", {}),  # soft caps and windows
    ],
)
def test_16_bits(card, model, dtype, keys, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow(model, 2), **keys).run_on(card)
    check(job, path="tuned", dtype=dtype)
    assert job.counts.replays > 10


@pytest.mark.parametrize(("card", "quantize"), [("3090", "nf4"), ("a100", "int8"), ("t4", "int8")])
def test_quantized_at_load(card, quantize, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.1-8b", 2), quantize=quantize).run_on(card)
    check(job, path="tuned", quantization=quantize)
    assert job.counts.replays > 10


@pytest.mark.parametrize("card", ["a100", "t4"])  # our kernel, and transformers' loop
def test_a_mixture_of_experts(card, hollow, tmp_path):
    """Long prompts, so that the peak is that of the run and not of the load. The batch dwindles to a few rows."""
    job = CudaJob(tmp_path, hollow("qwen3-30b-a3b", 2), rows=256, tokens=(1000, 3000), max_new_tokens=16).run_on(card)
    check(job, path="tuned")
    (device,) = job.report["plan"]["devices"]
    assert device["peak_bytes"] > device["load_peak_bytes"]


@pytest.mark.parametrize(
    ("card", "model", "keys"),
    [
        ("3090", "llama-3.2-3b", {}),
        ("a100", "llama-3.1-8b", {"tokens": (20, 30), "max_new_tokens": 100}),  # its peak is in decoding
        ("h100", "gpt-oss-20b", {}),  # experts, and eager attention
    ],
)
def test_the_generate_path(card, model, keys, hollow, tmp_path):
    check(CudaJob(tmp_path, hollow(model, 2), **keys).run_on(card, *GENERATE), path="generate")


def test_the_generate_path_with_no_mask_and_no_flash_kernel(hollow, tmp_path):
    """Before torch 2.14, SDPA would take its math kernel here, and six times the memory."""
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 2), rows=16, tokens=(2000, 2000))
    check(job.run_on("t4", *GENERATE, fault=with_fault("no_padding")), path="generate")


def test_a_node_with_no_c_compiler_keeps_flash_attention_and_graphs(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 2))
    job.run_on("a100", fault={"CC": "/no/such/compiler", "TRITON_CACHE_DIR": str(tmp_path / "triton")})
    assert re.findall(r"running without ([\w ]+) \(", job.said) == ["paged attention", "fused layers", "fused sampling"]
    assert (job.report["rows_failed"], job.report["rows_not_reached"], set(job.recoveries)) == (0, 0, {"path_dropped"})
    assert job.counts.replays > 10
    assert_peaks_as_planned(job.report)


@pytest.mark.parametrize(
    ("model", "without", "replays"),
    [("llama-3.2-3b", "graphs", False), ("llama-3.2-3b", "triton", True), ("qwen3-30b-a3b", "paged-attention", True)],
)
def test_without_some_fast_paths(model, without, replays, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow(model, 2)).run_on("a100", "--without", without)
    check(job, path="tuned")
    assert (job.counts.replays > 0) == replays


@pytest.mark.parametrize("engine", ["tuned", "generate"])
def test_offload(engine, hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.1-8b", 4), rows=40, max_new_tokens=8, quantize="never")
    check(job.run_on("3090", "--max-memory", "4.6GiB", "--engine", engine), path=engine)
    assert job.report["plan"]["host_bytes"]


def test_every_stage_of_a_pipeline(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.1-8b", 6), rows=800, tokens=(50, 150))
    check(job.run_on("a100", "--pipeline", 3, "--batch", 256, cards=3), path="tuned", layout=layout(pipeline=3))
    assert job.counts.replays > 2 * job.counts.downloads  # a step has one download, and most have three replays


def test_tensor_ranks(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.1-8b", 2)).run_on("t4", "--tensor", 2, cards=2)
    check(job, path="tuned", layout=layout(tensor=2))


def test_a_model_spread_by_accelerate(hollow, tmp_path):
    job = CudaJob(tmp_path, hollow("llama-3.2-3b", 2)).run_on("t4", *GENERATE, "--pipeline", 2, cards=2, fault={})
    check(job, path="generate", layout=layout(pipeline=2))
    assert job.counts.peer_copies > 100
