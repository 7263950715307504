"""A fault in each fast path in turn, planted from outside into real workers on the stand-in."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest

from gpuplan.launcher.doctor.tiny_models import (
    write_dense,
    write_fp8_activations,
    write_hybrid,
    write_latent,
    write_packed,
)
from gpuplan.launcher.request import GenerateResult, Sampling
from gpuplan.planner import fast_paths
from gpuplan.planner.fast_paths import FAST_PATHS, GRAPHS, OVERLAP, PAGED, PAGED_DECODE, TRITON_PATHS, VARLEN
from gpuplan.planner.hardware.failed_paths import with_failed_paths
from gpuplan.planner.hardware.profiles import load_profile
from tests.cuda.jobs import CudaJob
from tests.support import nullcuda
from tests.support.commands import gpuplan, with_fault
from tests.support.engines import requests_for
from tests.support.models import prompts
from tests.support.pools import pool_of

pytestmark = pytest.mark.cuda_stand_in
ON_A_CARD = [path for path, needs in FAST_PATHS.items() if needs.kind != "cpu"]
REQUESTS = requests_for([*prompts(6), (9,) * 100], 8, sampling=Sampling(1.0))
DENSE_PATHS = {OVERLAP, GRAPHS, PAGED, fast_paths.FUSED_LAYERS, fast_paths.FUSED_SAMPLING}
WIDENING = fast_paths.FUSED_WIDENING
# Each model's writer, and the paths that it takes beyond a dense model's.
MODELS = {
    "dense": (partial(write_dense, layers=2), set()),
    "hybrid": (
        write_hybrid,
        {fast_paths.FUSED_EXPERTS, fast_paths.FUSED_CONVOLUTION, fast_paths.FUSED_SCAN, fast_paths.CHUNKED_SCAN},
    ),
    "latent": (write_latent, {fast_paths.EXPANDED_MLA}),
    "packed": (write_packed, {WIDENING, fast_paths.FUSED_PRODUCTS}),
    "fp8": (write_fp8_activations, {WIDENING, fast_paths.FP8_PRODUCTS}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, (write, _) in MODELS.items()}


def model_for(path):
    return next((name for name, (_, own_paths) in MODELS.items() if path in own_paths), "dense")


def an_h100():
    return with_failed_paths(replace(load_profile("1xh100"), larger=None))


@pytest.fixture
def struck(models, fault, tmp_path, monkeypatch):
    """Answer every request with this fault planted. Returns the paths in use at the end, and the recoveries."""

    def run(path, how, when):
        for name, value in nullcuda.environment("h100").items():
            monkeypatch.setenv(name, value)
        flag = tmp_path / "struck"
        fault("in_fast_path", path=path, how=how, when=when, flag=flag)
        without = frozenset({PAGED} if path == VARLEN else ())
        dtype = "float32" if path == PAGED_DECODE else "bfloat16"
        with pool_of(models[model_for(path)], look=an_h100, dtype=dtype, without=without) as driven:
            results = driven.answer_through_hangs(REQUESTS, flag) if how == "hang" else driven.answer(REQUESTS)
            (replica,) = driven.pool.replicas
        assert [(type(result), len(result.tokens)) for result in results] == [(GenerateResult, 8)] * len(REQUESTS)
        return replica.paths_in_use, driven.told()

    return run


def remembered():
    return an_h100().devices[0].failed_paths


def usual_paths(path):
    if path in (VARLEN, PAGED_DECODE):
        return DENSE_PATHS - {PAGED} | {path}
    return DENSE_PATHS | MODELS[model_for(path)][1]


CASES = [pytest.param(path, "abort") for path in ON_A_CARD]
CASES += [pytest.param(path, "illegal address") for path in (PAGED, GRAPHS)]
# One watchdog finds every hang, and what follows is as after an abort.
CASES += [
    pytest.param(path, "hang", marks=() if path in (PAGED, GRAPHS, OVERLAP) else pytest.mark.exhaustive)
    for path in ON_A_CARD
]


@pytest.mark.parametrize(("path", "how"), CASES)
def test_at_warm_up_a_fault_costs_only_its_own_path_and_is_remembered(path, how, struck):
    in_use, (told,) = struck(path, how, "warm-up")
    expected = usual_paths(path) - {path}
    if path == PAGED:
        expected |= {VARLEN}
    if path == fast_paths.FP8_PRODUCTS:
        expected |= {fast_paths.FUSED_PRODUCTS}
    if path == fast_paths.FUSED_SCAN:
        expected -= {fast_paths.CHUNKED_SCAN}
    if path == fast_paths.FUSED_EXPERTS:  # transformers' experts wait for the host, which no graph can record
        expected -= {GRAPHS}
    assert in_use == expected
    assert (told.kind, f"running without {path}," in told.text) == ("path_dropped", True)
    assert remembered() == (path,)


@pytest.mark.parametrize(("path", "how"), [case for case in CASES if WIDENING not in case.values])  # no step widens
def test_in_mid_run_graphs_go_first_and_then_triton_for_that_run_only(path, how, struck):
    in_use, told = struck(path, how, "mid-run")
    restarts = 1 if path == GRAPHS else 2 if path in TRITON_PATHS else 3
    assert [one.kind for one in told] == ["path_dropped"] * restarts
    assert "running without CUDA graphs, and redoing" in told[0].text
    takes_flash = path not in (PAGED_DECODE, fast_paths.EXPANDED_MLA)
    assert in_use == {1: DENSE_PATHS - {GRAPHS}, 2: {OVERLAP, VARLEN} if takes_flash else {OVERLAP}, 3: set()}[restarts]
    assert remembered() == ()


@pytest.mark.parametrize("when", ["warm-up", "mid-run"])
@pytest.mark.parametrize("path", [PAGED, GRAPHS])
@pytest.mark.parametrize(("how", "kind"), [("killed once", "worker_died"), ("out of memory once", "budget_raised")])
def test_a_kill_from_outside_and_a_lack_of_memory_drop_nothing(how, kind, path, when, struck):
    in_use, told = struck(path, how, when)
    assert (in_use, [one.kind for one in told], remembered()) == (DENSE_PATHS, [kind], ())


@pytest.mark.parametrize("when", ["warm-up", "mid-run"])
@pytest.mark.parametrize("how", ["no compiler", "cache not writable", "too much shared memory"])
def test_a_kernel_that_will_not_compile_costs_no_row_and_is_not_remembered(how, when, struck):
    in_use, _ = struck(PAGED, how, when)
    assert (PAGED in in_use, remembered()) == (False, ())


def test_the_report_names_a_dropped_path_and_later_runs_avoid_it_until_the_doctor_clears_it(models, tmp_path):
    job, flag = CudaJob(tmp_path, models["dense"], rows=5, max_new_tokens=4), tmp_path / "struck"
    planted = with_fault("in_fast_path", path=PAGED, how="abort", when="warm-up", flag=flag)
    job.run_on("h100", fault=planted)
    (recovery,) = job.report["recoveries"]
    assert "(signal 6); running without paged attention" in recovery["text"]
    assert recovery["text"] in job.said
    assert job.report["rows_failed"] == 0

    def avoids_it(card):
        flag.unlink(missing_ok=True)
        job.run_on(card, "--fresh", fault=planted)
        is_told = any("without paged attention" in reason for reason in job.report["plan"]["reasons"])
        assert is_told == ("GPU 0: without paged attention" in job.said) == (not job.recoveries) == (not flag.exists())
        return is_told

    def doctor(env):
        done = gpuplan("doctor", "--json", env=os.environ | nullcuda.environment("h100") | env)
        return {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}

    assert avoids_it("h100")
    assert not avoids_it("l40s")
    statuses = doctor(planted)
    assert [path for path in ON_A_CARD if statuses[path] == "FAILED"] == [PAGED, PAGED_DECODE]  # one kernel
    assert avoids_it("h100")
    assert doctor({})[PAGED] == "ok"
    assert avoids_it("l40s")
    assert not avoids_it("h100")
