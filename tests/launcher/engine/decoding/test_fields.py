"""Typed fields and thinking, against plain unbatched passes."""

import shutil

import pytest
import torch
import transformers

from gpuplan.errors import BadPrompt
from gpuplan.job.spec.task import Task
from gpuplan.launcher.doctor.tiny_tokenizer import CHAT_TEMPLATE, VOCAB_SIZE
from gpuplan.planner.plan import Workload
from tests.support.commands import SMOL
from tests.support.engines import Local, generator_of
from tests.support.models import Plain, sentences
from tests.support.pools import pool_of

TEXTS = sentences(5)
FIELDS = {"Score": "1..10", "Verdict": ["yes", "no", "not sure", "never"], "Sign": "-1..1"}
OPTIONS = {"Score": [str(n) for n in range(1, 11)], "Verdict": FIELDS["Verdict"], "Sign": ["-1", "0", "1"]}
ASKED = (
    "\n\nAnswer in exactly this format:\nScore: <a whole number from 1 to 10>\n"
    "Verdict: <one of: yes, no, not sure, never>\nSign: <a whole number from -1 to 1>"
)


def plain_fields(plain, text):
    """Each option is scored by whole forward passes over the text so far, with no cache."""
    so_far = plain.tokenizer.apply_chat_template(
        [{"role": "user", "content": text + ASKED}], add_generation_prompt=True, tokenize=False
    )
    values = {}
    for name, options in OPTIONS.items():
        lines = [
            tuple(plain.tokenizer.encode(f"{so_far}{name}: {option}", add_special_tokens=False)) for option in options
        ]
        shares = []
        for line in lines:
            with torch.no_grad():
                after = plain.model(torch.tensor([line])).logits[0].double().softmax(-1)
            share = 1.0
            for at in range(1, len(line) + 1):
                onward = list({other[at] for other in lines if other[:at] == line[:at] and len(other) > at})
                if at == len(line):
                    share *= 1 - float(after[at - 1, onward].sum())
                else:
                    share *= float(after[at - 1, line[at]] / (1 if line[:at] in lines else after[at - 1, onward].sum()))
            shares.append(share)
        best = options[shares.index(max(shares))]
        mean = None if name == "Verdict" else sum(int(n) * share for n, share in zip(options, shares, strict=True))
        values[name] = (
            (best, pytest.approx(max(shares), abs=1e-4)) if mean is None else (int(best), pytest.approx(mean, abs=1e-4))
        )
        so_far += f"{name}: {best}\n"
    return values


@pytest.mark.parametrize(
    ("family", "engine"),
    [("llama", "tuned"), ("bloom", "tuned"), ("nemotron_h", "tuned"), ("llama", "generate"), (SMOL, "tuned")],
)
def test_scores_equal_a_plain_unbatched_pass(family, engine, tiny):
    untied = {"tie_word_embeddings": False} if family == "bloom" else {}  # or it is sure to repeat a number's digit
    source, texts = (SMOL, ["Rate this film: a masterpiece."]) if family == SMOL else (tiny(family, **untied), TEXTS)
    plain = Plain(source)
    answers = Local(source, engine=engine).ask(texts, {"step_tokens": 50}, fields=FIELDS)
    assert [answer.extra["fields"] for answer in answers] == [plain_fields(plain, text) for text in texts]
    values = answers[0].extra["fields"]
    assert answers[0].text == "\n".join(f"{name}: {values[name][0]}" for name in FIELDS)


def test_the_fixed_text_is_fed_in_not_generated(tiny):
    local, steps = Local(tiny("llama")), []
    local.module.register_forward_pre_hook(lambda *_: steps.append(1))
    (answer,) = local.ask(
        ["x"], {"step_tokens": 512}, fields={"Relevance": "1..5", "Coherence": "1..5", "Fluency": "1..3"}
    )
    assert (len(steps), answer.new_tokens) == (2 * 3, len(answer.text))  # to weigh a number, and to see that it ends


def test_a_wide_integer_costs_a_few_steps_and_is_still_weighed_exactly(tiny):
    model = tiny("llama", initializer_range=0.05)  # so flat that no fork is too unlikely to ask
    local, steps = Local(model, workload=Workload(100, 100, 20, rows=1, options=1001)), []
    local.module.register_forward_pre_hook(lambda *_: steps.append(1))
    (side_by_side,) = local.ask(["x"], fields={"Dose": "0..1000"})
    assert len(steps) <= 6
    steps.clear()
    (one_by_one,) = local.ask(["x"], {"extra_sequences": 0}, fields={"Dose": "0..1000"})
    assert len(steps) == 101 + 1
    assert side_by_side.extra["fields"]["Dose"] == pytest.approx(one_by_one.extra["fields"]["Dose"], abs=1e-4)


