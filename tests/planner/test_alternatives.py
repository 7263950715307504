import json
from dataclasses import replace

import pytest

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.plan import Constraints, Layout, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.tui.plain.render import plan_text
from gpuplan.units import parse_duration
from tests.planner.test_planner import BIG, plan, with_free
from tests.support.published import CONFIGS, shape_of

EIGHT, MIXTURE = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-30B-A3B"
JOB = Workload(512, 512, 256, rows=10_000)


def by_flags(decided):
    return {" ".join(alternative.flags): alternative for alternative in decided.alternatives}


def test_a_model_that_barely_fits_stays_unquantized_and_warns_of_the_quicker_way():
    decided = plan(BIG, "3xa6000", JOB, offload=False)
    assert decided.precision.quantization is None
    assert decided.batch.sequences <= 3
    assert by_flags(decided)["--quantize int8"].speedup > 10
    assert by_flags(decided)["--hardware 4xa6000"].precision.quantization is None
    assert any(warning.startswith("--quantize int8 is predicted") for warning in decided.warnings)


def test_a_good_plan_has_no_warning():
    assert plan(EIGHT, "h100", JOB).warnings == ()


@pytest.mark.parametrize(
    ("model", "hardware", "given"),
    [
        (BIG, "3xa6000", {}),
        (BIG, "2x24GB", {}),
        (BIG, "shared-a6000", {"devices": "3,5,6"}),
        (MIXTURE, "2xrtx-3090", {}),
        (EIGHT, "4xa10", {"max_gpus": 1}),
        (EIGHT, "t4", {"quantize": "nf4"}),
    ],
)
def test_each_alternatives_flags_give_its_plan_and_none_beats_another(tmp_path, model, hardware, given):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model]))
    options = {"hardware": hardware, "rows": 10_000} | given
    at_hand = [a for a in gpuplan.plan(tmp_path, **options).alternatives if "checkpoint" not in a.note]
    assert at_hand
    for alternative in at_hand:
        flag, value = (*alternative.flags, True)[:2]
        followed = gpuplan.plan(tmp_path, **options | {flag[2:].replace("-", "_"): value})
        assert (followed.layout, followed.precision) == (alternative.layout, alternative.precision)
        assert followed.seconds == pytest.approx(alternative.seconds)

    def costs(a):
        return a.seconds, a.layout.replicas * a.layout.pipeline * a.layout.tensor, -a.precision.weight_bits

    for one in at_hand:
        for other in at_hand:
            assert one is other or any(a < b for a, b in zip(costs(one), costs(other), strict=True))


def test_waiting_is_proposed_for_a_better_precision_and_growing_for_more_replicas():
    squeezed = plan(EIGHT, with_free("a6000", 13), JOB)
    assert squeezed.precision.method == "int8"
    assert by_flags(squeezed)["--wait"].precision.quantization is None
    assert by_flags(plan(EIGHT, with_free("a6000", 47, 2), JOB))["--grow"].layout == Layout(2, 1, 1)


def test_vllm_is_proposed_where_it_is_much_quicker_unless_the_job_cannot_use_it():
    shape = replace(shape_of(EIGHT), native_obstacle="its attention is unknown")
    hardware = load_profile("h100")
    assert by_flags(make_plan(shape, hardware, JOB, Constraints()))["--engine vllm"].speedup > 3
    unsuited = make_plan(shape, hardware, JOB, Constraints(suits_vllm=False))
    assert all(alternative.backend.name != "vllm" for alternative in unsuited.alternatives)


def test_a_refusal_names_what_would_fit():
    refusal = plan(BIG, "a6000", JOB, quantize="never", offload=False).refusal
    for cure in ("--quantize nf4", "--hardware 3xa6000 (2 more cards)", "AWQ"):
        assert cure in refusal


@pytest.mark.parametrize(("hours", "method"), [(1000, None), (5, "int8")])
def test_a_deadline_takes_the_best_precision_that_meets_it(hours, method):
    decided = plan(BIG, "3xa6000", JOB, finish_within_seconds=3600 * hours)
    assert decided.precision.method == method
    assert decided.seconds <= 3600 * hours
    assert any("to finish within 5h00m" in warning for warning in decided.warnings) == bool(method)


def test_a_deadline_overrules_neither_a_flag_nor_a_run_that_has_begun():
    refused = plan(BIG, "3xa6000", JOB, quantize="never", finish_within_seconds=5 * 3600)
    assert not refused.fits
    assert "--quantize int8" in refused.refusal
    pinned = RuntimeOverrides(dtype="bfloat16", quantize="never")
    assert make_plan(shape_of(BIG), load_profile("3xa6000"), JOB, Constraints(finish_within_seconds=1), pinned).fits
    with pytest.raises(BadInput, match="--rows"):
        plan(BIG, "3xa6000", finish_within_seconds=60)


@pytest.mark.parametrize("text", ["1h30m", "90 min", "1.5h", "1:30:00", "5400s", 5400])
def test_durations(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["2", "soon", "", "-1h", "2:00", "1ms"])
def test_a_duration_needs_its_unit(text):
    with pytest.raises(ValueError, match="2h"):
        parse_duration(text)


@pytest.mark.parametrize(("model", "hardware"), [(BIG, "3xa6000"), (BIG, "shared-a6000"), (MIXTURE, "2xrtx-3090")])
def test_the_text_has_a_range_and_fits_80_columns(model, hardware):
    decided = plan(model, hardware, JOB)
    low, high = decided.seconds_range
    assert low < decided.seconds < high
    assert max(map(len, plan_text(decided).splitlines())) <= 80


def test_print_and_a_notebook_show_the_commands_text(tmp_path):
    class Printer(list):
        text = list.append

    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[EIGHT]))
    decided = gpuplan.plan(tmp_path, hardware="2x24GB")
    decided._repr_pretty_(shown := Printer(), False)
    assert shown == [str(decided)] == [plan_text(decided)]
    assert "short" in str(gpuplan.plan(tmp_path, hardware="2GB"))
