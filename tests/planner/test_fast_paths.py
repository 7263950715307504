"""`--without`, and what a plan makes of it."""

from dataclasses import replace

import pytest

from gpuplan.api.options import Options
from gpuplan.cli import build_parser
from gpuplan.cli.arguments import flags
from gpuplan.errors import BadInput
from gpuplan.planner.fast_paths import FAST_PATHS, FUSED_SCAN, GRAPHS, PAGED, TRITON_PATHS, flag_name
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.plan import Constraints, Workload
from gpuplan.planner.planner import make_plan
from tests.support.published import shape_of


@pytest.mark.parametrize(
    ("given", "paths"),
    [
        ("graphs", {GRAPHS}),
        ("graphs, triton", {GRAPHS, *TRITON_PATHS}),
        (["CUDA graphs", "paged-attention,fused_scan"], {GRAPHS, PAGED, FUSED_SCAN}),
        ({"graphs"}, {GRAPHS}),
        (list(map(flag_name, FAST_PATHS)), set(FAST_PATHS)),
        ([], set()),
    ],
)
def test_paths_are_named_alone_or_by_group(given, paths):
    assert Options.of({"without": given}).constraints.without == paths


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(BadInput, match=r"no fast path is called `trition`\. Did you mean `triton`"):
        Options.of({"without": "trition"})


@pytest.mark.parametrize("command", ["run m d", "plan m", "serve m", "bench m", "doctor"])
def test_every_command_that_loads_or_plans_a_model_takes_it(command):
    arguments = build_parser()[0].parse_args([*command.split(), "--without", "graphs", "--without", "fused-scan"])
    assert Options.of(flags.options_in(arguments)).without == {GRAPHS, FUSED_SCAN}


def plan_of(without=(), failed=(), **constraints):
    hardware = load_profile("1xh100")
    hardware = replace(hardware, devices=(replace(hardware.devices[0], failed_paths=failed),))
    constraints = Constraints(batch=16, without=frozenset(without), **constraints)
    return make_plan(shape_of("meta-llama/Llama-2-7b-hf"), hardware, Workload(200, 200, 400, rows=1000), constraints)


def test_the_plans_memory_and_time_follow_it():
    usual, no_graphs, no_triton = plan_of(), plan_of({GRAPHS}), plan_of(TRITON_PATHS)
    assert no_graphs.placements[0].footprint.peak_bytes < usual.placements[0].footprint.peak_bytes
    assert min(no_graphs.seconds, no_triton.seconds) > 1.2 * usual.seconds
    assert "It runs without CUDA graphs, as --without asks." in no_graphs.reasons
    assert plan_of({GRAPHS}, engine="vllm").seconds > plan_of(engine="vllm").seconds


def test_a_path_that_has_failed_on_a_card_is_planned_as_one_that_is_turned_off():
    failed, asked = plan_of(failed=(GRAPHS,)), plan_of({GRAPHS})
    assert (failed.seconds, failed.placements[0].footprint) == (asked.seconds, asked.placements[0].footprint)
    assert any("GPU 0: without CUDA graphs" in reason for reason in failed.reasons)
