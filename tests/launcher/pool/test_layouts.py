"""Every layout, in real processes on CPU devices, against one device."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpuplan.errors import BadInput
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.request import GenerateResult
from gpuplan.planner.model.architectures import TESTED_FAMILIES
from gpuplan.planner.plan import Layout, Workload
from tests.support.commands import SMOL
from tests.support.engines import Local, load, planned, requests_for
from tests.support.models import prompts
from tests.support.pools import pool_of

REQUESTS = requests_for(prompts(12), 10)
SHARDED = {"pipeline 2": (1, 2, 1), "pipeline 3": (1, 3, 1), "tensor 2": (1, 1, 2), "2 x pipeline 2": (2, 2, 1)}


@functools.cache
def on_one_device(source, **constraints):
    return Local(source, **constraints).run(REQUESTS)


def check_layout(source, replicas, pipeline, tensor, **constraints):
    layout = {"replicas": replicas, "pipeline": pipeline, "tensor": tensor}
    with pool_of(source, batch=5, **layout, **constraints) as driven:
        assert driven.pool.plan.layout == Layout(replicas, pipeline, tensor)
        driven.until(lambda: all(replica.ready for replica in driven.pool.replicas))
        assert driven.answer(REQUESTS) == on_one_device(source, **constraints)
        assert all(replica.heartbeat.max_num_seqs for replica in driven.pool.replicas)
        return driven


# Every layout is in the default run; the other pairs take minutes more.
USUAL = {
    "llama": "2 x pipeline 2",
    "qwen3": None,
    "mixtral": "tensor 2",
    "bloom": "pipeline 3",
    "gpt2": None,
    "qwen3_5_moe": "pipeline 2",
}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=() if layout == usual else pytest.mark.exhaustive)
        for family, usual in USUAL.items()
        for layout in SHARDED
        if layout != "tensor 2" or family not in ("bloom", "gpt2")
    ],
)
@pytest.mark.parametrize("rules", [pytest.param("gloo", marks=pytest.mark.exhaustive), "nccl"])
def test_a_sharded_model_gives_the_single_device_tokens(family, layout, rules, tiny, fault, tmp_path):
    if rules == "nccl":
        fault("nccl_rules", count_in=tmp_path / "used")
    assert check_layout(tiny(family), *SHARDED[layout]).told() == []
    assert (tmp_path / "used").exists() == (rules == "nccl" and layout != "tensor 2")


@pytest.mark.parametrize(("pipeline", "tensor"), [(2, 1), pytest.param(1, 3, marks=pytest.mark.exhaustive)])
def test_a_real_model_gives_the_single_device_tokens(pipeline, tensor):
    assert check_layout(SMOL, 1, pipeline, tensor).told() == []


@pytest.mark.exhaustive
def test_pipeline_and_tensor_combine(tiny):
    assert check_layout(tiny("gemma3_text"), 1, 2, 2).told() == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", sorted(TESTED_FAMILIES))
def test_every_native_family_can_be_sharded(family, tiny):
    assert check_layout(tiny(family), 1, 3, 1).told() == []
    if planned(tiny(family))[1].shape.split_divisor % 2 == 0:
        assert check_layout(tiny(family), 1, 1, 2).told() == []


@pytest.mark.exhaustive
def test_two_replicas_of_a_quantized_pipeline_answer_every_row(tiny):
    with pool_of(tiny("bloom"), replicas=2, pipeline=2, quantize="int8") as driven:
        results = driven.answer(REQUESTS)
        assert driven.told() == []
    exact = on_one_device(tiny("bloom"))
    assert all(isinstance(result, GenerateResult) for result in results)
    assert sum(a.tokens[0] == b.tokens[0] for a, b in zip(results, exact, strict=True)) >= 9


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("corrupt_link", (1, 2, 1)),
        pytest.param("corrupt_link", (1, 1, 2), marks=pytest.mark.exhaustive),
        pytest.param("hung_link", (1, 2, 1), marks=pytest.mark.exhaustive),
    ],
)
def test_a_bad_link_is_found_and_routed_round(name, layout, tiny, fault):
    fault(name)
    pool_config = PoolConfig(hang_seconds=8) if name == "hung_link" else None
    with pool_of(tiny("llama"), pool_config=pool_config, pipeline=layout[1], tensor=layout[2]) as driven:
        assert driven.answer(REQUESTS) == on_one_device(tiny("llama"))
    (told,) = driven.told()
    assert told.kind == "link"
    assert "through host memory" in told.text
    assert driven.pool.placer.overrides.links_through_host


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "mixtral", "phi3", "gpt2", "bloom", "gemma3", "gpt_oss", "qwen3_next"]
)
@pytest.mark.parametrize(("pipeline", "tensor"), [(3, 1), (2, 2)])
def test_each_rank_loads_exactly_its_predicted_bytes(family, pipeline, tensor, tiny):
    if family in ("gpt2", "bloom") and tensor > 1:
        with pytest.raises(BadInput, match="no tensor-parallel plan"):
            planned(tiny(family), pipeline=pipeline, tensor=tensor)
        return
    model, plan = planned(tiny(family), pipeline=pipeline, tensor=tensor)
    for rank, placement in enumerate(plan.placements):
        assert sum(p.nbytes for p in load(model, plan, rank).parameters()) == placement.footprint.weights_bytes


def test_a_model_that_cannot_be_staged_is_spread_by_accelerate(tiny):
    with pool_of(tiny("t5"), pipeline=2) as driven:
        assert (driven.pool.plan.backend.name, driven.pool.plan.layout.pipeline) == ("generate", 2)
        assert driven.answer(REQUESTS) == on_one_device(tiny("t5"))


@pytest.mark.real_start
def test_offloaded_layers_give_the_same_tokens_within_the_planned_peak():
    constraints = {"devices": "cpu:1x420MiB", "quantize": "never", "offload": True}
    with pool_of(SMOL, workload=Workload(60, 80, 10, rows=12), **constraints) as driven:
        (placement,) = driven.pool.plan.placements
        assert 0 < len(placement.offload.layers) < 30
        assert driven.answer(REQUESTS) == on_one_device(SMOL)
        assert driven.told() == []
    assert driven.pool.peaks["CPU-0"][1] <= placement.footprint.peak_bytes <= 420 * 2**20


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_weights_load_to_the_same_model(zipped, tiny, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path, dirs_exist_ok=True)
    tensors = {
        name: t.mT.contiguous().mT if "up_proj" in name else t
        for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (tmp_path / "model.safetensors").unlink()
    assert Local(tmp_path).run(REQUESTS) == on_one_device(tiny("qwen3"))


def test_a_missing_tensor_is_refused_not_filled_with_random_numbers(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny("llama") / "model.safetensors")
    del tensors["model.layers.2.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(BadInput, match=r"layers\.2\.mlp\.up_proj"):
        Local(tmp_path)
