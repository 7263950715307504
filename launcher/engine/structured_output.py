"""Hold an answer to its fields or its schema. Fixed text is fed in, not generated."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from gpuplan.job.answer_format import AnswerFormat, FieldFormat
from gpuplan.job.grammar import new_matcher, vocabulary
from gpuplan.job.tokenizer import Tokenizer
from gpuplan.launcher.engine.choice import choose_option
from gpuplan.launcher.engine.decode_state import DecodeState, LogitsQuery, RowFailure, Script, sample_token
from gpuplan.launcher.request import FieldResult

if TYPE_CHECKING:
    from llguidance import LLMatcher

_GROUPED_DIGITS = re.compile(rb" -?\d{1,3}(,\d{3})+(\.\d+)?")


def write_json(state: DecodeState, grammar: str, tokenizer: Tokenizer, max_length: int) -> Script[bool]:
    """Write a value of the grammar. False if the state's tokens reach `max_length` before it is whole."""
    matcher = new_matcher(grammar, tokenizer)
    has_sampled = False  # a request must ask something, so the first token is sampled even where it is forced
    while not matcher.is_stopped():
        room = max_length - len(state.tokens)
        if room <= 0:
            return False
        forced = matcher.compute_ff_tokens()[:room] if state.feeds_forced_text and has_sampled else []
        if forced:
            matcher.consume_tokens(forced)
            state.extend(forced)
            continue
        token = yield from _sample_allowed(matcher, grammar)
        has_sampled = True
        if token not in vocabulary(tokenizer).eos_tokens:  # which may end a bare number
            state.append(token)
    _check(matcher)
    return True


def fill_fields(
    state: DecodeState,
    form: AnswerFormat,
    tokenizer: Tokenizer,
    stop_token_ids: Collection[int],
    banned: Collection[int],
) -> Script[tuple[FieldResult, ...]]:
    results = []
    for field in form.blanks:
        state.extend(field.lead)
        if field.options:
            result = yield from choose_option(state, field)
        elif field.grammar:
            result = yield from _write_number(state, field, tokenizer)
        else:
            result = yield from _write_line(state, field, form, stop_token_ids, banned)
        results.append(result)
    return tuple(results)


def is_cut_off(field: FieldFormat, result: FieldResult) -> bool:
    """True if a text field has used all of its tokens."""
    return field.text_tokens > 0 and len(result.text) == field.text_tokens


def _write_line(
    state: DecodeState, field: FieldFormat, form: AnswerFormat, stop_token_ids: Collection[int], banned: Collection[int]
) -> Script[FieldResult]:
    """Sample a text field: one line, which is not empty."""
    line_ends = form.line_ends.union(stop_token_ids)
    text: list[int] = []
    while len(text) < field.text_tokens:
        token = yield from sample_token(banned if text else line_ends.union(form.spaces, banned))
        text.append(token)
        if token in line_ends:  # it may hold the line's last words; the next lead brings its own line end
            break
        state.append(token)
    return FieldResult(text=tuple(text))


def _write_number(state: DecodeState, field: FieldFormat, tokenizer: Tokenizer) -> Script[FieldResult]:
    """Sample a number, which ends at the first token that does not go on with it.

    The mask holds only until there is a valid number. Left on, it would turn the unit after 50 into a further digit.
    """
    matcher = new_matcher(field.grammar, tokenizer)
    spelling = vocabulary(tokenizer).decode_bytes
    start = len(state.tokens)
    num_valid = 0
    while len(state.tokens) - start < field.text_tokens:
        if not num_valid:
            token = yield from _sample_allowed(matcher, field.grammar)
        else:
            token = yield from sample_token()
            is_known = token < vocabulary(tokenizer).vocab_size and token not in vocabulary(tokenizer).eos_tokens
            if not is_known or not (spelling([token]) == b"," or matcher.try_consume_tokens([token])):
                break
        state.append(token)
        text = spelling(list(state.tokens[start:]))
        if matcher.is_accepting() and (b"," not in text or _GROUPED_DIGITS.fullmatch(text)):
            num_valid = len(state.tokens) - start
    if not num_valid:
        raise RowFailure(f"the model wrote no number in range within {field.text_tokens} tokens")
    number = tuple(state.tokens[start : start + num_valid])
    if len(state.tokens) > start + num_valid:
        state.replace_from(start + num_valid, ())
    return FieldResult(text=number)


def _sample_allowed(matcher: "LLMatcher", grammar: str) -> Script[int]:
    token, _ = yield LogitsQuery(allowed=matcher.compute_bitmask(), grammar=grammar)
    matcher.consume_token(token)
    _check(matcher)
    return token


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise RowFailure(f"the answer's format could not be enforced: {matcher.get_error().splitlines()[0][:200]}")
