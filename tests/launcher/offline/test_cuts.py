"""What is cut short is marked, and what a model's files leave unsaid does not spoil its answers."""

import json
import shutil
from unittest import mock

import openpyxl
import pytest

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.tui.plain.summary import summary_text
from tests.support.inline import run_inline
from tests.support.models import teach
from tests.support.tokenizers import encode


def taught(folder, replies):
    """A model with a reply for each text, whose config names no end of turn."""
    tokenizer = byte_tokenizer()
    prompts = [encode(tokenizer, f"<s><|user|>{text}<|end|><|assistant|>") for text in replies]
    teach(folder, prompts, [encode(tokenizer, reply) for reply in replies.values()])
    for name in ("config.json", "generation_config.json"):
        settings = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(settings | {"eos_token_id": 2, "max_position_embeddings": 2048}))
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    replies = {"short": "Paris<|end|><|user|>And?</s>", "long": "a" * 24, "think": "<think>Hm</think>Yes<|end|>"}
    return taught(tmp_path_factory.mktemp("taught"), replies)


def test_an_answer_at_the_default_limit_fails_keeps_its_text_and_alone_is_redone(model, tmp_path):
    job = {"model": model, "prompt": "{text}", "metrics": {"reference": "gold", "prediction": "result", "use": "rouge"}}
    rows = [{"text": "short", "gold": "Paris", "cut": "ideal"}, {"text": "long", "gold": "a" * 256, "cut": "fair"}]
    ran = run_inline(job, rows, tmp_path)
    assert ran["result"] == ["Paris", "a" * 256]
    assert (ran["cut"], ran["cut_new"], ran["result_rouge1"]) == (["ideal", "fair"], [None, "answer"], [1.0, 0.0])
    assert ran["error"][0] is None
    assert "default of 256 tokens" in ran["error"][1]
    assert (ran.report["rows_failed"], ran.report["cut"]["cut_new"]["answer"]) == (1, 1)

    accepted = run_inline(job | {"max_new_tokens": 256}, rows, tmp_path)
    assert (accepted["error"], accepted["cut_new"], accepted.loads) == ([None, None], [None, "answer"], [])
    for limit in (260, 270):
        raised = run_inline(job | {"max_new_tokens": limit}, rows, tmp_path)
        assert (raised["result"], raised.report["new_tokens"]) == (["Paris", "a" * limit], limit)


def test_a_later_task_does_not_read_an_answer_that_failed_for_its_length(model):
    tasks = {"first": {"prompt": "{text}"}, "second": {"prompt": "{first_result}", "max_new_tokens": 1}}
    ran = run_inline({"model": model, "tasks": tasks}, ["long"])
    assert (ran["first_cut"], ran["second_result"], ran["second_cut"]) == (["answer"], [None], [None])


def test_thinking_that_nothing_announced_gets_its_column_and_a_cut_of_it_is_marked(model, tmp_path):
    job = {"model": model, "prompt": "{text}"}
    assert "thinking" not in run_inline(job, ["short"], tmp_path).rows[0]
    for _ in range(2):
        ran = run_inline(job, ["short", "think"], tmp_path)
        assert (ran["result"], ran["thinking"], ran["cut"]) == (["Paris", "Yes"], [None, "Hm"], [None, None])
    assert ran.loads == []
    cut = run_inline(job | {"thinking_budget": 1, "max_new_tokens": 1}, ["think"])
    assert (cut["thinking"], cut["cut"]) == (["H"], ["thinking, answer"])
    assert "1 row with thinking cut off" in summary_text(cut.report)


