"""Schemas, numbers and a row's own choices."""

import json
import re
import shutil
from typing import Literal

import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from pydantic import BaseModel, Field

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.job.decoding.grammar import new_matcher
from gpuplan.job.spec.job import read_job
from gpuplan.job.spec.schema import json_grammar
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.planner.plan import Workload
from tests.support.commands import read_csv
from tests.support.engines import Local, generator_of
from tests.support.inline import run_inline
from tests.support.models import Plain, sentences, teach
from tests.support.pools import pool_of
from tests.support.tokenizers import encode

TEXTS = sentences(5)


class Symptom(BaseModel):
    name: str = Field(max_length=6)
    days: int | None = Field(ge=0, le=99)


class Visit(BaseModel):
    urgency: Literal["low", "high"]
    symptoms: list[Symptom] = Field(max_length=2)
    smokes: bool | None


SCHEMA = Visit.model_json_schema()


def plain_json(plain, text):
    """A whole forward pass for each token, which is the likeliest that the grammar allows.

    A number gets a further digit only if that is the likeliest of all.
    """
    digits = plain.tokenizer.convert_tokens_to_ids(list("0123456789"))
    tokens = plain.tokenizer.encode(text, add_special_tokens=False)
    start = len(tokens)
    matcher = new_matcher(json_grammar(SCHEMA), plain.tokenizer)
    while not matcher.is_stopped():
        with torch.no_grad():
            logits = plain.model(torch.tensor([tokens])).logits[0, -1].numpy()
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)].copy()
        if re.search(r'"days": ?\d+$', plain.tokenizer.decode(tokens)) and logits.argmax() not in digits:
            allowed[digits] = 0
        tokens.append(int(np.where(allowed, logits, -np.inf).argmax()))
        assert matcher.consume_token(tokens[-1])
    return json.loads(plain.tokenizer.decode(tokens[start:]))


@pytest.mark.parametrize(("family", "engine"), [("llama", "tuned"), ("nemotron_h", "tuned"), ("llama", "generate")])
def test_objects_are_valid_and_equal_plain_masked_decoding_at_any_batch(family, engine, tiny):
    plain = Plain(tiny(family))
    texts = TEXTS if family == "llama" else TEXTS[:2]
    expected = [plain_json(plain, text) for text in texts]
    local = Local(tiny(family), engine=engine, workload=Workload(60, 200, 256))
    for batch in ({}, {"sequences": 2, "step_tokens": 16}):
        assert [a.extra["value"] for a in local.ask(texts, batch, schema=Visit, raw=True)] == expected
    for answer in local.ask(texts, schema=Visit, raw=True, temperature=1.5):
        jsonschema.validate(answer.extra["value"], SCHEMA)


def test_forced_text_takes_no_steps_of_its_own(tiny):
    local, steps = Local(tiny("llama")), []
    local.module.lm_head.register_forward_hook(lambda *_: steps.append(1))
    schema = {
        "type": "object",
        "properties": {"a_rather_long_name": {"type": "boolean"}},
        "required": ["a_rather_long_name"],
    }
    (answer,) = local.ask(["x"], schema=schema, raw=True)
    assert answer.text.startswith('{"a_rather_long_name": ')
    assert len(steps) <= 4


@pytest.mark.parametrize("layout", ["tensor", pytest.param("pipeline", marks=pytest.mark.exhaustive)])
def test_a_split_model_follows_a_schema(layout, tiny):
    local = Local(tiny("llama"))
    processor = generator_of(local.model, read_job({"model": "m", "prompt": "{text}", "raw": True, "schema": Visit}))
    requests = [processor.request(n, processor.prompter.prompt({"text": t}), b"", 0) for n, t in enumerate(TEXTS)]
    with pool_of(tiny("llama"), workload=Workload(60, 200, 256), **{layout: 2}) as driven:
        assert driven.answer(requests) == local.run(requests)


