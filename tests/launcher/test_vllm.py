"""The plan for vLLM, always; and real vLLM, with `pytest -m vllm -n 0` where it is installed."""

import importlib.util

import pytest

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.job.spec import read_job
from gpuplan.launcher.engine.vllm import engine_arguments
from gpuplan.launcher.model import Model
from tests.support.commands import ROOT, SHARED, TableJob, needs_shared, read_csv
from tests.support.commands import gpuplan as command
from tests.support.engines import assignment_of

LLAMA = SHARED / "measured/configs/meta-llama--Meta-Llama-3-70B"


@needs_shared
def test_vllm_is_given_the_sizes_that_free_memory_allows():
    plan = gpuplan.plan(LLAMA, hardware="shared-a6000", engine="vllm", dtype="float16")
    given = engine_arguments(assignment_of(Model.of(read_job({"model": LLAMA})), plan, ""))
    placements = plan.replicas[0].placements
    assert (plan.path, plan.precision.quantization) == ("vllm", None)
    assert given["tensor_parallel_size"] * given["pipeline_parallel_size"] == len(placements) > 1
    assert 512 + 256 <= given["max_model_len"] < plan.batch.kv_tokens
    for placement in placements:
        assert given["gpu_memory_utilization"] * placement.device.total_bytes < placement.device.free_bytes
        assert 0 < given["kv_cache_memory_bytes"] <= placement.footprint.kv_bytes


def test_it_is_chosen_by_the_flag_alone_and_mentioned_where_it_suits(tiny, tmp_path, monkeypatch):
    def mentioned(**options):
        plan = gpuplan.plan(tiny("llama"), **{"hardware": "a100-40gb"} | options)
        assert plan.path == "tuned"
        return any("--engine vllm" in reason for reason in plan.reasons)

    if not importlib.util.find_spec("vllm"):
        assert not mentioned()
        assert "pip install vllm" in TableJob(tmp_path, tiny("llama"), ["x"]).run("--engine", "vllm", status=1)
        (tmp_path / "vllm.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
    assert mentioned()
    assert not any([mentioned(rows=10), mentioned(quantize="nf4"), mentioned(hardware=None, devices="cpu")])
    with pytest.raises(BadInput, match="quantize at load"):
        gpuplan.plan(tiny("llama"), engine="vllm", quantize="int8")


@needs_shared
@pytest.mark.vllm
@pytest.mark.parametrize(("job", "table"), [("summarise.yaml", "validation.csv"), ("judge.yaml", "summaries.csv")])
def test_stories_1_and_3_get_our_own_engines_answers(job, table, tmp_path):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM")
    tables = []
    for engine in ("tuned", "vllm"):
        flags = ["-o", tmp_path / f"{engine}.csv", "--limit", 8, "--dtype", "float32", "--engine", engine]
        done = command("run", ROOT / "examples" / job, SHARED / "data/mts-dialog" / table, *flags)
        assert done.returncode == 0, done.stderr
        tables.append(read_csv(tmp_path / f"{engine}.csv"))
    for ours, theirs in zip(*tables, strict=True):
        means = [name for name in ours if name.endswith("_mean")]
        assert [float(theirs.pop(n)) for n in means] == pytest.approx([float(ours.pop(n)) for n in means], abs=1e-3)
        assert theirs == ours
