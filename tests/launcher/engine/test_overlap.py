"""The host runs a step ahead of the device, and no answer shows it."""

import random
from dataclasses import replace

import pytest
import torch

from gpuplan.launcher.engine.backends import native
from gpuplan.launcher.engine.sampling.sampler import Samples
from gpuplan.launcher.request import Sampling, ScoreRequest
from tests.support.engines import Local, requests_for
from tests.support.models import prompts, sentences


@pytest.fixture(scope="module")
def engines(tiny):
    overlapped, in_turn = Local(tiny("llama")), Local(tiny("llama"))
    in_turn.rank.can_overlap = False
    return overlapped, in_turn


def test_a_step_is_queued_before_the_host_waits_for_the_last(engines, monkeypatch):
    local, events = engines[0], []
    run, wait = local.rank.run, Samples.wait
    monkeypatch.setattr(local.rank, "run", lambda *arguments: events.append("run") or run(*arguments))
    monkeypatch.setattr(Samples, "wait", lambda samples: events.append("wait") or wait(samples))
    local.run(requests_for(prompts(2, longest=5), 4, stop_token_ids=()))
    assert events == ["run", "run", "wait", "run", "wait", "run", "wait", "wait"]  # and none runs past the limit


@pytest.mark.parametrize("seed", range(6))
def test_stops_penalties_bans_scores_and_preemption_give_the_same_answers(seed, engines):
    rng = random.Random(seed)
    requests = [
        replace(
            request,
            max_new_tokens=rng.randint(1, 40),
            stop_token_ids=tuple(rng.sample(range(256), 12)),
            stop=tuple("aeiouAEIOU0123456789") * rng.randint(0, 1),  # these are found only after the next step has run
            sampling=Sampling(rng.choice([0, 1.0]), 0.9, repetition_penalty=rng.choice([1, 1.5]), seed=request.id),
            min_tokens=rng.choice([0, 5]),
            no_repeat_tokens=rng.choice([0, 1, 2]),
        )
        for request in requests_for(prompts(10, seed, longest=20), 1)
    ]
    requests.append(ScoreRequest(10, (9, 10, 11), (12, 13, 14)))
    batch = {"sequences": rng.choice([3, 11]), "step_tokens": rng.choice([16, 64]), "kv_tokens": rng.choice([90, 900])}
    (*ours, our_score), (*theirs, their_score) = (local.run(requests, **batch) for local in engines)
    assert ours == theirs
    assert {result.finish_reason for result in ours} == {"stop", "length"}
    assert our_score.logprob == pytest.approx(their_score.logprob, abs=1e-3)


def test_fields_that_replace_or_drop_their_tokens_give_the_same_answers(engines):
    fields = {"Why": "text 12", "Score": "1..10", "More": "text 3", "Verdict": ["no", "not sure", "never"]}
    ours, theirs = (
        local.ask(sentences(8), {"sequences": 4}, fields=fields, temperature=1.5, seed=0) for local in engines
    )
    assert [answer.text for answer in ours] == [answer.text for answer in theirs]


def test_results_survive_running_out_of_memory_later_in_their_step(engines, monkeypatch):
    local = engines[0]
    requests = [replace(request, max_new_tokens=2 + request.id) for request in requests_for(prompts(4, longest=5), 1)]
    expected = local.run(requests)
    start_sampling, failures = native.start_sampling, []

    def fails_after_a_result(*arguments):
        if local.engine._results:
            failures.append(1)
            raise torch.OutOfMemoryError
        return start_sampling(*arguments)

    monkeypatch.setattr(native, "start_sampling", fails_after_a_result)
    assert local.run(requests, raise_budget=lambda: len(failures) < 50) == expected
    assert failures
