"""In float32 the engine gives what plain, one-row-at-a-time `generate` gives."""

from itertools import product

import pytest
import torch

from gpuplan.launcher.engine.attention.compiled import CompiledBackend
from gpuplan.launcher.engine.attention.cpu import CpuBackend
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.sampling import sampler
from gpuplan.planner.model.architectures import TESTED_FAMILIES
from tests.support.engines import Local, requests_for
from tests.support.models import FAMILIES, WINDOW, Plain, prompts

NEW_TOKENS = 10
BATCHES = [
    {"sequences": 1, "step_tokens": 512},
    {"sequences": 3, "step_tokens": 17},
    {"sequences": 8, "step_tokens": 64, "kv_tokens": 110},
    {"sequences": 2, "step_tokens": 23, "kv_tokens": 400},  # windowed layers have slots of their own
]


@pytest.mark.parametrize("family", sorted(TESTED_FAMILIES))
def test_tokens_and_logits_equal_plain_generate(family, tiny, monkeypatch):
    rows = prompts(6)
    assert max(map(len, rows)) > 4 * WINDOW
    plain = Plain(tiny(family))
    expected = [plain.generate(prompt, NEW_TOKENS, eos_token_id=2) for prompt in rows]
    local = Local(tiny(family))
    assert local.plan.path == "tuned"
    assert type(local.runner.attention) is CompiledBackend
    assert local.rank.can_overlap

    seen, choose = {}, sampler.choose

    def watched(logits, draws, *others):
        seen.update({tuple(draw.seen): row for draw, row in zip(draws, logits, strict=True)})
        return choose(logits, draws, *others)

    monkeypatch.setattr(sampler, "choose", watched)
    for backend, batch in product((SdpaBackend, CpuBackend, CompiledBackend), BATCHES):
        local.runner.use_attention(backend)
        seen.clear()
        results = local.run(requests_for(rows, NEW_TOKENS), **batch)
        assert [result.tokens for result in results] == [tokens for tokens, _ in expected]
        for prompt, (tokens, logits) in zip(rows, expected, strict=True):
            ours = torch.stack([seen[prompt + tokens[:n]] for n in range(len(tokens))])
            torch.testing.assert_close(ours, logits, atol=3e-4 * float(logits.std()), rtol=1e-4)


@pytest.mark.parametrize("family", sorted(TESTED_FAMILIES))
def test_weights_that_are_widened_and_repacked_give_the_same_tokens(family, tiny, tmp_path):
    stored = Plain(tiny(family))
    stored.model.to(torch.bfloat16).save_pretrained(tmp_path)
    stored.tokenizer.save_pretrained(tmp_path)
    rows, plain, local = prompts(3, longest=150), Plain(tmp_path), Local(tmp_path)
    results = local.run(requests_for(rows, 4), step_tokens=256)
    assert [result.tokens for result in results] == [plain.generate(row, 4, eos_token_id=2)[0] for row in rows]
    if family == "llama" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert local.runner.blocks[0].mlp.up_proj.weight.is_mkldnn


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - TESTED_FAMILIES))
def test_other_architectures_fall_back_and_still_agree(family, tiny):
    rows = prompts(7)
    plain, local = Plain(tiny(family)), Local(tiny(family))
    expected = [plain.generate(prompt, NEW_TOKENS)[0] for prompt in rows]
    assert local.plan.path == "generate"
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


def test_a_preempted_row_is_redone_to_the_same_tokens(tiny):
    rows, local = prompts(6, longest=10), Local(tiny("llama"))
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
