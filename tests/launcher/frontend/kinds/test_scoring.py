"""Log-probabilities, against one plain forward pass."""

import math

import pytest
import torch

from gpuplan.launcher.request import ScoreRequest
from gpuplan.planner.plan import Workload
from tests.support.commands import SMOL
from tests.support.engines import Local
from tests.support.inline import run_inline
from tests.support.models import Plain, prompts, sentences
from tests.support.pools import pool_of

TEXTS = sentences(6)


def plain_logprob(plain, prompt, continuation):
    with torch.no_grad():
        logprobs = plain.model(torch.tensor([[*prompt, *continuation]])).logits[0].double().log_softmax(-1)
    return float(logprobs[range(len(prompt) - 1, len(logprobs) - 1), list(continuation)].sum())


def near(value):
    return pytest.approx(value, rel=2e-5, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "engine"),
    [("llama", "tuned"), ("gemma2", "tuned"), ("nemotron_h", "tuned"), ("gemma2", "generate"), ("mamba", "generate")],
)
def test_a_score_does_not_depend_on_the_batch_or_the_step(family, engine, tiny):
    plain = Plain(tiny(family))
    requests = [ScoreRequest(n, *pair) for n, pair in enumerate(zip(prompts(6), prompts(6, seed=1), strict=True))]
    expected = [near(plain_logprob(plain, request.prompt, request.continuation)) for request in requests]
    local = Local(tiny(family), engine=engine, workload=Workload(60, 200, 1, scored_tokens=20))
    for batch in ({}, {"sequences": 1}, {"step_tokens": 16, "sequences": 2}, {"kv_tokens": 150}):
        assert [result.logprob for result in local.run(requests, **batch)] == expected


def test_a_long_text_takes_few_steps_and_never_has_all_its_logits(tiny):
    local = Local(tiny("llama"), workload=Workload(400, 400, 1, rows=1, scored_tokens=100))
    rows = []
    local.module.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    local.run([ScoreRequest(0, (1,), (9,) * 399)])
    assert rows == [101, 101, 101, 96]


@pytest.mark.parametrize("layout", ["pipeline", pytest.param("tensor", marks=pytest.mark.exhaustive)])
def test_a_split_model_scores_alike(layout, tiny):
    plain = Plain(tiny("llama"))
    requests = [ScoreRequest(n, prompt[:3], prompt[3:]) for n, prompt in enumerate(prompts(8, seed=2))]
    with pool_of(tiny("llama"), workload=Workload(60, 200, 1, scored_tokens=20), **{layout: 2}) as driven:
        results = driven.answer(requests)
    assert [r.logprob for r in results] == [near(plain_logprob(plain, r.prompt, r.continuation)) for r in requests]


def test_a_texts_perplexity_is_that_of_transformers_loss():
    plain = Plain(SMOL)
    tokens = [plain.tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    with torch.no_grad():
        losses = [float(plain.model(ids, labels=ids).loss) for ids in tokens]
    ran = run_inline({"model": SMOL, "kind": "score", "prompt": "{text}", "include": "tokens"}, [*TEXTS, "a"])
    assert ran["perplexity"][:-1] == pytest.approx([math.exp(loss) for loss in losses], rel=1e-4)
    assert ran["tokens"][:-1] == [ids.shape[1] - 1 for ids in tokens]
    assert "no token to score" in ran["error"][-1]


def test_a_pair_and_a_last_assistants_turn_are_scored_after_the_chat(tiny):
    plain = Plain(tiny("llama"))
    chat = [{"role": "user", "content": "Fever?"}]
    prompt = plain.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = near(plain_logprob(plain, prompt, plain.tokenizer.encode("No.", add_special_tokens=False)))
    row = {"q": "Fever?", "a": "No.", "chat": [*chat, {"role": "assistant", "content": "No."}]}
    tasks = {"pair": {"prompt": "{q}", "pair": "{a}"}, "chat": {"messages": "{chat}"}}
    ran = run_inline({"model": tiny("llama"), "kind": "score", "tasks": tasks}, [row])
    assert ran["pair_logprob"] == ran["chat_logprob"] == [expected]


def test_an_encoder_decoder_scores_its_labels(tiny):
    plain = Plain(tiny("t5"))
    inputs = plain.tokenizer("Fever?", text_target="No, none.", return_tensors="pt")
    job = {"model": tiny("t5"), "kind": "score", "chat": False, "prompt": "{q}", "pair": "{a}"}
    with torch.no_grad():
        expected = math.exp(plain.model(**inputs).loss)
    assert run_inline(job, [{"q": "Fever?", "a": "No, none."}])["perplexity"] == [pytest.approx(expected, rel=1e-4)]


@pytest.mark.parametrize("engine", ["tuned", "generate"])
def test_an_answers_logprob_is_the_sum_over_its_tokens(engine, tiny, tmp_path):
    plain = Plain(tiny("llama"))
    expected = []
    for text in TEXTS:
        tokens, logits = plain.generate(plain.tokenizer.encode(text), 5)
        expected.append(near(float(logits.log_softmax(-1)[range(len(tokens)), list(tokens)].sum())))
    job = {"model": tiny("llama"), "prompt": "{text}", "chat": False, "max_new_tokens": 5}
    run_inline(job, TEXTS, tmp_path, engine=engine)  # whose answers hold none
    assert run_inline(job | {"include": "logprob"}, TEXTS, tmp_path, engine=engine)["logprob"] == expected
