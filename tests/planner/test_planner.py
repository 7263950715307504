import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.errors import BadInput
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.gpu_specs import cards, find_card
from gpuplan.planner.hardware.profiles import load_profile, servers
from gpuplan.planner.hardware.types import Host, Process
from gpuplan.planner.model.spec import INT8, NF4
from gpuplan.planner.plan import Constraints, Layout, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.tui.plain.render import plan_text
from tests.support.published import shape_of

GIB = 2**30
BIG, SEVEN, THREE = "meta-llama/Meta-Llama-3-70B", "meta-llama/Llama-2-7b-hf", "meta-llama/Llama-3.2-3B-Instruct"
LONG = Workload(512, 512, 100)


def plan(model, hardware, workload=LONG, **constraints):
    hardware = load_profile(hardware) if isinstance(hardware, str) else hardware
    return make_plan(shape_of(model), hardware, workload, Constraints(**constraints))


def with_free(name, *free_gib, **changes):
    hardware = load_profile(f"{len(free_gib)}x{name}")
    devices = (
        replace(d, free_bytes=int(gib * GIB), **changes) for d, gib in zip(hardware.devices, free_gib, strict=True)
    )
    return replace(hardware, devices=tuple(devices))


def indices(decided):
    return sorted(placement.device.index for placement in decided.placements)


def test_a_70b_on_five_shared_cards_is_unquantized_and_names_the_neighbour():
    decided = plan(BIG, "shared-a6000", Workload(300, 900, 40, rows=5000), dtype="float16")
    assert decided.precision.quantization is None
    assert 4 not in indices(decided)
    assert "GPU 4: 22.22 GiB held by pid 1068220 (alice, python)" in plan_text(decided)


def test_a_generous_token_limit_leaves_places_for_the_rows_that_short_answers_make_room_for():
    workload = Workload(200, 400, 8000)
    decided = plan(THREE, "1x3090", workload)
    batch = decided.batch
    assert batch.sequences < 20 < 100 < batch.max_sequences <= batch.step_tokens
    assert all(p.footprint.budget_bytes <= p.device.free_bytes for p in decided.placements)
    assert f"Up to {batch.max_sequences} run while answers end short" in " ".join(decided.reasons)
    assert plan(THREE, "1x3090", workload, batch=30).batch.max_sequences == 30
    assert plan(THREE, "1x3090", workload, engine="vllm").batch.extra_sequences == 0


def test_a_70b_on_three_cards_is_int8_and_says_so():
    decided = plan(BIG, "shared-a6000", devices="3,4,5", dtype="float16")
    assert decided.precision.quantization == INT8
    assert "Quantized to int8" in plan_text(decided)
    assert decided.rejected[0].layout == "any layout, float16"


def test_a_refused_70b_gives_the_shortfall_the_holder_and_what_would_fit():
    decided = plan(BIG, "shared-a6000", devices="3,4,5", quantize="never", offload=False)
    assert not decided.fits
    for words in ("120.3 GiB free", "GiB short", "pid 1068220", "--quantize int8", "--devices 3,5,6", "--wait"):
        assert words in decided.refusal


def test_a_busy_card_is_used_when_that_avoids_quantizing_and_gets_fewer_layers():
    hardware = with_free("rtx-a6000", 47.5, 12, 44, 44)
    busy = replace(hardware.devices[1], processes=(Process(7, used_bytes=35 * GIB),))
    decided = plan(BIG, replace(hardware, devices=(hardware.devices[0], busy, *hardware.devices[2:]), host=None))
    layers = {placement.device.index: len(placement.layers) for placement in decided.placements}
    assert decided.precision.quantization is None
    assert 0 < layers[1] < min(layers[0], layers[2], layers[3]) / 3


def test_the_four_bit_example_gets_four_nf4_replicas():
    decided = plan(SEVEN, "workstation-3090", Workload(200, 400, 300), quantize="nf4")
    assert (decided.layout, decided.precision.quantization) == (Layout(4, 1, 1), NF4)


@pytest.mark.parametrize("hardware", ["judge-pair", "2xrtx-3090", "2xa100-40gb", "2xv100"])
def test_a_3b_judge_gets_two_replicas(hardware):
    assert plan(THREE, hardware, Workload(700, 1200, 100, 300), dtype="float16").layout == Layout(2, 1, 1)


