"""The native engine beside vLLM, the batch's growth, and the FP8 cache."""

from dataclasses import replace

import pytest

from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.hardware.measured import MeasuredSpeed
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Process
from gpuplan.planner.model.spec import Precision
from gpuplan.planner.plan import Constraints, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.layouts import Search
from tests.planner.test_host_memory import JOB, plan, shape

H100 = load_profile("h100")
LONG = Workload(2000, 2000, 100, rows=200_000)
STEPS = [StepShape(2048, 4, 500, False), StepShape(1, 1, 500, True), StepShape(256, 256, 1000, True)]


def time_model(model, engine, hardware=H100, tensor=1):
    return Search(shape(model), hardware, JOB, Constraints(engine=engine)).fitter(Precision("bfloat16"), tensor).time


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-9b", "glm-4.7-flash"])
def test_unmeasured_the_native_engine_is_never_quicker_than_vllm(model):
    for step in STEPS:
        ours, theirs = (time_model(model, engine).step_seconds(H100.devices, step) for engine in ("tuned", "vllm"))
        assert ours.layer >= theirs.layer and ours.rest >= theirs.rest
    assert time_model(model, "tuned").step_seconds(H100.devices, STEPS[0]) > time_model(model, "vllm").step_seconds(
        H100.devices, STEPS[0]
    )


def test_a_run_may_show_that_it_is():
    setting = time_model("llama-3.1-8b", "tuned").setting(H100.devices[0])
    measured = replace(H100, measured=(MeasuredSpeed(setting, 10, {8.0: 0.6}),))
    ours, theirs = (time_model("llama-3.1-8b", engine, measured) for engine in ("tuned", "vllm"))
    assert ours.step_seconds(H100.devices, STEPS[2]) < theirs.step_seconds(H100.devices, STEPS[2])


def engine_for(hardware=H100, workload=LONG, overrides=None, model="gpt-oss-120b", **constraints):
    constraints = Constraints(**{"may_take_vllm": True} | constraints)
    return make_plan(shape(model), hardware, workload, constraints, overrides or RuntimeOverrides()).backend.name


def test_auto_takes_vllm_only_where_every_condition_holds():
    ours, theirs = (plan("gpt-oss-120b", H100, LONG, engine=engine) for engine in ("tuned", "vllm"))
    assert ours.seconds > 1.25 * theirs.seconds
    assert engine_for() == "vllm"
    shared = replace(H100, devices=(replace(H100.devices[0], processes=(Process(7, "alice", used_bytes=2**28),)),))
    assert {
        engine_for(may_take_vllm=False),
        engine_for(shared),
        engine_for(workload=replace(LONG, rows=500)),  # its start would not be repaid
        engine_for(workload=replace(LONG, has_grammar=True)),
        engine_for(workload=replace(LONG, is_interactive=True)),
        engine_for(without=frozenset({"CUDA graphs"})),
        engine_for(model="llama-3.1-8b"),
        engine_for(overrides=RuntimeOverrides(on_vllm=False)),
    } == {"tuned"}


def test_a_run_keeps_vllm_where_it_can():
    on_vllm, short = RuntimeOverrides(on_vllm=True), replace(LONG, rows=5)
    kept = replace(H100, devices=(H100.devices[0].keeping(2**32),))
    assert engine_for(workload=short, overrides=on_vllm) == engine_for(kept, short, on_vllm) == "vllm"
    assert engine_for(workload=short, overrides=on_vllm, may_take_vllm=False) == "tuned"


def test_the_batch_grows_while_that_saves_five_percent_and_no_further():
    workload = Workload(50, 50, 200)
    decided = plan("gpt-oss-20b", H100, workload)
    size = decided.batch.sequences
    half, double = (plan("gpt-oss-20b", H100, workload, batch=n).rows_per_second for n in (size // 2, size * 2))
    assert size > 256 and half <= 0.95 * decided.rows_per_second and decided.rows_per_second > 0.95 * double
    assert decided.placements[0].left_bytes > 2**33
    assert plan("llama-3.1-8b", H100, Workload(1000, 1000, 4)).batch.sequences == 256


def test_an_fp8_cache_is_listed_and_never_chosen():
    hardware = load_profile("3090")
    decided = plan("llama-3.1-8b", hardware, Workload(200, 200, 2000))
    assert ("--kv-dtype", "fp8") in [one.flags for one in decided.alternatives] and not decided.precision.fp8_cache
    for engine in ("tuned", "vllm"):
        wide, narrow = (plan("llama-3.1-8b", hardware, engine=engine, kv_dtype=name) for name in (None, "fp8"))
        assert narrow.batch.sequences > 1.7 * wide.batch.sequences
