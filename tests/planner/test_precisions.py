"""When a plan rounds activations to FP8, tries an encoder in float16, or lengthens the steps for experts."""

from dataclasses import replace

import pytest

from gpuplan.launcher.offline.storage.resume import RunFingerprint
from gpuplan.launcher.pool.placement.placer import with_precision
from gpuplan.planner.fast_paths import FP8_PRODUCTS
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.model.quantization.config import QuantizationConfig
from gpuplan.planner.model.spec import Quantization
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan
from tests.support.published import shape_of

WORKLOAD = Workload(500, 500, 100, rows=10_000)
FP8 = {"type": "float", "num_bits": 8}


def fp8_model():
    stored = Quantization("fp8", 8, 128, loader="gpuplan", fp8_activations=True)
    return replace(shape_of("meta-llama/Llama-3.2-3B-Instruct"), stored_quantization=stored)


def encoder(stored_dtype="float32"):
    shape = shape_of("meta-llama/Llama-3.2-3B-Instruct")
    return replace(shape, output="hidden_states", stored_dtype=stored_dtype, native_obstacle="it generates nothing")


def plan_of(shape, hardware, overrides=NO_OVERRIDES, **constraints):
    return make_plan(shape, load_profile(hardware), WORKLOAD, Constraints(**constraints), overrides)


def compressed(**group):
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("settings", "declares"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, True),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "fp8"}, False),
        (compressed(weights=FP8, input_activations=FP8), True),
        (compressed(weights=FP8, input_activations=None), False),
        (compressed(weights={"type": "int", "num_bits": 8}, input_activations={"type": "int", "num_bits": 8}), False),
    ],
)
def test_what_declares_fp8_activations(settings, declares):
    assert QuantizationConfig(settings).quantization.fp8_activations == declares


@pytest.mark.parametrize(
    ("hardware", "constraints", "rounds"),
    [
        ("1xh100", {}, True),
        ("1xa6000", {}, False),
        ("1xh100", {"without": frozenset({FP8_PRODUCTS})}, False),
        ("1xh100", {"dtype": "float32"}, False),
    ],
)
def test_fp8_activations_are_taken_only_where_the_card_multiplies_them_and_the_plan_says_so(
    hardware, constraints, rounds
):
    plan = plan_of(fp8_model(), hardware, **constraints)
    assert plan.to_json()["fp8_activations"] == rounds
    assert any("--without fp8-products" in reason for reason in plan.reasons) == rounds


@pytest.mark.parametrize("hardware", ["1xh100", "1xa6000"])
@pytest.mark.parametrize("stored", [{}, {"fp8_activations": True}], ids=["an older journal", "with FP8 activations"])
def test_a_resumed_run_keeps_its_journals_activations_on_any_card(stored, hardware):
    journal = RunFingerprint("a/model", "main", None, "abc", "bfloat16", "fp8", **stored)
    plan = plan_of(fp8_model(), hardware, with_precision(NO_OVERRIDES, fp8_model(), journal))
    assert plan.precision.fp8_activations == bool(stored) == (journal.id != "abc bfloat16 fp8")


@pytest.mark.parametrize("hardware", ["1xh100", "1xt4"])
def test_a_float32_encoder_is_tried_in_float16_with_room_for_float32(hardware):
    plan, exact = plan_of(encoder(), hardware), plan_of(encoder(), hardware, dtype="float32")
    assert (plan.precision.dtype, plan.precision.on_trial, exact.precision.on_trial) == ("float16", True, False)
    assert plan.placements[0].footprint.load_peak_bytes > exact.placements[0].footprint.load_peak_bytes
    assert plan.seconds < exact.seconds


@pytest.mark.parametrize(
    ("shape", "overrides", "dtype"),
    [
        (encoder("bfloat16"), NO_OVERRIDES, "bfloat16"),
        (encoder(), RuntimeOverrides(dtype="float32", on_trial=False), "float32"),
        (encoder(), RuntimeOverrides(dtype="float16", on_trial=False), "float16"),
        (encoder(), RuntimeOverrides(on_trial=False), "float32"),
    ],
)
def test_no_trial_is_planned_for_16_bits_as_stored_or_once_a_run_has_settled_it(shape, overrides, dtype):
    precision = plan_of(shape, "1xh100", overrides).precision
    assert (precision.dtype, precision.on_trial) == (dtype, False)


def test_experts_get_longer_steps_where_that_costs_no_sequence():
    experts = shape_of("Qwen/Qwen3-30B-A3B")
    assert plan_of(experts, "1xh200").batch.step_tokens == 8192
    assert plan_of(shape_of("meta-llama/Llama-3.2-3B-Instruct"), "1xh200").batch.step_tokens == 2048
    tight = plan_of(experts, "1xh200", max_memory_bytes=62 * 2**30).batch
    assert (tight.sequences < 256, tight.step_tokens <= 2048) == (True, True)
