"""Stops, streams and final answers agree with each other, and with decoding the whole."""

import re
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.job.decoding import detokenizer
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.api_errors import ApiError
from gpuplan.launcher.request import GenerateResult, Partial
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.reply_stream import ReplyStream
from tests.support.scripted import follow, processor_of
from tests.support.tokenizers import KINDS, encode, tokenizer_of

PIECES = [*"ab \n!한국😀é今天气мי\ufffd", " a", "  ", " the", "fever", "привет", "👩‍⚕️", "</s>"]
STOPS = ["ab", "b", "\n", "\n\n", " a ", " the", "한국", "😀", "天气", "s>", "<"]


def prepare(kind, stops=(), max_tokens=999, **changes):
    """A completion of the prompt `a`."""
    processor = processor_of(tokenizer_of(kind), raw=True, stop=stops)
    request = processor.request(0, Prompt(encode(tokenizer_of(kind), "a"), max_tokens), b"", 0)
    return PreparedRequest(replace(request, stream=True, **changes), processor)


def stream(reply, kind, text):
    tokens = encode(tokenizer_of(kind), text)
    return [reply.take(Partial(0, i, (token,))) for i, token in enumerate(tokens)]


def whole(tokenizer, tokens):
    """transformers' own text. Where it replaces a run of byte tokens, Python's codec tells what the bytes hold."""
    names = tokenizer.convert_ids_to_tokens(list(tokens))
    num_bytes = next((n for n, name in enumerate(reversed(names)) if not re.match("<0x[89A-F]", name)), len(names))
    run = bytes(int(name[3:5], 16) for name in names[len(names) - num_bytes :]).decode(errors="replace")
    kept = [
        *tokens[: len(tokens) - num_bytes],
        *tokenizer.convert_tokens_to_ids([f"<0x{b:02X}>" for b in run.encode()]),
    ]
    return tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(
    pieces=st.lists(st.sampled_from(PIECES), min_size=1, max_size=40),
    stops=st.lists(st.sampled_from(STOPS), max_size=2),
    max_tokens=st.integers(1, 80),
    stripped=st.booleans(),
)
def test_text_that_is_cut_streamed_and_stopped_is_what_decoding_the_whole_gives(
    kind, pieces, stops, max_tokens, stripped
):
    tokenizer = tokenizer_of(kind)
    tokens = encode(tokenizer, "".join(pieces) * 2)
    prepared = prepare(kind, stops, max(1, min(max_tokens, len(tokens))), stop_token_ids=())
    outputs, _ = follow(prepared.request, tokenizer, tokens)
    result = outputs[-1]

    for length in range(1, prepared.request.max_new_tokens + 1):
        text = whole(tokenizer, [token for token in tokens[:length] if token != tokenizer.eos_token_id])
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
    assert (len(result.tokens), result.finish_reason) == (length, "stop" if found else "length")
    assert prepared.text(result) == text
    assert prepared.processor.answer(result, Prompt((), 0)).text == text
    assert "".join(map(ReplyStream(prepared, stripped).take, outputs)) == (text.strip() if stripped else text)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(data=st.data())
def test_any_tokens_at_all_give_the_same_text_however_they_are_grouped(kind, data):
    tokenizer = tokenizer_of(kind)
    groups = data.draw(st.lists(st.lists(st.integers(0, len(tokenizer) - 1), max_size=20), max_size=20))
    tokens = [token for group in groups for token in group]
    text = detokenizer.Detokenizer(tokenizer).finish(tokens)
    grouped = detokenizer.Detokenizer(tokenizer)
    assert "".join(map(grouped.feed, groups)) + grouped.finish() == text
    if kind == "byte-level":
        assert text == tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("kind", ["bytes", "byte-fallback"])
def test_text_is_sent_as_soon_as_it_is_final(kind):
    reply = ReplyStream(prepare(kind, ["bc"], continues_prompt=True), stripped=False)
    assert stream(reply, kind, " 한bdbc") == [" ", "", "", "한", "", "bd", "", ""]


def test_an_answer_cut_inside_a_character_keeps_the_whole_ones():
    tokens = encode(tokenizer_of("byte-fallback"), "한국어")[:-2]
    assert prepare("byte-fallback").text(GenerateResult(0, tokens, "length")) == "한국\ufffd"


@pytest.mark.parametrize(
    ("stop", "reply", "text"), [(" the", " the fever", ""), ("</s> the", " a</s> the", " a"), ("s", " a</s>b", " ab")]
)
def test_a_stop_may_begin_with_the_first_space_or_spell_a_special_token(stop, reply, text):
    tokenizer = tokenizer_of("byte-fallback")
    prepared = prepare("byte-fallback", [stop], len(encode(tokenizer, reply)), continues_prompt=True, stop_token_ids=())
    outputs, _ = follow(prepared.request, tokenizer, encode(tokenizer, reply))
    assert (prepared.text(outputs[-1]), outputs[-1].finish_reason) == (text, "length" if stop == "s" else "stop")


def test_a_redone_answer_goes_on_where_it_was():
    reply = ReplyStream(prepare("bytes"), stripped=True)
    assert stream(reply, "bytes", " a b") == ["", "a", "", " b"]
    assert stream(reply, "bytes", " a bc") == ["", "", "", "", "c"]


@pytest.mark.parametrize("redone", ["ax", ""])
def test_a_redone_answer_that_differs_is_an_error(redone):
    reply = ReplyStream(prepare("bytes"), stripped=False)
    stream(reply, "bytes", "ab")
    with pytest.raises(ApiError) as caught:
        reply.take(GenerateResult(0, encode(tokenizer_of("bytes"), redone), "stop"))
    assert caught.value.status == 503


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", ["a", "한", "\ufffd", "</s>", " ", "half a character"])
def test_the_tokens_decoded_grow_linearly_with_the_answer(kind, unit):
    tokenizer = tokenizer_of(kind)
    tokens = encode(tokenizer, "한" if unit == "half a character" else unit)
    if unit in ("half a character", "</s>"):
        tokens = tokens[-1:]
    if (kind, unit) == ("sentencepiece in Python", " "):  # it strips them, so they are held until a word comes
        tokens += encode(tokenizer, "a")

    def tokens_decoded(length):
        answer = detokenizer.Detokenizer(tokenizer, stops=["x"])
        with mock.patch.object(detokenizer, "decode", wraps=detokenizer.decode) as decode:
            for token in tokens * length:
                answer.feed([token])
        return sum(len(call.args[1]) for call in decode.call_args_list)

    assert tokens_decoded(400) <= 4.4 * tokens_decoded(100)
