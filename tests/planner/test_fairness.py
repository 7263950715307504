"""What a default plan takes of a crowded machine, and what it leaves."""

import os
import random
from dataclasses import replace
from itertools import combinations

import pytest

from gpuplan.cli import build_parser
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Process
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.planner.search.layouts import Search
from gpuplan.tui.plain.render import plan_text
from tests.support.published import shape_of

GIB, MIB = 2**30, 2**20
BIG, SEVEN = "meta-llama/Meta-Llama-3-70B", "meta-llama/Llama-2-7b-hf"
MODELS = [BIG, SEVEN, "meta-llama/Llama-3.2-3B-Instruct", "google/gemma-2-9b", "Qwen/Qwen3-30B-A3B"]
JOB = Workload(512, 512, 100, rows=100_000)


def crowded(name, *held_gib, load=0, **process):
    """A machine on each of whose cards alice holds so much."""
    hardware = load_profile(f"{len(held_gib)}x{name}")

    def with_alice(device, gib):
        used = int(gib * GIB)
        processes = (Process(7, "alice", "python", used, **process),) * bool(used)
        free_bytes = device.free_bytes - used
        return replace(device, free_bytes=free_bytes, processes=processes, utilization_percent=load * bool(used))

    return replace(hardware, devices=tuple(map(with_alice, hardware.devices, held_gib)), larger=None, host=None)


def plan(model, hardware, workload=JOB, **flags):
    return make_plan(shape_of(model), hardware, workload, Constraints(**flags))


def cards(decided):
    return sorted(placement.device.index for placement in decided.placements)


def test_a_card_on_which_another_user_holds_memory_is_theirs_though_it_is_not_computing():
    decided = plan(SEVEN, crowded("a6000", 0.4, 0, 3, 0))
    assert cards(decided) == [1, 3]
    assert "Left out GPUs 0,2: someone else holds memory there." in decided.reasons


@pytest.mark.parametrize(("gib", "process"), [(0.004, {}), (0.4, {"graphics": True}), (5, {"ours": True})])
def test_a_display_server_or_an_idle_process_of_ones_own_makes_a_card_nobodys(gib, process):
    decided = plan(SEVEN, crowded("a6000", gib, gib, **process), idle_only=True)
    assert [device["headroom_bytes"] for device in decided.to_json()["devices"]] == [0, 0]


def test_memory_that_a_container_hides_makes_a_card_someones():
    hardware = crowded("a6000", 5, 0)
    hidden = replace(hardware.devices[0], processes=())
    assert cards(plan(SEVEN, replace(hardware, devices=(hidden, hardware.devices[1])))) == [1]


@pytest.mark.parametrize(("name", "held_gib", "headroom_gib"), [("a6000", 10, 2), ("a100-80gb", 50, 5)])
def test_headroom_comes_out_of_the_cache_and_the_plan_says_whose_it_is(name, held_gib, headroom_gib):
    decided = plan(SEVEN, crowded(name, held_gib, held_gib + 1))
    (device,) = decided.to_json()["devices"]
    assert (device["index"], device["headroom_bytes"]) == (0, headroom_gib * GIB)
    assert 0 <= device["free_bytes"] - device["peak_bytes"] - device["margin_bytes"] - headroom_gib * GIB < GIB / 2
    assert not any("headroom" in warning for warning in decided.warnings)
    text = " ".join(plan_text(decided).split())
    assert "GPU 0 is shared with alice" in text
    assert f"leaves {headroom_gib}." in text


def test_headroom_is_given_up_with_a_warning_before_precision_and_only_as_far_as_needed():
    decided = plan(SEVEN, crowded("a6000", 32))
    (placement,) = decided.placements
    assert not decided.precision.quantization
    assert 0 < placement.device.headroom_bytes <= placement.left_bytes < 3.2 * GIB
    assert "not the usual headroom of 3.2 GiB" in decided.warnings[0]


def test_a_quiet_card_is_taken_before_a_roomier_one_that_is_computing():
    hardware = crowded("a6000", 5, 10)
    devices = (replace(hardware.devices[0], utilization_percent=99), hardware.devices[1])
    assert cards(plan(SEVEN, replace(hardware, devices=devices))) == [1]


def test_idle_only_quantizes_or_refuses_rather_than_share():
    hardware = crowded("a6000", 0, 0, 1, 1)
    assert not plan(BIG, hardware).precision.quantization
    assert cards(plan(BIG, hardware, idle_only=True)) == [0, 1]
    assert "no --idle-only" in plan(BIG, hardware, idle_only=True, quantize="never").refusal


