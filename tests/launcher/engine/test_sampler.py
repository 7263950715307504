from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gpuplan.launcher.engine.sampling import draw
from gpuplan.launcher.engine.sampling.metadata import NOT_FINITE, SamplingMetadata
from gpuplan.launcher.engine.sampling.sampler import choose
from gpuplan.launcher.request import Sampling
from tests.support.engines import Local, requests_for
from tests.support.models import prompts

LOGITS = torch.tensor([[1.0, 2.5, -1.0, 2.0, 0.0, 1.5, -torch.inf, 0.5]])


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 3, 1), (1.5, 0, 0.8), (1, 4, 0.7)])
def test_samples_follow_transformers_distribution(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, LOGITS)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 8)(None, scores)).softmax(-1)[0]
    n = 8000
    draws = [SamplingMetadata(Sampling(temperature, top_p, top_k, seed=at // 40), [], at % 40) for at in range(n)]
    counts = Counter(choose(LOGITS.expand(n, -1), draws, 2**20).tolist())
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / n for token in range(8)] == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.parametrize("spread", [0.01, 1.0, 8.0])
def test_top_p_keeps_the_tokens_that_sorting_would(spread):
    logits = spread * torch.randn(6, 50_000, generator=torch.Generator().manual_seed(0))
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    top_p = torch.tensor([1e-9, 0.1, 0.5, 0.9, 0.999, 1.0], dtype=torch.float64)[:, None]
    ranked = weights.sort(descending=True).values
    mass_before = ranked.double().cumsum(-1) - ranked
    num_kept = (mass_before < top_p * ranked.double().sum(-1, keepdim=True)).sum(-1, keepdim=True)
    expected = ranked.gather(1, num_kept - 1) * (top_p < 1)
    assert torch.equal(draw._top_p_threshold(weights, top_p), expected)


def test_temperature_zero_is_greedy_beside_top_p_and_beside_sampled_rows():
    draws = [SamplingMetadata(Sampling(at % 2 * 5.0, 0.95, 5, seed=at), [], 0) for at in range(60)]
    tokens = choose(LOGITS.expand(60, -1), draws, 2**20).tolist()
    assert set(tokens[::2]) == {1}
    assert len(set(tokens[1::2])) > 2


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_with_one_bad_logit_gets_no_token_and_the_others_do(temperature, bad):
    logits = LOGITS.repeat(3, 1)
    logits[1, 4] = bad
    tokens = choose(logits, [SamplingMetadata(Sampling(temperature, 0.9), [], 0)] * 3, 2**20).tolist()
    assert [token == NOT_FINITE for token in tokens] == [False, True, False]


def test_a_rows_sample_depends_on_its_seed_and_not_on_its_batch_or_path(tiny):
    def seeded(offset):
        plain = requests_for(prompts(8), 12)
        return [replace(r, sampling=Sampling(1.0, 0.95, 50, seed=offset + r.id)) for r in plain]

    local = Local(tiny("llama"))
    alone = local.run(seeded(0), sequences=1)
    assert local.run(seeded(0)[::-1], sequences=8, step_tokens=20) == alone
    assert Local(tiny("llama"), engine="generate").run(seeded(0)) == alone
    assert all(a.tokens != b.tokens for a, b in zip(local.run(seeded(100)), alone, strict=True))
