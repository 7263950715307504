"""A row's answer does not depend on the other rows, whatever the model's RoPE."""

import functools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.launcher.engine.backends.vllm_limits import max_model_len
from gpuplan.launcher.request import ScoreRequest
from gpuplan.planner.plan import Workload
from tests.support.engines import Local, assignment_of, planned, requests_for
from tests.support.models import GROUPED, Plain

ORIGINAL = 16
NEW_TOKENS = 5
PAIRS = GROUPED["hidden_size"] // GROUPED["num_attention_heads"] // 2
SCALED = {"factor": 4.0, "original_max_position_embeddings": ORIGINAL}
LONGROPE = SCALED | {"rope_type": "longrope", "short_factor": [1.0] * PAIRS, "long_factor": [6.0] * PAIRS}
KINDS = {
    "linear": ("llama", {"rope_type": "linear", "factor": 4.0}),
    "yarn": ("llama", SCALED | {"rope_type": "yarn"}),
    "llama3": ("llama", SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    "dynamic": ("llama", {"rope_type": "dynamic", "factor": 4.0}),
    "longrope": ("llama", LONGROPE),
    "longrope, computed again": ("phi3", LONGROPE),
}


def folder_of(tiny, kind):
    family, rope = KINDS[kind]
    lengths = {"max_position_embeddings": ORIGINAL if kind == "dynamic" else 4 * ORIGINAL}
    if family == "phi3":
        lengths["original_max_position_embeddings"] = ORIGINAL
    return tiny(family, rope_parameters=rope | {"rope_theta": 100.0}, head_dim=2 * PAIRS, **lengths)


def row_of(length):
    """Rows begin alike, so that they would share a prefix."""
    return tuple(random.Random(0).choices(range(8, 200), k=length))


@pytest.mark.parametrize(
    ("kind", "engine"),
    [*((kind, "tuned") for kind in KINDS), ("dynamic", "generate"), ("longrope, computed again", "generate")],
)
def test_each_row_gets_the_answer_that_it_gets_alone_from_transformers(kind, engine, tiny):
    folder = folder_of(tiny, kind)
    local, plain = Local(folder, engine=engine), Plain(folder)

    @functools.cache
    def alone(length):
        plain.model(torch.tensor([[1]]))  # or it keeps a longer row's scale
        return plain.generate(row_of(length), NEW_TOKENS, eos_token_id=2)[0]

    @settings(max_examples=4)
    @given(st.lists(st.integers(2, 40), max_size=3), st.sampled_from([7, 64]))
    def check(others, step_tokens):
        lengths = [40, 5, ORIGINAL - 2, 24, *others]
        batch = {"step_tokens": step_tokens} if engine == "tuned" else {}
        results = local.run(requests_for(map(row_of, lengths), NEW_TOKENS), **batch)
        assert [result.tokens for result in results] == list(map(alone, lengths))

    check()


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_short_texts_score_is_the_same_beside_a_long_one(kind, tiny):
    local = Local(folder_of(tiny, kind))
    short, long = (ScoreRequest(id, row_of(length)[:2], row_of(length)[2:]) for id, length in enumerate((9, 40)))
    together = [result.logprob for result in local.run([short, long], step_tokens=12)]
    assert together == pytest.approx([local.run([one])[0].logprob for one in (short, long)], abs=1e-3)


def test_vllm_is_not_started_for_the_long_scale_where_every_row_is_short(tiny, tmp_path):
    model, plan = planned(folder_of(tiny, "longrope"), Workload(8, 10, 4), engine="vllm")
    assert max_model_len(assignment_of(model, plan, tmp_path)) == ORIGINAL