def test_a_model_that_fits_nowhere_is_offloaded_on_the_cards_that_are_nobodys():
    hardware = replace(crowded("3090", 20, 0, 19), host=load_profile("8xa6000").host)
    decided = plan(BIG, hardware)
    assert (cards(decided), decided.precision.quantization, decided.host_bytes > 0) == ([1], None, True)


def test_a_short_job_takes_few_cards_and_the_flags_of_the_quicker_plan_give_it():
    hardware, workload = load_profile("8xa6000"), replace(JOB, rows=3000)
    decided = plan(SEVEN, hardware, workload)
    quicker = decided.alternatives[0]
    assert len(decided.placements) <= 3
    assert quicker.flags[0] == "--replicas"
    assert f"Or      {quicker.label}" in plan_text(decided)
    flags = build_parser()[1]["plan"].parse_args(["model", *quicker.flags])
    chosen = plan(SEVEN, hardware, workload, replicas=flags.replicas, pipeline=flags.pipeline, tensor=flags.tensor)
    assert (chosen.layout, chosen.seconds) == (quicker.layout, quicker.seconds)


def test_a_deadline_takes_more_cards_before_it_takes_precision():
    hardware, workload = load_profile("8xa6000"), replace(JOB, rows=3000)
    unhurried = plan(SEVEN, hardware, workload)
    hurried = plan(SEVEN, hardware, workload, finish_within_seconds=unhurried.seconds - 1)
    assert (len(hurried.placements), hurried.precision) == (len(unhurried.placements) + 1, unhurried.precision)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAIRNESS_MACHINES", 24))))
def test_the_defaults_hold_on_a_random_crowded_machine(seed):
    rng = random.Random(seed)
    name, model = rng.choice(["a6000", "a100-40gb", "a100-80gb", "3090"]), rng.choice(MODELS)
    card_gib = load_profile(name).devices[0].free_bytes / GIB
    crowding = rng.choice([0.3, 0.7, 1])
    held = [rng.uniform(0.3, card_gib) * (rng.random() < crowding) for _ in range(rng.randint(2, 8))]
    hardware = crowded(name, *held, load=rng.choice([0, 95]))
    workload = Workload(n := rng.randint(50, 2000), n, rng.randint(10, 500), rows=int(10 ** rng.uniform(2, 5)))
    decided = plan(model, hardware, workload)
    idle = [device for device in hardware.devices if not held[device.index]]
    others = [device for device in hardware.devices if held[device.index]]

    def headroom(device):
        return max(2 * GIB, int(held[device.index] * GIB) // 10) * bool(held[device.index])

    def layouts(devices, keeps_headroom, **flags):
        """In the best precision that fits on these cards if they were the planner's own, with less memory."""
        rooms = [max(0, d.free_bytes - keeps_headroom * headroom(d)) for d in devices]
        own = [replace(d.emptied(), total_bytes=n, free_bytes=n) for d, n in zip(devices, rooms, strict=True)]
        return Search(decided.shape, hardware, workload, Constraints(**flags)).run(own) if own else []

    def fits(devices, keeps_headroom):
        return bool(layouts(devices, keeps_headroom, quantize=decided.precision.method or "never"))

    greedy = layouts(hardware.devices, keeps_headroom=False)
    assert decided.fits == bool(greedy)
    if not greedy:
        return
    assert decided.precision == greedy[0].precision

    has_headroom = all(p.left_bytes >= headroom(p.device) for p in decided.placements)
    could_keep = fits(hardware.devices, keeps_headroom=True)
    assert has_headroom or not could_keep
    assert has_headroom != any("usual headroom" in warning for warning in decided.warnings)

    if num_others := sum(bool(held[index]) for index in cards(decided)):
        assert not any(fits([*idle, *fewer], could_keep) for fewer in combinations(others, num_others - 1))

    for num_cards in range(1, len(decided.placements)):
        smaller = plan(model, hardware, workload, max_gpus=num_cards, quantize=decided.precision.method or "never")
        if smaller.fits and sum(bool(held[index]) for index in cards(smaller)) == num_others:
            further = len(decided.placements) - len(smaller.placements)
            is_as_fair = has_headroom <= all(p.left_bytes >= headroom(p.device) for p in smaller.placements)
            limit = min(smaller.seconds - 60 * further, smaller.seconds * 0.95**further)
            assert decided.seconds <= limit or not is_as_fair
