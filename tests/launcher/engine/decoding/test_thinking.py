"""Each reasoning format, however the tokenizer spells its marks."""

import copy
from dataclasses import replace

import pytest

from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.doctor.tiny_tokenizer import CHAT_TEMPLATE
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.reply_stream import ReplyStream
from tests.support.engines import Local
from tests.support.models import Plain, teach
from tests.support.scripted import follow, processor_of
from tests.support.tokenizers import encode, tokenizer_of, with_marks

HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|return|>")
HARMONY_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# The marks, the reply up to its answer, and what follows that.
REPLIES = {
    "think": (("<think>", "</think>"), "<think>\nHm, so.\n</think>\n\n", ""),
    "think, after a line break": (("<think>", "</think>"), "\n<think>Hm, so.</think>", ""),
    "Magistral": (("[THINK]", "[/THINK]"), "[THINK]Hm, so.[/THINK]", ""),
    "Seed": (("<seed:think>", "</seed:think>"), "<seed:think>Hm, so.</seed:think>", ""),
    "unheard of": (("<acme_think>", "</acme_think>"), "<acme_think>Hm, so.</acme_think>", ""),
    "Kimi-VL": (("◁think▷", "◁/think▷"), "◁think▷Hm, so.◁/think▷", ""),
    "Gemma 4": (("<|channel>", "<channel|>"), "<|channel>thought\nHm, so.\n<channel|>", ""),
    "gpt-oss": (HARMONY, ANALYSIS + FINAL, "<|end|>more"),
    "gpt-oss, typed": (HARMONY, ANALYSIS + "<|channel|>final <|constrain|>json<|message|>", ""),
    "Command": (
        ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        "<|START_THINKING|>Hm, so.<|END_THINKING|><|START_RESPONSE|>",
        "<|END_RESPONSE|>",
    ),
    "Kimi K3": (
        ("<|open|>", "<|close|>", "<|sep|>"),
        "<|open|>think<|sep|>Hm, so.<|close|>think<|sep|><|open|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "Hunyuan": (
        ("<think>", "</think>", "<answer>", "</answer>"),
        "<think>\nHm, so.\n</think>\n<answer>\n",
        "\n</answer>",
    ),
}


def tokenizer_for(marks, spelling):
    if spelling == "text":  # then only the template tells of them
        return with_marks((), False, f"{{# {' '.join(marks)} #}}{CHAT_TEMPLATE}")
    return with_marks(marks, spelling == "special", HARMONY_TEMPLATE if marks == HARMONY else CHAT_TEMPLATE)


def reply_to(tokenizer, reply, room=None, **keys):
    """The row's answer, and all that the model has read by then."""
    processor = processor_of(tokenizer, **keys)
    prompt = processor.prompter.prompt({"text": "x"})
    prompt = Prompt(prompt.tokens, room or prompt.max_new_tokens)
    tokens = encode(tokenizer, reply) if isinstance(reply, str) else reply
    outputs, read = follow(processor.request(0, prompt, b"", 0), tokenizer, tokens)
    return processor.answer(outputs[-1], prompt), tokenizer.decode(read[len(prompt.tokens) :])


def columns(answer):
    return answer.extra.get("thinking"), answer.text.strip()


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        (name, spelling)
        for name in REPLIES
        for spelling in ("special", "added", "text")
        if spelling != "text" or name != "unheard of"
    ],
)
def test_the_answer_is_parted_from_the_thinking_in_a_table_a_stream_and_before_fields(name, spelling):
    marks, before, after = REPLIES[name]
    tokenizer = tokenizer_for(marks, spelling)
    reply = f"{before}Yes 한{after}"
    assert columns(reply_to(tokenizer, reply)[0]) == ("Hm, so.", "Yes 한")
    assert columns(reply_to(tokenizer, reply, stop=["so", " 한"])[0]) == ("Hm, so.", "Yes")

    processor = processor_of(tokenizer)
    request = replace(processor.request(0, processor.prompter.prompt({"text": "x"}), b"", 0), stream=True)
    outputs, _ = follow(request, tokenizer, encode(tokenizer, reply))
    assert "".join(map(ReplyStream(PreparedRequest(request, processor), True).take, outputs)) == "Yes 한"
    assert outputs[0].preamble.thinking == "Hm, so."

    answer, read = reply_to(tokenizer, reply, fields={"Score": "1..5"})
    assert columns(answer) == ("Hm, so.", "Score: 1")
    if "typed" not in name:
        assert "".join(read.split()) == "".join(f"{before}Score: 1".split())


@pytest.mark.parametrize("fields", [{}, {"Score": "1..5"}])
@pytest.mark.parametrize("name", ["think, after a line break", "gpt-oss", "Hunyuan", "Kimi K3"])
def test_a_reply_fits_whatever_the_budget_and_the_room(name, fields):
    marks, before, _ = REPLIES[name]
    tokenizer = tokenizer_for(marks, "special")
    answer_format = processor_of(tokenizer, fields=fields).prompter.answer_format
    reply = before.replace("so.", "so" * 99)
    for room in range(answer_format.min_tokens, answer_format.min_tokens + 12):
        for budget in (0, 1, 99):
            answer, _ = reply_to(tokenizer, reply, room, fields=fields, thinking_budget=budget)
            assert len(answer.extra.get("thinking", "")) <= budget
            assert answer.text == "Score: 1" if fields else answer.text


