import pickle
from dataclasses import replace
from typing import get_args

import pytest

from gpuplan.errors import BadInput
from gpuplan.planner.backends import BACKENDS, HF_GENERATE, NATIVE, VLLM, BackendName
from gpuplan.planner.cost.backends import COST_MODELS, NativeCosts
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from tests.support.published import shape_of

MODEL = "meta-llama/Llama-3.2-3B-Instruct"


def plan(shape, **constraints):
    return make_plan(shape, load_profile("2xa10"), Workload(512, 512, 100), Constraints(**constraints))


@pytest.mark.parametrize("name", get_args(BackendName))
def test_a_plan_stores_its_backends_name_and_gives_its_record(name):
    decided = pickle.loads(pickle.dumps(plan(shape_of(MODEL), engine=name)))
    assert decided.fits
    assert decided.backend.name == decided.to_json()["path"] == name
    assert decided.backend == BACKENDS[name]


def test_a_further_backend_is_planned_from_its_record_and_its_cost_model(monkeypatch):
    heavy = replace(NATIVE, name="heavy")
    costs = type("HeavyCosts", (NativeCosts,), {"runtime_bytes": {"cuda": 2**30}, "block_tokens": {"cuda": 32}})
    monkeypatch.setitem(COST_MODELS, heavy, costs)
    monkeypatch.setitem(BACKENDS, "heavy", heavy)
    native, other = (plan(shape_of(MODEL), engine=name, batch=8, max_gpus=1) for name in ("tuned", "heavy"))
    assert other.backend is heavy
    assert other.placements[0].footprint.runtime_bytes == native.placements[0].footprint.runtime_bytes + 2**30
    assert other.batch.kv_tokens == native.batch.kv_tokens + 9 * 32


def test_a_model_without_native_support_takes_generate_unless_the_flag_forbids():
    shape = replace(shape_of(MODEL), native_obstacle="it has recurrent layers")
    assert plan(shape).backend is HF_GENERATE
    with pytest.raises(BadInput, match="it has recurrent layers"):
        plan(shape, engine="tuned")


@pytest.mark.parametrize("use", [{"quantize": "int8"}, {"offload": True}, {}])
def test_vllm_names_an_obstacle_to_what_the_others_can_do(use):
    assert VLLM.obstacle(shape_of(MODEL)) is None
    shape = replace(shape_of(MODEL), has_adapter=not use)
    assert VLLM.obstacle(shape, **use)
    assert NATIVE.obstacle(shape, **use) is HF_GENERATE.obstacle(shape, **use) is None
