"""Scans follow their formula, and a hybrid's shared prefix is computed once."""

import random
from functools import partial

import pytest
import torch

from gpuplan.launcher.engine.cpu_kernels.scan import compiled_scan
from gpuplan.launcher.engine.recurrent.scan import portable_scan
from tests.support.engines import CPU, Local, assert_equals_plain, requests_for
from tests.support.models import Plain, prompts
from tests.support.scans import assert_scan_follows_its_formula


@pytest.mark.parametrize(
    "run_scan", [partial(portable_scan, scratch_bytes=1), compiled_scan], ids=["portable", "compiled"]
)
def test_a_scan_follows_its_formula(run_scan, two_threads):
    for seed in range(24):
        torch.manual_seed(seed)
        assert_scan_follows_its_formula(run_scan, random.Random(seed), CPU)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_the_portable_scan_gives_plain_generates_logits(family, tiny):
    local = Local(tiny(family), fast_paths=False)
    assert_equals_plain(local, Plain(tiny(family)), prompts(4, longest=150), 4, [(None, {"step_tokens": 100})])
    assert Local(tiny(family)).runner.scan is compiled_scan


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma2"])
def test_rows_start_from_a_snapshot_of_their_shared_prefix(family, tiny):
    rubric = tuple(range(10, 110))
    rows = [(*rubric, 120 + n, 9, 9) for n in range(6)]
    local, batch = Local(tiny(family)), {"sequences": 3, "kv_tokens": 600, "step_tokens": 64}
    assert_equals_plain(local, Plain(tiny(family)), rows, 3, [(None, batch)])
    results = local.run(requests_for(rows, 3), **batch)
    assert sum(result.computed_prompt_tokens for result in results) == 100 + 6 * 3
