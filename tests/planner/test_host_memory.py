"""When and how a plan keeps weights in host memory."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.submit.batch_script import resources_of
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.profiles import load_profile, save_profile
from gpuplan.planner.hardware.types import Host, Pcie
from gpuplan.planner.offload import distinct_bytes
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.tui.plain.render import plan_text
from tests.support.nullcuda.hollow import MODELS, PACKINGS
from tests.support.nvml import card
from tests.support.published import shape_from

GIB = 2**30
JOB = Workload(512, 512, 256, rows=10_000)
_CONFIGS = MODELS | {
    "gpt-oss-120b": MODELS["gpt-oss-20b"]
    | {"num_hidden_layers": 36, "num_local_experts": 128, "quantization_config": PACKINGS["mxfp4"]}
}
_SHAPES = {}


def shape(name):
    if name not in _SHAPES:
        _SHAPES[name] = shape_from(_CONFIGS[name] | {"dtype": "bfloat16"})
    return _SHAPES[name]


def machine(cards, host_gib=256, free_gib=None):
    return replace(
        load_profile(cards), host=Host(host_gib * GIB, (free_gib or host_gib) * GIB, pinnable_bytes=host_gib * GIB // 2)
    )


def plan(model, hardware, workload=JOB, **constraints):
    return make_plan(shape(model), hardware, workload, Constraints(**constraints))


def pinned_bytes(decided):
    return distinct_bytes(part for placement in decided.placements for part in placement.offload.pinned)


@pytest.mark.parametrize(
    ("model", "cards", "quantize", "method", "hours"),
    [
        ("llama-3.1-70b", "3xa6000", None, None, 12),
        ("qwen3-30b-a3b", "3090", "never", None, 10),
        ("gpt-oss-120b", "a6000", None, "mxfp4", 4),
    ],
)
def test_three_jobs_that_barely_fit_or_do_not(model, cards, quantize, method, hours):
    decided = plan(model, load_profile(cards), quantize=quantize)
    assert (decided.precision.method, decided.seconds < 3600 * hours) == (method, True)
    as_json = decided.to_json()
    assert as_json["host_bytes"] == as_json["devices"][0]["host_bytes"] == pinned_bytes(decided) > 50 * GIB
    assert "in host memory" in plan_text(decided) and "assumed to have" in decided.warnings[0]
    assert 0.9 * resources_of(decided, 1, ()).memory * GIB > decided.host_bytes


def test_it_is_taken_unasked_only_for_twice_the_speed_and_never_by_a_server():
    streamed, resident = (plan("llama-3.1-70b", machine("3xa6000"), offload=offload) for offload in (None, False))
    assert resident.host_bytes == 0 < streamed.host_bytes and 2 * streamed.seconds < resident.seconds
    assert "with no offloading" in streamed.rejected[0].layout
    assert plan("llama-3.1-70b", machine("4xa6000")).host_bytes == 0
    served = replace(JOB, rows=None, is_interactive=True)
    assert plan("llama-3.1-70b", machine("3xa6000"), served).host_bytes == 0


def test_the_order_of_precisions_stays_and_a_small_host_gets_a_narrower_one():
    assert plan("qwen3-30b-a3b", machine("3090")).precision.method == "nf4"
    assert [plan("llama-3.1-70b", machine("3090", gib)).precision.method for gib in (256, 100)] == [None, "int8"]
    assert not plan("llama-3.1-70b", machine("3090", 32)).fits
    assert not plan("gpt-oss-120b", machine("a6000"), offload=False).fits


def test_experts_go_first_and_are_spread_over_the_layers():
    (placement,) = plan("gpt-oss-120b", machine("a6000"), replace(JOB, rows=100)).placements
    layers = sorted(placement.offload.layers)
    assert {part.kind for part in placement.offload.parts} == {"experts"}
    assert 10 < len(layers) < 20 and max(b - a for a, b in pairwise(layers)) <= 4


def test_what_is_beyond_half_the_host_stays_pageable_and_is_slower():
    roomy, tight = (plan("llama-3.1-70b", machine("3090", gib), quantize="never") for gib in (512, 160))
    assert pinned_bytes(tight) <= 80 * GIB < tight.host_bytes
    assert "stay pageable" in tight.warnings[1] and tight.seconds > 1.3 * roomy.seconds


def test_runs_share_that_half_and_it_comes_back_when_one_ends():
    def placer(index):
        constraints = Constraints(devices=str(index), quantize="never")
        return Placer(shape("qwen3-30b-a3b"), JOB, constraints, lambda: machine("3x3090", 160), print)

    first = placer(0)
    earlier = first.first(wait=False)
    first.hold_host_weights(earlier.placements, ())
    second = placer(1)
    later = second.first(wait=False)
    assert pinned_bytes(earlier) == earlier.host_bytes and 0 < pinned_bytes(later) <= 80 * GIB - earlier.host_bytes
    first.reservations.release()
    second.reservations.release()
    assert pinned_bytes(placer(2).first(wait=False)) == earlier.host_bytes


def test_the_link_is_read_from_an_idle_card_kept_in_a_profile_and_timed(nvml, tmp_path):
    nvml.set(card(pcie_generation=4, pcie_generation_now=1, pcie_width=4), card())
    hardware = snapshot()
    save_profile(hardware, tmp_path / "here.yaml")
    for read in (hardware, load_profile(str(tmp_path / "here.yaml"))):
        assert [device.host_link for device in read.devices] == [Pcie(4, 4), Pcie(4, 16)]
    hardware = replace(hardware, host=machine("a6000").host)
    narrow, wide = (plan("gpt-oss-120b", hardware, devices=index) for index in "01")
    assert 3 < narrow.seconds / wide.seconds <= 4 and "PCIe 4 x4" in narrow.warnings[0]


@settings(max_examples=25)
@given(
    st.sampled_from(["llama-3.1-70b", "qwen3-30b-a3b", "gpt-oss-120b", "qwen3.5-9b"]),
    st.lists(st.floats(4, 47), min_size=1, max_size=3),
    st.integers(24, 300),
    st.sampled_from([3, 300, None]),
)
def test_no_plan_passes_its_cards_or_its_host(model, free_gib, host_gib, rows):
    hardware = machine(f"{len(free_gib)}xa6000", host_gib)
    cards = zip(hardware.devices, free_gib, strict=True)
    devices = tuple(replace(d, free_bytes=int(gib * GIB), total_bytes=int(gib * GIB)) for d, gib in cards)
    decided = plan(model, replace(hardware, devices=devices, larger=None), replace(JOB, rows=rows), quantize="never")
    assert all(placement.left_bytes >= 0 for placement in decided.placements)
    assert decided.host_bytes <= 0.9 * host_gib * GIB and pinned_bytes(decided) <= host_gib * GIB / 2