def test_a_3b_scorer_gets_four_replicas():
    assert plan(THREE, "scoring-quad").layout == Layout(4, 1, 1)


def test_bloom_176b_gets_an_int8_pipeline_and_its_largest_safe_batch():
    decided = plan("bigscience/bloom", "cluster-a100")
    assert (decided.layout, decided.precision.quantization) == (Layout(1, 8, 1), INT8)
    assert any("largest batch that memory allows" in reason for reason in decided.reasons)
    assert plan("bigscience/bloom", "cluster-a100", batch=1000).batch.sequences == decided.batch.sequences > 16
    one_more_row = 612 * shape_of("bigscience/bloom").kv_bytes_per_token("bfloat16") // 70
    assert any(
        p.device.free_bytes - p.footprint.budget_bytes < 1.1 * one_more_row * len(p.layers) for p in decided.placements
    )


def test_a_short_job_leaves_out_cards_that_would_not_repay_their_load():
    decided = plan(THREE, "8xa100-40gb", Workload(100, 100, 20, rows=20))
    assert decided.layout == Layout(1, 1, 1)
    assert decided.batch.sequences == 20
    assert "does not repay" in " ".join(rejected.reason for rejected in decided.rejected)


def test_an_odd_number_of_cards_is_used():
    assert indices(plan(BIG, "5xa100-40gb")) == [0, 1, 2, 3, 4]


def test_a_card_too_full_for_a_replica_is_passed_over():
    assert indices(plan(SEVEN, with_free("rtx-3090", 23, 1, 23))) == [0, 2]


def test_a_card_in_exclusive_mode_is_full_with_any_process_on_it():
    hardware = with_free("a10", 22, 22, compute_mode="exclusive", utilization_percent=0)
    taken = replace(hardware.devices[0], processes=(Process(7, used_bytes=1),))
    assert indices(plan(THREE, replace(hardware, devices=(taken, hardware.devices[1])))) == [1]


def test_precision_falls_a_step_at_a_time_and_offload_comes_last():
    def outcome(gib):
        decided = plan(
            SEVEN, replace(with_free("rtx-3090", gib), host=Host(64 * GIB, 60 * GIB, pinnable_bytes=32 * GIB))
        )
        return decided.fits and (decided.precision.quantization, decided.host_bytes > 0)

    assert [outcome(gib) for gib in (20, 11, 6.5, 4, 1)] == [
        (None, False),
        (INT8, False),
        (NF4, False),
        (None, True),
        False,
    ]


def test_offloading_states_its_cost():
    decided = plan(
        SEVEN,
        replace(with_free("rtx-3090", 10), host=Host(64 * GIB, 60 * GIB, pinnable_bytes=32 * GIB)),
        quantize="never",
    )
    assert "s of every step" in decided.warnings[0]


@pytest.mark.parametrize(
    ("model", "card", "dtype"), [(THREE, "t4", "float16"), (THREE, "a10", "bfloat16"), (SEVEN, "a10", "float16")]
)
def test_the_dtype_is_what_the_card_does_natively(model, card, dtype):
    assert plan(model, card).precision.dtype == dtype