def test_a_loaded_model_does_the_same_and_its_journal_is_of_the_weights_that_it_loaded(model, tiny, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with gpuplan.load(str(folder), devices="cpu", dtype="float32", quiet=True, input_tokens=1500) as llm:
        assert llm.generate(["short", "think", "long"]) == ["Paris", "Yes", "a" * 256]
        shutil.rmtree(folder)
        shutil.copytree(tiny("llama"), folder)
        assert llm.run("{text}", ["short"], output=tmp_path / "out.csv", max_new_tokens=9)[0]["result"] == "Paris"
    job = {"model": str(folder), "prompt": "{text}", "max_new_tokens": 9}
    again = run_inline(job, ["short"], tmp_path / "out.csv.gpuplan")
    assert "the model has changed" in again.said
    assert again["result"] != ["Paris"]


def test_a_cut_field_names_its_own_limit_and_warnings_reach_the_report(model):
    job = {"model": model, "prompt": "{text}", "fields": {"Why": "text 1"}, "template_args": {"odd": 1}}
    ran = run_inline(job, ["long"])
    assert (ran["cut"], ran["error"]) == (["answer"], [None])
    assert "raise the field's own limit" in summary_text(ran.report)
    assert ran.report["warnings"] == ["The model's chat template does not mention `odd`, so that has no effect."]


def test_each_request_of_a_batch_file_has_its_own_settings_unless_the_job_sets_them(model):
    def request(text, **settings):
        return {"body": {"model": "m", "messages": [{"role": "user", "content": text}], **settings}}

    yes_or_no = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}
    z = byte_tokenizer().convert_tokens_to_ids("z")
    rows = [
        request("short"),
        request("short", max_tokens=1),
        request("long", max_tokens=256),
        request("short", stop="r"),
        request("short", max_tokens=2, logit_bias={str(z): 100}),
        request("short", response_format=yes_or_no),
        request("short", best_of=3),
        *[request("short", max_tokens=8, temperature=50.0)] * 2,
    ]
    ran = run_inline({"model": model, "messages": "{body.messages}"}, rows)
    assert ran["result"][:5] == ["Paris", "P", "a" * 256, "Pa", "zz"]
    assert ran["result"][5] in ('"yes"', '"no"')
    assert ran["result"][7] != ran["result"][8]
    assert [number for number, error in enumerate(ran["error"]) if error] == [6]
    assert "`best_of` is not supported" in ran["error"][6]
    assert run_inline({"model": model, "messages": "{body.messages}", "max_new_tokens": 3}, rows[1:2])["result"] == [
        "Par"
    ]


def test_a_workbook_refuses_long_cells_ahead_or_has_them_whole_beside_it(model, tmp_path):
    output = tmp_path / "out.xlsx"
    job = {"model": model, "prompt": "{text}", "max_new_tokens": 1}
    with pytest.raises(BadInput, match="row 1 of `notes` has more"):
        run_inline(job, [{"text": "short", "notes": "n" * 40_000}], output=output)
    note = "n" * 40_000  # which would take a real model minutes to write
    with mock.patch.object(GenerateProcessor, "_thinking_and_text", return_value=("", note)):
        ran = run_inline(job, ["short"], output=output)
    assert ran.report["rows_failed"] == 1
    assert "whole in out.xlsx.jsonl" in list(openpyxl.load_workbook(output).active.values)[1][-1]
    assert json.loads((tmp_path / "out.xlsx.jsonl").read_text())["result"] == note


def test_a_later_task_and_a_metric_read_this_runs_answer_and_not_an_earlier_outputs(model):
    tasks = {"first": {"prompt": "{text}"}, "judge": {"prompt": "{first_result}", "max_new_tokens": 1}}
    metric = {"reference": "gold", "prediction": "first_result", "use": "accuracy"}
    job = {"model": model, "tasks": tasks, "include": "prompt", "metrics": metric}
    ran = run_inline(job, [{"text": "short", "first_result": "old", "gold": "Paris"}])
    assert "<|user|>Paris<|end|>" in ran["judge_prompt"][0]
    assert (ran["first_result"], ran.report["agreement"]["first_result"]["accuracy"]) == (["old"], 1.0)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"prompt": "{{text}}"}, r"Write \{text\} for the cell, or \{\{text\} for the name"),
        ({"prompt": "{other} {{ text }}"}, r"Write \{text\} for the cell"),
        ({"prompt": "{text}", "tasks": {"a": {"prompt": "Again: {text}"}}}, "follows the job's"),
    ],
)
def test_a_prompt_that_would_not_be_what_was_meant_is_refused(keys, words, model):
    with pytest.raises(BadInput, match=words):
        run_inline({"model": model} | keys, [{"text": "a", "other": "b"}])


def test_the_job_in_a_report_gives_the_same_table_again(model):
    first = run_inline({"model": model, "prompt": "{{text} {text}", "temperature": 9, "max_new_tokens": 6}, ["a"])
    job = first.report["provenance"]["job"]
    assert (job["dtype"], job["quantize"]) == ("float32", "never")
    assert run_inline(job, ["a"], dtype=None).rows == first.rows


def test_odd_messages_fail_their_own_rows(model):
    chats = [[{"role": "user", "content": [{"type": "text", "content": "a"}]}], [{"role": "user", "content": 0}]]
    rows = [{"chat": chat} for chat in (*map(json.dumps, chats), '[{"role": "\\ud800", "content": "a"}]')]
    ran = run_inline({"model": model, "messages": "{chat}", "include": "prompt", "max_new_tokens": 1}, rows)
    assert "no `text`" in ran["error"][0]
    assert "<|user|>0<|end|>" in ran["prompt"][1]
    assert "has the role" in ran["error"][2]
