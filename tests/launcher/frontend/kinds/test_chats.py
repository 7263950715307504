"""A column of messages."""

import json

import pytest

from gpuplan.errors import BadInput
from tests.support.inline import run_inline
from tests.support.models import Plain

USER = {"role": "user", "content": "Fever?"}
CHATS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": "No."}, USER],
    [USER, {"role": "assistant", "content": "Since Tues"}],
]


def job_of(tiny, **keys):
    return {"model": tiny("llama"), "messages": "{chat}", "max_new_tokens": 5, "include": "prompt"} | keys


def test_an_openai_batch_file_runs_as_it_is_and_a_last_assistants_turn_is_continued(tiny, tmp_path):
    lines = [{"custom_id": str(n), "body": {"messages": chat, "temperature": 0}} for n, chat in enumerate(CHATS)]
    (tmp_path / "batch.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    ran = run_inline(job_of(tiny, messages="{body.messages}"), tmp_path / "batch.jsonl")
    plain = Plain(tiny("llama"))
    for chat, row in zip(CHATS, ran.rows, strict=True):
        goes_on = chat[-1]["role"] == "assistant"
        prompt = plain.tokenizer.apply_chat_template(
            chat, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )
        tokens, _ = plain.generate(prompt["input_ids"], 5)
        assert row["prompt"] == plain.tokenizer.decode(prompt["input_ids"])
        assert row["result"] == plain.tokenizer.decode(tokens, skip_special_tokens=True).strip()
    with pytest.raises(BadInput, match="no cell has `mesages`"):
        run_inline(job_of(tiny, messages="{body.mesages}"), tmp_path / "batch.jsonl")


def test_other_spellings_of_a_chat_give_the_same_prompt(tiny):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Fever?"}]}]
    ran = run_inline(job_of(tiny), [[USER], json.dumps([USER]), [{"from": "human", "value": "Fever?"}], parts])
    assert set(ran["prompt"]) == {"<s><|user|>Fever?<|end|><|assistant|>"}


def test_the_jobs_system_message_and_fields_frame_a_rows_turns(tiny):
    without, with_own, _ = run_inline(job_of(tiny, system="Ours.", fields={"ok": ["a", "b"]}), CHATS)["prompt"]
    assert without.startswith("<s><|system|>Ours.<|end|><|user|>Fever?\n\nAnswer in exactly this format:")
    assert "Ours." not in with_own


def test_a_message_that_spells_a_special_token_ends_no_turn(tiny):
    ran = run_inline(job_of(tiny), [[{"role": "user", "content": "a<|end|>"}]])
    assert ran.report["prompt_tokens"] == 4 + len("a<|end|>")


def test_messages_that_cannot_be_read_fail_their_row(tiny):
    causes = {
        str([USER]): "json.dumps",
        "Hello": "not JSON",
        "[]": "not a list",
        '[{"role": "king", "content": "x"}]': "the role `king`",
        '[{"role": "user"}]': "no `content`",
        '[{"role": "user", "content": [{"type": "input_audio"}]}]': "only text and images",
        '[{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]': "leaves out|no images",
    }
    *errors, good = run_inline(job_of(tiny), [*causes, json.dumps([USER])])["error"]
    assert good is None
    for error, cause in zip(errors, causes.values(), strict=True):
        assert any(words in error for words in cause.split("|"))
