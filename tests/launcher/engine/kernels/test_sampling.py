"""The sampling kernel draws the tokens that the portable sampler draws."""

import random

import pytest
import torch

from gpuplan.launcher.engine.sampling.draw import PORTABLE_DRAW
from gpuplan.launcher.engine.sampling.metadata import NOT_FINITE, SamplingMetadata
from gpuplan.launcher.request import Sampling
from tests.launcher.engine.kernels.setting import DTYPES, normal


@pytest.mark.parametrize("seed", range(8))
def test_the_tokens_are_the_same(seed):
    from gpuplan.launcher.engine.kernels.sampling import FUSED_DRAW

    rng = random.Random(seed)
    torch.manual_seed(seed)
    logits = rng.choice([0.3, 3]) * normal(12, [5, 300, 4096, 9001][seed // 2], dtype=DTYPES[seed % 2])
    logits[:, 2] = -torch.inf
    metadata = []
    for position in range(len(logits)):
        temperature = rng.choice([0, 1e-9, 0.7, 1.0, 3.0])
        top_p = rng.choice([1, 1, 1e-6, 0.3, 0.9])
        top_k = rng.choice([0, 0, 1, 3, 50, 2**31])
        metadata.append(SamplingMetadata(Sampling(temperature, top_p, top_k, seed=seed), (), position))
    assert FUSED_DRAW.tokens(logits, metadata).tolist() == PORTABLE_DRAW.tokens(logits, metadata).tolist()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_give_no_token(temperature):
    from gpuplan.launcher.engine.kernels.sampling import FUSED_DRAW

    logits = normal(4, 5000, dtype=DTYPES[0])
    logits[0, 4500] = torch.nan
    logits[1, 3] = torch.inf
    logits[2] = -torch.inf
    tokens = FUSED_DRAW.tokens(logits, [SamplingMetadata(Sampling(temperature, 0.9), (), 0)] * 4)
    assert (tokens == NOT_FINITE).tolist() == [True, True, True, False]