def test_when_the_budget_runs_out_gpt_oss_is_led_into_its_final_message():
    _, read = reply_to(tokenizer_for(HARMONY, "special"), "<|channel|>analysis<|message|>Hm,Yes", thinking_budget=3)
    assert read == f"<|channel|>analysis<|message|>Hm,<|end|><|start|>assistant{FINAL}Yes</s>"


@pytest.mark.parametrize(
    ("reply", "thinking"),
    [
        (FINAL, None),
        (f"{ANALYSIS}<|channel|>commentary<|message|>Well.<|end|><|start|>assistant{FINAL}", "Hm, so.\n\nWell."),
    ],
)
def test_gpt_oss_may_write_any_number_of_messages_before_its_final_one(reply, thinking):
    assert columns(reply_to(tokenizer_for(HARMONY, "special"), f"{reply}Yes")[0]) == (thinking, "Yes")


def test_fields_with_no_thinking_before_them_are_still_in_the_final_message():
    _, read = reply_to(tokenizer_for(HARMONY, "special"), FINAL, fields={"Score": "1..5"})
    assert read == f"{FINAL}Score: 1"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Hm, so.</think>Yes", ("Hm, so.", "Yes")),
        ("</think>Yes", (None, "Yes")),
        ("Put it in <think> and </think>.", (None, "Put it in <think> and </think>.")),
        ("<b>Yes</b>", (None, "<b>Yes</b>")),
    ],
)
def test_a_model_need_not_open_its_thinking(reply, expected):
    assert columns(reply_to(tokenizer_for(("<think>", "</think>"), "added"), reply)[0]) == expected


def test_thinking_that_spells_the_closing_token_goes_on_unless_it_was_opened_so():
    tokenizer = tokenizer_for(("<think>", "</think>"), "added")
    spelled = encode(tokenizer_of("bytes"), "a </think> b")
    reply = encode(tokenizer, "<think>") + spelled + encode(tokenizer, "</think>Yes")
    assert columns(reply_to(tokenizer, reply)[0]) == ("a </think> b", "Yes")
    assert columns(reply_to(tokenizer, encode(tokenizer_of("bytes"), "<think>") + spelled)[0]) == ("a", "b")


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("opened", [False, True])
def test_marks_in_plain_text_may_share_tokens_with_their_neighbours(kind, opened):
    tokenizer = copy.deepcopy(tokenizer_of(kind))
    tokenizer.add_tokens([">Well", ".</", ">So"])
    tokenizer.chat_template = "{{ messages[0].content }}" + ("<think>\n" if opened else "{# </think> #}")
    reply = ("" if opened else "<think>") + "Well.</think>So"
    assert columns(reply_to(tokenizer, reply)[0]) == ("Well.", "So")


def test_a_budget_tells_of_thinking_that_the_files_do_not_and_an_answer_shows_the_need():
    tokenizer = tokenizer_of("bytes")
    reply = "<think>Hm, so.</think>Yes"
    assert columns(reply_to(tokenizer, reply, thinking_budget=50)[0]) == ("Hm, so.", "Yes")
    processor = processor_of(tokenizer)
    outputs, _ = follow(processor.request(0, Prompt((1,), 99), b"", 0), tokenizer, encode(tokenizer, reply))
    assert processor.shows_thinking(outputs[-1], Prompt((1,), 99))


@pytest.mark.parametrize(
    ("fields", "reply"),
    [
        ({"thinking": {"open": "<plan>", "close": "</plan>"}, "content": {}}, "<plan>Hm, so.</plan>Yes"),
        (
            {
                "reasoning_content": {"open_pattern": r"(?:^|<plan>\s*)", "close": ["</plan>", "DONE"]},
                "content": {"open": "<say>\n", "close_pattern": r"\n?</say>"},
            },
            "Hm, so.DONE\n\n<say>\nYes\n</say>",
        ),
        (
            {
                "thinking": {"open_pattern": r"(?:<plan>)?(?=[\s\S]*?</plan>)", "close_pattern": r"</plan>\s*"},
                "content": {},
            },
            "<plan>Hm, so.</plan>\nYes",
        ),
        ({"content": {"open_pattern": r"Answer \d+:", "close": "."}}, "Answer 12: Yes."),
    ],
)
def test_a_response_template_is_read_as_transformers_reads_it(fields, reply):
    tokenizer = with_marks((), False)
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    message = tokenizer.parse_response(reply, prefix="<|user|>x<|end|><|assistant|>")
    assert message["content"] == "Yes"
    expected = message.get("thinking") or message.get("reasoning_content")
    assert columns(reply_to(tokenizer, reply)[0]) == (expected, "Yes")
    assert columns(reply_to(tokenizer, reply, fields={"Score": "1..5"})[0]) == (expected, "Score: 1")


def test_a_model_taught_gpt_oss_format_answers_with_its_final_message(tmp_path):
    tokenizer = tokenizer_for(HARMONY, "special")
    prompts = [processor_of(tokenizer).prompter.prompt({"text": text}).tokens for text in "ab"]
    reply = encode(tokenizer, f"{ANALYSIS}{FINAL}Paris<|return|>")
    teach(tmp_path, prompts, reply, tokenizer)
    assert Plain(tmp_path).generate(prompts[0], 99)[0] == reply
    for engine in ("tuned", "generate"):
        local = Local(tmp_path, engine=engine)
        assert [columns(answer) for answer in local.ask("ab")] == [("Hm, so.", "Paris")] * 2
        assert local.ask("a", thinking_budget=2, max_new_tokens=4)[0].extra["thinking"] == "Hm"
