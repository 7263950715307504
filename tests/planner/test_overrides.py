from dataclasses import replace

import pytest

from gpuplan.errors import BadInput
from gpuplan.planner.backends import HF_GENERATE
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Host
from gpuplan.planner.plan import Constraints, Layout, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan
from tests.support.published import shape_of

GIB = 2**30
FALLEN_BACK = RuntimeOverrides(generate_because="a layer never reached the attention hook")


def plan(overrides, hardware="2xa100-40gb", free_gib=None, **constraints):
    machine = replace(load_profile(hardware), host=Host(64 * GIB, 60 * GIB))
    if free_gib:
        machine = replace(machine, devices=tuple(replace(d, free_bytes=free_gib * GIB) for d in machine.devices))
    shape = shape_of("meta-llama/Llama-3.1-8B-Instruct")
    return make_plan(shape, machine, Workload(512, 512, 256), Constraints(**constraints), overrides)


def test_a_fallback_is_credited_to_warm_up_and_a_flag_to_the_user():
    decided = plan(FALLEN_BACK)
    assert decided.backend is HF_GENERATE
    assert FALLEN_BACK.generate_because in decided.reasons[-1]
    assert "--engine" not in " ".join(decided.reasons)
    assert "--engine asks for it" in plan(FALLEN_BACK, engine="generate").reasons[-1]


@pytest.mark.parametrize(
    ("constraints", "words"), [({"engine": "tuned"}, "attention hook"), ({"tensor": 2}, "cannot split a layer")]
)
def test_a_fallback_never_overrules_a_flag(constraints, words):
    with pytest.raises(BadInput, match=words):
        plan(FALLEN_BACK, **constraints)


@pytest.mark.parametrize(
    ("asked", "words"), [(None, "pinned to float32"), ("float16", "pinned to float32"), ("float32", "fixed at float32")]
)
def test_a_pinned_dtype_is_the_users_only_if_they_asked_for_it(asked, words):
    decided = plan(RuntimeOverrides(dtype="float32"), dtype=asked)
    assert decided.precision.dtype == "float32"
    assert words in " ".join(decided.reasons)


def test_a_pinned_quantization_is_kept_where_there_is_room_and_not_blamed_on_memory():
    pinned = RuntimeOverrides(dtype="bfloat16", quantize="int8")
    decided = plan(pinned)
    assert decided.precision.method == "int8"
    (warning,) = decided.warnings
    assert "pinned" in warning
    assert "--quantize" not in warning
    assert plan(pinned, quantize="int8").warnings == ()


def test_a_refusal_offers_a_pinned_run_no_other_precision():
    flags = {"hardware": "a100-40gb", "free_gib": 20, "dtype": "float32", "quantize": "never", "offload": False}
    free = plan(RuntimeOverrides(), **flags).refusal
    pinned = plan(RuntimeOverrides(dtype="float32", quantize="never"), **flags).refusal
    for cure in ("--quantize", "--dtype"):
        assert cure in free
        assert cure not in pinned
    assert "--wait" in pinned


def test_a_run_that_does_not_offload_is_refused_and_told_of_its_pin():
    pinned = RuntimeOverrides(dtype="bfloat16", quantize="never", offload=False)
    assert "pinned to bfloat16" in plan(pinned, "a10", free_gib=10).refusal
    assert plan(replace(pinned, offload=True), "a10", free_gib=10).placements[0].offload
    assert plan(pinned, "a10", free_gib=10, offload=True).placements[0].offload


def test_links_through_host_memory_turn_tensor_ranks_into_a_pipeline():
    assert plan(RuntimeOverrides(), "2xt4").layout == Layout(1, 1, 2)
    decided = plan(RuntimeOverrides(links_through_host=True), "2xt4")
    assert decided.layout == Layout(1, 2, 1)
    assert "through host memory" in decided.reasons[-1]
