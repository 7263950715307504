"""A typed cell is the number that the model wrote, or its row fails. A scripted model is sure of its every token."""

import json
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.errors import BadInput
from gpuplan.job.decoding.grammar import check_grammar, new_matcher, regex_grammar, with_end_tokens
from gpuplan.job.decoding.validation import validator_of
from gpuplan.job.spec.schema import as_json_schema, json_grammar, property_types
from gpuplan.launcher.frontend.kinds import answer_value
from tests.support.scripted import answer_of, processor_of
from tests.support.tokenizers import encode, tokenizer_of

TOKENIZER = tokenizer_of("bytes")
END_OF_TURN = TOKENIZER.convert_tokens_to_ids("<|end|>")


def value_of(reply, certainty=0.99, **keys):
    """The answer's value, or its error."""
    processor = processor_of(TOKENIZER, ends=(TOKENIZER.eos_token_id, END_OF_TURN), **keys)
    answer = answer_of(processor, reply, certainty)
    return ValueError(answer.error) if answer.error else answer_value(processor.task, answer)


def dose(reply, kind, **options):
    value = value_of(f"Dose: {reply}", fields={"Dose": kind}, **options)
    return value if isinstance(value, ValueError) else value["Dose"]


@pytest.mark.parametrize(
    ("reply", "kind", "expected"),
    [
        ("50 mg", "0.0..500.0", 50.0),
        ("50.", "0.0..500.0", 50.0),
        ("1,000 mg", "500..2000", 1000),
        ("2.5e2", "0.0..500.0", 250.0),
        (".5", "number", 0.5),
        ("007", "integer", 7),
        ("3.0", "integer", 3),
        ("12, or so", "integer", 12),
        ("4 stars", "1..5", 4),
    ],
)
def test_a_number_is_read_as_it_is_written(reply, kind, expected):
    assert repr(dose(reply, kind)) == repr(expected)


@pytest.mark.parametrize(
    ("reply", "kind", "quoted"),
    [
        ("1000 mg", "0.0..500.0", "1000"),
        ("-5", "0.0..500.0", "-5"),
        ("1 mg", "10.0..20.0", "1"),
        ("2.5", "integer", "2.5"),
        ("1,5", "number", "1,5"),
        ("1e999", "number", "1e999"),
        ("10", "1..5", "10"),
        ("1000", "0..500", "1000"),
    ],
)
def test_a_number_that_its_field_cannot_hold_fails_and_is_quoted(reply, kind, quoted):
    assert f" {quoted}" in str(error := dose(reply, kind))
    assert isinstance(error, ValueError)


def test_a_model_that_is_unsure_is_still_steered_into_the_range():
    assert 10 <= dose("-5", "10.0..20.0", certainty=0.2) <= 20


def test_a_text_field_is_not_its_own_hint_but_may_begin_with_a_bracket():
    assert value_of("Why:<5 mg\n", fields={"Why": "text"}) == {"Why": "<5 mg"}
    assert "one line" not in value_of("Why:<one line of text>\n", fields={"Why": "text"})["Why"]


NUMBERS = st.one_of(st.integers(-2000, 2000).map(str), st.decimals(-2000, 2000, places=2).map(str))
BOUNDS = st.lists(st.integers(-600, 600), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=150)
@given(NUMBERS, BOUNDS, st.sampled_from(["", " mg", "mg", ".", "\n", "%"]))
def test_no_field_differs_from_the_number_that_the_model_wrote(number, bounds, unit):
    cell = dose(number + unit, f"{bounds[0]}.0..{bounds[1]}.0")
    assert cell == float(number) if bounds[0] <= Decimal(number) <= bounds[1] else isinstance(cell, ValueError)


@settings(max_examples=150)
@given(NUMBERS, BOUNDS, st.sampled_from(["integer", "number"]), st.sampled_from(["}", "\n}", " mg}", None]))
def test_no_property_differs_from_the_number_that_the_model_wrote(number, bounds, kind, closing):
    own = {"type": kind, "minimum": bounds[0], "maximum": bounds[1]}
    if closing is None:
        value = value_of(number, schema=own)
    else:
        value = value_of(f'{{"n": {number}{closing}', schema={"properties": {"n": own}, "required": ["n"]})
        value = value["n"] if isinstance(value, dict) else value
    if jsonschema.Draft202012Validator(own).is_valid(float(number)):
        assert value == float(number)
    else:
        assert isinstance(value, ValueError)


SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": "number"},
            {"type": "integer", "multipleOf": 3},
            {"type": "string", "maxLength": 3},
            {"type": "string", "pattern": "^[a-c]+$", "maxLength": 5},
            {"enum": [1, "1", None]},
            {"type": "boolean"},
        ]
    ),
    lambda inner: (
        st.builds(lambda one: {"type": "array", "items": one, "maxItems": 2}, inner)
        | st.builds(lambda one: {"type": "object", "properties": {"a": one}, "required": ["a"]}, inner)
        | st.builds(lambda one, other: {"anyOf": [one, other]}, inner, inner)
    ),
    max_leaves=3,
)
REPLIES = st.sampled_from(['{"a": 7}', '{"a": 1e999}', '["abcd"]', "7", '"Ann"', "[3, 4]", '{"a": [true]}', "No."])


@settings(max_examples=150)
@given(SCHEMAS, REPLIES)
def test_every_answer_to_a_schema_validates_or_its_row_fails(schema, reply):
    value = value_of(reply, schema=schema, max_new_tokens=40)
    if not isinstance(value, ValueError):
        jsonschema.validate(json.loads(json.dumps(value, allow_nan=False)), schema)


def test_a_bare_value_ends_at_the_models_own_end_of_turn():
    assert value_of("42<|end|>", schema={"type": "integer"}) == 42
    processor = processor_of(TOKENIZER, ends=(END_OF_TURN,), schema={"type": "integer"})
    assert answer_of(processor, "42<|end|>", feeds_forced_text=False).text == "42"


@pytest.mark.parametrize("grammar", [json_grammar({"type": "integer"}), regex_grammar("4|42|420")])
def test_an_engine_with_a_matcher_of_its_own_is_told_of_that_token(grammar):
    matcher = new_matcher(with_end_tokens(grammar, [END_OF_TURN]), TOKENIZER)
    assert not matcher.validate_tokens([END_OF_TURN])
    assert matcher.consume_tokens([*encode(TOKENIZER, "42"), END_OF_TURN])
    assert matcher.is_accepting()


NAME = {"name": {"type": "string", "maxLength": 3}}


@pytest.mark.parametrize(
    ("schema", "reply", "expected"),
    [
        ({"properties": NAME, "required": ["name"]}, "7", {"name": "000"}),
        ({"properties": {"n": {"type": "integer", "nullable": True}}}, '{"n": null}', {"n": None}),
        ({"properties": {"n": {"enum": ["a"], "nullable": True}}}, '{"n": null}', {"n": None}),
        ({"properties": NAME, "allOf": [{"properties": {"n": {"const": 1}}, "required": ["n"]}]}, '{"n": 1}', {"n": 1}),
        ({"type": "number", "multipleOf": 0.01}, "0.07", 0.07),
        ({"type": "string", "pattern": r"^\p{L}+$"}, '"é"', "é"),
    ],
)
def test_a_schema_is_read_as_its_writer_meant_it(schema, reply, expected):
    value = value_of(reply, schema=schema, max_new_tokens=600)
    assert value == expected or value.keys() == expected.keys() == {"name"}


def test_every_listed_or_required_property_is_a_column():
    schema = {"properties": NAME, "required": ["age"], "additionalProperties": {"type": "integer"}}
    assert property_types(schema) == {"name": str, "age": int}
    combined = {"properties": NAME, "allOf": [{"$ref": "#/$defs/more"}], "$defs": {"more": {"properties": {"n": {}}}}}
    assert property_types(combined) == {"name": str, "n": object}


@pytest.mark.parametrize(
    ("schema", "text", "words"),
    [
        ({"type": "number"}, "1e999", "too large"),
        ({"type": "string", "format": "date"}, '"2023-02-30"', "is not a 'date'"),
        ({"$ref": "https://127.0.0.1:9/schema"}, "1", "cannot be checked"),
    ],
)
def test_what_a_grammar_lets_through_is_caught(schema, text, words):
    with pytest.raises(ValueError, match=words):
        validator_of(schema).parse(text)


def test_a_wide_schema_works_and_what_cannot_be_enforced_is_refused_in_plain_words():
    wide = {"properties": {f"p{n}": {"type": "integer"} for n in range(600)}}
    assert value_of('{"p599": 1}', schema=wide) == {"p599": 1}
    with pytest.raises(ValueError, match="`uniqueItems` cannot be enforced while decoding"):
        as_json_schema({"type": "array", "uniqueItems": True})
    with pytest.raises(ValueError, match="over 2,000 properties"):
        as_json_schema({"properties": {f"p{n}": {} for n in range(2001)}})
    with pytest.raises(ValueError, match="20,000 characters"):
        regex_grammar("(a{1000}){1000}")
    with pytest.raises(BadInput, match="too large"):
        check_grammar("start: /(a{1000}){1000}/", TOKENIZER, "it")