@pytest.mark.parametrize(
    "batch", [{"sequences": 40, "kv_tokens": 4000}, {"sequences": 9, "step_tokens": 16, "kv_tokens": 200}]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma2"])
def test_forks_that_share_steps_with_other_rows_get_the_same_probabilities(family, batch, tiny):
    local = Local(tiny(family, initializer_range=0.05))
    fields = {"N": "-20..120", "Way": ["north", "north east", "north west", "nowhere", "south", "south east"]}
    processor = generator_of(local.model, Task(prompt="{text}", raw=True, fields=fields))
    requests = [processor.request(n, processor.prompter.prompt({"text": text}), b"", 0) for n, text in enumerate(TEXTS)]
    results = local.run(requests, **batch)
    if batch["sequences"] == 40:  # no prompt is computed again for a fork
        assert all(result.computed_prompt_tokens <= len(requests[result.id].prompt) for result in results)
    for ours, alone in zip(results, local.run(requests, sequences=1), strict=True):
        assert ours.tokens == alone.tokens
        for field, expected in zip(ours.fields, alone.fields, strict=True):
            assert field.probabilities == pytest.approx(expected.probabilities, rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_reason_comes_before_its_score_on_one_bounded_line(family, tiny):
    answers = Local(tiny(family)).ask(
        sentences(12), fields={"Reason": "text 30", "Score": "0..12"}, temperature=1.0, seed=1
    )
    for answer in answers:
        (reason,), (score, mean) = answer.extra["fields"].values()
        assert 0 < len(reason) <= 30
        assert "\n" not in reason
        assert 0 <= score <= 12
        assert 0 <= mean <= 12
        assert answer.text.startswith("Reason:")
        assert answer.text.endswith(f"\nScore: {score}")


def test_fields_are_the_same_in_a_sharded_layout(tiny):
    local = Local(tiny("llama"))
    keys = {"fields": {"Why": "text 6"} | FIELDS, "prompt": "{text}"}
    processor = generator_of(local.model, Task(**keys))
    requests = [processor.request(n, processor.prompter.prompt({"text": text}), b"", 0) for n, text in enumerate(TEXTS)]
    with pool_of(tiny("llama"), workload=Workload(250, 300, 60), batch=3, pipeline=2, tensor=2) as driven:
        results = driven.answer(requests)
    for ours, alone in zip(results, local.run(requests), strict=True):
        assert ours.tokens == alone.tokens
        assert ours.fields[1].probabilities == pytest.approx(alone.fields[1].probabilities, abs=1e-4)


def test_a_row_with_no_room_for_its_fields_fails_with_the_numbers(tiny):
    with pytest.raises(BadPrompt, match="of which the answer needs"):
        Local(tiny("llama")).ask(["x" * 440], fields={"Why": "text 50"})


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    """Its template opens the thinking, or opens and closes it."""
    folder = shutil.copytree(tiny("llama", vocab_size=VOCAB_SIZE + 2), tmp_path_factory.mktemp("thinker") / "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = CHAT_TEMPLATE + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("engine", ["tuned", "generate"])
def test_thinking_has_its_own_column_and_budget_and_comes_before_the_fields(thinker, engine):
    local, plain = Local(thinker, engine=engine), Plain(thinker)
    close, lengths = VOCAB_SIZE + 1, set()
    answers = local.ask(texts := sentences(10), thinking_budget=60, fields={"Score": "1..5"})
    prompter = generator_of(local.model, Task(prompt="{text}", fields={"Score": "1..5"})).prompter
    for text, answer in zip(texts, answers, strict=True):
        free, _ = plain.generate(prompter.prompt({"text": text}).tokens, 60, eos_token_id=close, suppress_tokens=[2, 6])
        thought = [token for token in free if token != close]
        lengths.add(len(thought))
        expected = plain.tokenizer.decode(thought, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert answer.extra.get("thinking", "") == expected.strip()
        assert answer.text == f"Score: {answer.extra['fields']['Score'][0]}"
    assert min(lengths) < 60 == max(lengths)


def test_template_args_can_switch_thinking_off(thinker):
    (answer,) = Local(thinker).ask(["x"], template_args={"enable_thinking": "false"}, max_new_tokens=5)
    assert ("thinking" in answer.extra, answer.new_tokens) == (False, 5)


def test_a_model_that_chooses_not_to_think_just_answers(thinker, tmp_path):
    folder = shutil.copytree(thinker, tmp_path / "m")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert [a.text.strip() for a in Local(folder).ask(TEXTS, max_new_tokens=6)] == [
        Plain(folder).chat(t, 6) for t in TEXTS
    ]
