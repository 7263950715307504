"""The planner against other people's measurements."""

import statistics

from benchmarks import published_speeds
from benchmarks.published_peaks import errors
from tests.support.commands import SHARED, needs_shared


@needs_shared
def test_the_formulas_meet_the_published_peaks():
    found = errors(SHARED / "measured")
    assert len(found["all"]) == 64
    assert statistics.median(map(abs, found["all"])) < 0.03
    assert max(map(abs, found["bf16"])) < 0.04


@needs_shared
def test_published_runs_are_predicted_and_their_tensor_sizes_ranked():
    runs = published_speeds.planned_runs(SHARED / "measured")
    for engine in ("vllm", "transformers"):
        close = [run.is_close() for run in runs if run.row["engine"] == engine]
        assert sum(close) >= 0.9 * len(close) > 0
    pairs = published_speeds.tensor_pairs(runs)
    assert pairs
    assert all(published_speeds.is_ranked_rightly(*pair) for pair in pairs)
