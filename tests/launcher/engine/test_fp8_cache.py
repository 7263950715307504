"""`--kv-dtype fp8`."""

import pytest
import torch

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.launcher.engine.kv_cache import LayerSpec
from gpuplan.launcher.request import ScoreRequest
from tests.support.commands import TableJob
from tests.support.engines import Local
from tests.support.models import prompts, sentences


def test_values_beyond_its_range_saturate_and_nan_stays():
    spec = LayerSpec(heads=1, kv_heads=1, head_dim=4, dtype=torch.float32, is_fp8=True)
    back = spec.from_cache(spec.to_cache(torch.tensor([-1e4, 500, 1.06, torch.nan])))
    torch.testing.assert_close(back, torch.tensor([-448, 448, 1, torch.nan]), equal_nan=True)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_it_takes_a_byte_an_element_as_planned_and_scores_move_a_little(family, tiny):
    model = tiny(family, initializer_range=0.1)
    requests = [ScoreRequest(n, (1,), prompt) for n, prompt in enumerate(prompts(4))]
    narrow, wide = Local(model, kv_dtype="fp8"), Local(model)
    ours, exact = (torch.tensor([result.logprob for result in local.run(requests)]) for local in (narrow, wide))
    assert 0 < (ours / exact - 1).abs().max() < 0.01
    saved_bytes = wide.runner.kv_cache.total_bytes - narrow.runner.kv_cache.total_bytes
    assert saved_bytes == 3 * narrow.runner.kv_cache.total_bytes
    planned_bytes = [local.plan.placements[0].footprint.kv_bytes for local in (narrow, wide)]
    assert planned_bytes[1] - planned_bytes[0] == pytest.approx(saved_bytes, rel=0.01)


def test_the_journal_pins_it_and_the_report_repeats_it(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), sentences(3))
    job.run("--kv-dtype", "fp8", "--limit", 2)
    assert "2 rows already answered, in float32 and an FP8 cache" in " ".join(job.run().split())
    assert (job.report["plan"]["kv_dtype"], job.report["provenance"]["job"]["kv_dtype"]) == ("fp8", "fp8")
    assert "not reused: they were made in float32 and an FP8 cache" in " ".join(job.run("--kv-dtype", "auto").split())


def test_generate_refuses_it(tiny):
    for model, keys in ((tiny("llama"), {"engine": "generate"}), (tiny("t5"), {})):
        with pytest.raises(BadInput, match="has no FP8 cache"):
            gpuplan.plan(model, devices="cpu", kv_dtype="fp8", **keys)
