"""Faults in a CPU's fast paths, where the answers are real. tests/cuda/ has those of a card."""

import pytest

from gpuplan.launcher.engine.fast_paths.cpu_linear import can_prepack
from gpuplan.planner.fast_paths import COMPILED, COMPILED_SCAN, IN_PLACE, OVERLAP, PACKED
from gpuplan.planner.hardware.detect import snapshot
from tests.support.engines import Local, requests_for
from tests.support.models import prompts
from tests.support.pools import pool_of

REQUESTS = requests_for(prompts(6), 8)


@pytest.mark.parametrize("when", ["warm-up", "mid-run"])
@pytest.mark.parametrize(
    ("path", "how", "pipeline"),
    [
        (COMPILED, "abort", 1),
        (COMPILED, "hang", 2),
        (COMPILED_SCAN, "abort", 2),
        (IN_PLACE, "hang", 1),
        (OVERLAP, "abort", 1),
        pytest.param(PACKED, "abort", 1, marks=pytest.mark.skipif(not can_prepack(), reason="it needs x86")),
    ],
)
def test_a_fault_in_a_path_changes_no_answer(path, how, pipeline, when, tiny, fault, tmp_path):
    model = tiny("qwen3_5_text" if path == COMPILED_SCAN else "llama")
    flag = tmp_path / "struck"
    fault("in_fast_path", path=path, how=how, when=when, flag=flag)
    with pool_of(model, pipeline=pipeline, without=frozenset({COMPILED} if path == IN_PLACE else ())) as driven:
        results = driven.answer_through_hangs(REQUESTS, flag) if how == "hang" else driven.answer(REQUESTS)
        assert path not in driven.pool.replicas[0].paths_in_use
    assert results == Local(model).run(REQUESTS)
    assert [(told.kind, path in told.text) for told in driven.told()] == [("path_dropped", True)]
    assert snapshot("cpu").devices[0].failed_paths == ((path,) if when == "warm-up" else ())


def test_a_path_is_left_out_even_where_its_failure_cannot_be_saved(tiny, fault, tmp_path, monkeypatch):
    (tmp_path / "gpuplan").mkdir()
    (tmp_path / "gpuplan/failed-paths").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fault("in_fast_path", path=OVERLAP, how="abort", when="warm-up", flag=tmp_path / "struck")
    with pool_of(tiny("llama")) as driven:
        assert driven.answer(REQUESTS) == Local(tiny("llama")).run(REQUESTS)
    (told,) = driven.told()
    assert "Later runs" not in told.text