@pytest.mark.parametrize(("native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_gets_bfloat16_only_with_the_instructions_for_it(native, dtype):
    hardware = snapshot("cpu")
    cpu = replace(hardware.devices[0], bfloat16=native, free_bytes=64 * GIB)
    assert plan(THREE, replace(hardware, devices=(cpu,))).precision.dtype == dtype


def test_max_memory_and_reserve_are_held_to():
    assert plan(THREE, "a10", max_memory_bytes=10 * GIB).placements[0].footprint.budget_bytes <= 10 * GIB
    (placement,) = plan(THREE, "a10", reserve_bytes=9 * GIB).placements
    assert placement.device.free_bytes - placement.footprint.budget_bytes >= 9 * GIB


def test_one_enormous_row_does_not_stop_the_rest():
    decided = plan(THREE, "t4", Workload(200, 130_000, 50, rows=1000), quantize="never")
    assert decided.fits
    assert "fails alone" in decided.warnings[-1]


@pytest.mark.parametrize(
    ("model", "constraints", "words"),
    [
        (THREE, {"replicas": 9}, "needs 9 devices"),
        (THREE, {"tensor": 3}, "they do by 2, 4, 8"),
        (THREE, {"tensor": 2, "quantize": "int8"}, "quantized weights"),
        (THREE, {"tensor": 2, "quantize": "nf4"}, "bitsandbytes"),
        ("bigscience/bloom", {"tensor": 2}, "no tensor-parallel plan"),
        (THREE, {"devices": "0,8"}, "`8` names no GPU"),
    ],
)
def test_an_impossible_layout_is_bad_input(model, constraints, words):
    with pytest.raises(BadInput, match=words):
        plan(model, "8xa100-40gb", **constraints)


@settings(max_examples=120)
@given(
    model=st.sampled_from([BIG, SEVEN, THREE, "google/gemma-2-9b", "Qwen/Qwen3-30B-A3B", "deepseek-ai/DeepSeek-V3.1"]),
    machine=st.lists(
        st.tuples(st.sampled_from(cards()), st.floats(0, 1), st.floats(0, 1), st.booleans()), min_size=1, max_size=6
    ),
    workload=st.builds(
        lambda mean, more, new, rows: Workload(mean, mean + more, new, rows=rows),
        st.integers(1, 3000),
        st.integers(0, 9000),
        st.integers(1, 2000),
        st.none() | st.integers(1, 10_000),
    ),
    constraints=st.fixed_dictionaries(
        {}, optional={"quantize": st.just("never"), "batch": st.integers(1, 500), "max_gpus": st.integers(1, 4)}
    ),
    host=st.sampled_from([None, Host(100 * GIB, 100 * GIB)]),
)
def test_no_plan_exceeds_free_memory_and_more_memory_never_refuses(model, machine, workload, constraints, host):
    hardware = replace(load_profile("+".join(card.name for card, *_ in machine)), host=host)
    plans = []
    for freed in (0, 1):
        devices = tuple(
            replace(
                d, free_bytes=int(d.free_bytes * (share + freed * more * (1 - share))), utilization_percent=90 * busy
            )
            for d, (_, share, more, busy) in zip(hardware.devices, machine, strict=True)
        )
        plans.append(decided := plan(model, replace(hardware, devices=devices), workload, **constraints))
        assert len(set(indices(decided))) == len(decided.placements) <= constraints.get("max_gpus", 6)
        for replica in decided.replicas:
            layers = [n for placement in replica.placements[:: replica.tensor] for n in placement.layers]
            assert layers == list(range(len(decided.shape.layers)))
            assert replica.batch.kv_tokens >= decided.workload.longest_prompt_tokens + workload.new_tokens
        for placement in decided.placements:
            assert placement.footprint.peak_bytes + placement.footprint.margin_bytes <= placement.device.free_bytes
        assert decided.fits or decided.refusal
    assert plans[1].fits or not plans[0].fits


def test_profiles_hold_twenty_cards_and_five_servers():
    assert len(cards()) >= 20
    assert [len(load_profile(name).devices) for name in servers()] == [8, 2, 4, 5, 4]


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("Tesla T4", "t4"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm4-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA GeForce RTX 3090", "rtx-3090"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX A2000", None),
    ],
)
def test_a_card_is_known_by_the_name_nvml_gives_it(reported, name):
    assert getattr(find_card(reported), "name", None) == name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: 2\ndevices: []", "version 2"),
        ("version: 1\ndevices: [{gpu: rtx-a600}]", "Did you mean `rtx-a6000`"),
        ("version: 1\ndevices: [{gpu: t4, cuont: 2}]", "Did you mean `count`"),
        ("version: 1\ndevices: [{gpu: t4, free: lots}]", "not a size"),
        ("version: 1\ndevices: [{gpu: t4, free: 90GiB}]", "more `free`"),
    ],
)
def test_a_wrong_profile_names_the_cause(text, words, tmp_path):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(BadInput, match=words):
        load_profile(str(tmp_path / "p.yaml"))


def test_the_search_imports_nothing_that_reads_a_machine_or_a_model():
    code = "import sys, gpuplan.planner.planner; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gpuplan.planner.search.options" in imported
    assert not imported & {"pynvml", "psutil", "torch", "transformers"}