def test_a_schema_holds_after_the_thinking(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    teach(tmp_path, [encode(tokenizer, "Q")], [*encode(tokenizer, "<think>Hm.</think>No JSON"), 2], tokenizer)
    job = {"model": tmp_path, "prompt": "{text}", "raw": True, "schema": Visit, "thinking_budget": 20}
    (row,) = run_inline(job, ["Q"]).rows
    assert (row["thinking"], row["error"]) == ("Hm.", None)
    Visit.model_validate(row)


def test_properties_become_typed_columns_and_a_cut_off_answer_is_an_error(tiny, tmp_path):
    job = {"model": tiny("llama"), "prompt": "{text}", "raw": True, "schema": Visit}
    rows = run_inline(job, TEXTS, tmp_path / "run", output=tmp_path / "out.parquet").rows
    assert list(rows[0]) == ["text", "urgency", "symptoms", "smokes", "cut", "error"]
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == rows
    run_inline(job, TEXTS, tmp_path / "run", output=tmp_path / "out.csv")
    assert [json.loads(row["symptoms"]) for row in read_csv(tmp_path / "out.csv")] == [row["symptoms"] for row in rows]
    short = run_inline(job | {"max_new_tokens": 25}, TEXTS)
    assert short["urgency"] == short["symptoms"] == [None] * len(TEXTS)
    assert all("raise `max_new_tokens`" in error for error in short["error"])


def test_a_schema_in_yaml_or_in_a_file_has_jsons_types(tmp_path):
    expected = {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "title": {"type": ["integer", "null"], "maximum": 5},
            "grade": {"type": "string", "enum": ["1", "no"]},
            "mixed": {"enum": [1, "2", True, None]},
        },
    }
    (tmp_path / "s.json").write_text(json.dumps(expected, indent="\t"))
    inline = """{type: object, additionalProperties: false, properties: {title: {type: [integer, null], maximum: 5},
      grade: {type: string, enum: [1, no]}, mixed: {enum: [1, "2", true, null]}}}"""
    for given in (inline, "s.json"):
        (tmp_path / "job.yaml").write_text(f"model: m\nschema: {given}")
        assert read_job(tmp_path / "job.yaml").schema == expected


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "`uniqueItems` cannot be enforced"),
        ({"type": "string", "pattern": "(?=a)b"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "cannot be enforced"),
        ({"$ref": "http://127.0.0.1:9/other.json"}, "cannot be enforced"),
        ({"type": "string", "maxlength": 3}, "Is it `maxLength`"),
        ({"name": "string"}, "would allow any answer"),
        ({"type": "object", "properties": []}, "cannot be enforced"),
        ("absent.json", "cannot read the schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_loading(schema, words, tiny):
    with pytest.raises(BadInput, match=words):
        run_inline({"model": tiny("llama"), "prompt": "{text}", "schema": schema}, ["a"])


@pytest.mark.parametrize("engine", ["tuned", "generate"])
def test_numbers_keep_to_their_ranges(engine, tiny):
    fields = {"dose": "0.5..2.25", "year": "1000..9999", "any": "number", "count": "integer"}
    job = {"model": tiny("llama"), "prompt": "{text}", "fields": fields, "temperature": 2, "seed": 0}
    rows = run_inline(job, sentences(16), engine=engine).rows
    assert all("number" in row["error"] for row in rows if row["error"])  # at this heat, some go on past their range
    rows = [row for row in rows if not row["error"]]
    assert all(0.5 <= row["dose"] <= 2.25 and 1000 <= row["year"] <= 9999 for row in rows)
    assert {tuple(type(row[name]) for name in fields) for row in rows} == {(float, int, float, int)}
    assert len({row["year"] for row in rows}) > 6


@pytest.mark.parametrize(("written", "value"), [("50 mg", 50), ("1,200 mg", 1200), ("2.5, then 3", 2.5), ("7.", 7)])
def test_a_number_ends_where_the_model_ends_it(written, value, tmp_path):
    tokenizer = byte_tokenizer()
    teach(tmp_path, [encode(tokenizer, "Qdose:")], [*encode(tokenizer, f" {written}"), 2])
    job = {"model": tmp_path, "prompt": "{text}", "raw": True, "fields": {"dose": "0.0..5000.0"}}
    assert run_inline(job, ["Q"])["dose"] == [value]


def test_a_rows_own_choices_are_weighed_as_fixed_ones_are(tiny):
    job = {"model": tiny("llama"), "prompt": "{text}", "include": ["probabilities", "prompt"]}
    rows = [{"text": "Which?", "A": "cat", "B": "a dog"}, {"text": "Which?", "A": "=1", "B": ""}, {"text": "x"}]
    own, single, none = run_inline(job | {"fields": {"pick": ["{A}", "{B}"]}}, rows).rows
    (fixed,) = run_inline(job | {"fields": {"pick": ["cat", "a dog"]}}, rows[:1]).rows
    assert (own["pick"], own["prompt"]) == (fixed["pick"], fixed["prompt"])
    assert own["pick_probabilities"] == pytest.approx(fixed["pick_probabilities"], abs=1e-5)
    assert (single["pick"], single["pick_prob"]) == ("=1", 1.0)
    assert "every choice of `pick` is empty" in none["error"]


def test_a_loaded_model_whose_tokenizer_llguidance_cannot_read_writes_free_text_and_refuses_a_schema(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    stored = json.loads((model / "tokenizer.json").read_text())
    stored["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    (model / "tokenizer.json").write_text(json.dumps(stored))
    with gpuplan.load(model, devices="cpu", dtype="float32", max_new_tokens=4, quiet=True) as llm:
        assert llm.generate("Hello") == Plain(model).chat("Hello", 4)
        with pytest.raises(BadInput, match="cannot be enforced with this model's tokenizer"):
            llm.run("{text}", [{"text": "Hello"}], schema=SCHEMA)
