"""In float32 the engine gives what plain, one-row-at-a-time `generate` gives."""

from itertools import cycle, islice, pairwise

import numpy as np
import pytest
import torch

from gpuplan.launcher.engine.attention.compiled import CompiledBackend
from gpuplan.launcher.engine.attention.cpu import CpuBackend
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.planner.model.architectures import TESTED_FAMILIES, TRACED_FAMILIES
from gpuplan.planner.model.hf.internals import is_tested_version
from tests.support.engines import CPU, Local, assert_equals_plain, held_bytes, load, planned, requests_for
from tests.support.models import FAMILIES, WINDOW, Plain, prompts

NEW_TOKENS = 10
BATCHES = [
    {"sequences": 1, "step_tokens": 512},
    {"sequences": 3, "step_tokens": 17},
    {"sequences": 8, "step_tokens": 64, "kv_tokens": 110},
    {"sequences": 2, "step_tokens": 23, "kv_tokens": 400},  # windowed layers have slots of their own
]


@pytest.mark.parametrize("family", sorted(TESTED_FAMILIES))
def test_tokens_and_logits_equal_plain_generate(family, tiny):
    rows = prompts(4)
    assert max(map(len, rows)) > 4 * WINDOW
    local = Local(tiny(family))
    assert (local.plan.backend.name, local.plan.shape.needs_proof) == ("tuned", not is_tested_version())
    assert type(local.runner.attention) is CompiledBackend
    assert local.rank.can_overlap
    # Each family gets every backend and every batch. Which meets which turns from one family to the next.
    backends = islice(cycle([SdpaBackend, CpuBackend, CompiledBackend]), sorted(TESTED_FAMILIES).index(family), None)
    runs = zip(backends, BATCHES, strict=False)
    assert_equals_plain(local, Plain(tiny(family)), rows, NEW_TOKENS, runs)


@pytest.mark.parametrize("family", sorted(TRACED_FAMILIES))
def test_a_pipelines_stages_give_the_plain_logits(family, tiny):
    """Each stage loads only its own part. test_layouts.py runs them as processes."""
    model, plan = planned(tiny(family), pipeline=3)
    ranks = []
    for number, placement in enumerate(plan.placements):
        module = load(model, plan, number)
        assert held_bytes(module) == placement.footprint.weights_bytes
        ranks.append(ModelRunner(module, plan.shape, placement.layers, CPU, 2**20))
        ranks[-1].allocate_kv_cache(CacheSize(num_slots=60, max_num_seqs=2, max_seq_len=30))
    tokens = np.random.default_rng(0).integers(8, 200, (2, 30))
    with torch.no_grad():
        expected = Plain(tiny(family)).model(torch.from_numpy(tokens)).logits
    for start, stop in pairwise([0, 13, 29, 30]):
        segments = [Segment(stop - start, first + np.arange(stop)) for first in (0, 30)]
        batch, output = ForwardBatch.of(segments, tokens[:, start:stop].flatten()), None
        for runner in ranks:
            output = runner.forward(batch, runner.upload(batch), output)
        torch.testing.assert_close(output, expected[:, stop - 1], atol=3e-4 * float(expected.std()), rtol=1e-4)


@pytest.mark.parametrize("family", sorted(TESTED_FAMILIES))
def test_weights_that_are_widened_and_repacked_give_the_same_tokens(family, tiny, tmp_path):
    stored = Plain(tiny(family))
    stored.model.to(torch.bfloat16).save_pretrained(tmp_path)
    stored.tokenizer.save_pretrained(tmp_path)
    rows, plain, local = prompts(2, longest=150), Plain(tmp_path), Local(tmp_path)
    results = local.run(requests_for(rows, 4), step_tokens=256)
    assert [result.tokens for result in results] == [plain.generate(row, 4, eos_token_id=2)[0] for row in rows]
    if family == "llama" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert local.runner.blocks[0].mlp.up_proj.weight.is_mkldnn


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - TESTED_FAMILIES))
def test_other_architectures_fall_back_and_still_agree(family, tiny):
    rows = prompts(7)
    plain, local = Plain(tiny(family)), Local(tiny(family))
    expected = [plain.generate(prompt, NEW_TOKENS)[0] for prompt in rows]
    assert local.plan.backend.name == "generate"
    assert len(set(expected)) > 1
    assert any("`generate`" in reason for reason in local.plan.reasons)
    for sequences in (1, 4):
        assert [r.tokens for r in local.run(requests_for(rows, NEW_TOKENS), sequences=sequences)] == expected


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_generate_path_pads_on_the_left_and_needs_no_pad_token(family, tiny):
    folder, rows = tiny(family, pad_token_id=None), prompts(7)
    plain, local = Plain(folder), Local(folder, engine="generate")
    results = local.run(requests_for(rows, NEW_TOKENS), sequences=7)
    assert [result.tokens for result in results] == [plain.generate(prompt, NEW_TOKENS)[0] for prompt in rows]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_preempted_row_is_redone_to_the_same_tokens(family, tiny):
    rows, local = prompts(6, longest=10), Local(tiny(family))
    roomy = local.run(requests_for(rows, 90, stop_token_ids=()))
    assert local.engine.scheduler.num_preemptions == 0
    assert local.run(requests_for(rows, 90, stop_token_ids=()), kv_tokens=150) == roomy
    assert local.engine.scheduler.num_preemptions > 0


@pytest.mark.parametrize("engine", ["tuned", "generate"])
def test_the_repetition_penalty_is_transformers_own(engine, tiny):
    from gpuplan.launcher.request import Sampling

    rows, plain = prompts(4), Plain(tiny("gpt2"))
    results = Local(tiny("gpt2"), engine=engine).run(requests_for(rows, 16, sampling=Sampling(repetition_penalty=1.7)))
    assert [r.tokens for r in results] == [plain.generate(p, 16, repetition_penalty=1.7)[0] for p in rows]
    assert [r.tokens for r in results] != [plain.generate(p, 16)[0] for p in rows]
