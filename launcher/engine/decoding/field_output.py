"""Hold an answer to its fields. Fixed text is fed in, not generated."""

import math
from collections.abc import Collection

import regex

from gpuplan.job.decoding.answer_format import AnswerFormat, FieldFormat
from gpuplan.job.prompt.tokenizer import Tokenizer, decode
from gpuplan.job.spec.fields import TEXT_HINT, WRITTEN_NUMBER
from gpuplan.launcher.engine.decoding.choice import choose_option
from gpuplan.launcher.engine.decoding.decode_state import DecodeState, RowFailure, Script, logprobs_of, sample_token
from gpuplan.launcher.engine.decoding.guide import SURE, Guide
from gpuplan.launcher.request import FieldResult

_NUMBER = regex.compile(WRITTEN_NUMBER)
_COPIED_HINTS = (f"<{TEXT_HINT[:8]}", TEXT_HINT)  # a small model may answer with the prompt's own words for the field
MAX_COPIES = 4


def fill_fields(
    state: DecodeState,
    answer_format: AnswerFormat,
    tokenizer: Tokenizer,
    stop_token_ids: Collection[int],
    banned: Collection[int],
) -> Script[tuple[FieldResult, ...]]:
    results = []
    for field in answer_format.fields:
        state.extend(field.lead)
        if field.options:
            result = yield from choose_option(state, field)
            if field.digits and result.probabilities[result.chosen] == max(result.probabilities):
                yield from _check_end_of_integer(state, field, tokenizer)
        elif field.grammar:
            result = yield from _write_number(state, field, Guide(field.grammar, tokenizer, stop_token_ids))
        else:
            result = yield from _write_line(state, field, answer_format, tokenizer, stop_token_ids, banned)
        results.append(result)
    return tuple(results)


def is_cut_off(field: FieldFormat, result: FieldResult) -> bool:
    """True if a text field has used all of its tokens."""
    return field.text_tokens > 0 and len(result.text) == field.text_tokens


def _write_line(
    state: DecodeState,
    field: FieldFormat,
    answer_format: AnswerFormat,
    tokenizer: Tokenizer,
    stop_token_ids: Collection[int],
    banned: Collection[int],
) -> Script[FieldResult]:
    """Sample a text field: one line, which is not empty and is not its own hint."""
    line_ends = answer_format.line_ends.union(stop_token_ids)
    start = len(state.tokens)
    copying: list[int] = []  # the first tokens of the copies so far
    text: list[int] = []
    while len(text) < field.text_tokens:
        token = yield from sample_token(banned if text else line_ends.union(answer_format.spaces, banned, copying))
        text.append(token)
        may_be_a_copy = len(text) <= len(TEXT_HINT) and len(copying) < MAX_COPIES
        if may_be_a_copy and decode(tokenizer, text).lstrip().startswith(_COPIED_HINTS):
            copying.append(text[0])
            state.replace_from(start, ())
            text = []
        elif token in line_ends:  # it may hold the line's last words; the next lead brings its own line end
            break
        else:
            state.append(token)
    return FieldResult(text=tuple(text))


def _check_end_of_integer(state: DecodeState, field: FieldFormat, tokenizer: Tokenizer) -> Script[None]:
    """Fail if the model goes on with the integer that was chosen for it, as from 1 to 10 in a range of 1..5."""
    logprobs = yield from logprobs_of(field.digits)
    if math.fsum(map(math.exp, logprobs)) > SURE:
        _, digit = max(zip(logprobs, field.digits, strict=True))
        line = decode(tokenizer, [*state.tokens[-field.max_tokens :], digit]).splitlines()[-1]
        raise RowFailure(f"the model wrote a number that begins {line.split()[-1]}, which is outside its field's range")


def _write_number(state: DecodeState, field: FieldFormat, guide: Guide) -> Script[FieldResult]:
    """Sample a number, which ends at the first token that does not go on with it. The frontend checks its range.

    The mask holds only until there is a valid number, or the model is sure of another. Left on, it would cut 1000 to
    100, and turn the unit after 50 into a further digit.
    """
    start = len(state.tokens)
    texts: list[str] = []
    is_masked = True
    while len(texts) < field.text_tokens:
        if is_masked:
            token = yield from _sample_masked(state, guide, "".join(texts))
            is_masked = bool(guide.matcher.try_consume_tokens([token])) and not guide.matcher.is_accepting()
        else:
            token = yield from sample_token()
        texts.append(guide.text(token))
        if texts[-1] and _NUMBER.fullmatch("".join(texts), partial=True):
            state.append(token)
            continue
        number = _NUMBER.match("".join(texts))
        tokens = [*state.tokens[start:], token]
        while number and len("".join(texts[: len(tokens) - 1])) >= number.end():
            tokens.pop()
        state.replace_from(start, tokens)
        return FieldResult(text=tuple(tokens))
    raise RowFailure(f"the model's number had not ended after {field.text_tokens} tokens: {''.join(texts).strip()}")


def _sample_masked(state: DecodeState, guide: Guide, written: str) -> Script[int]:
    """A token that keeps the number in range, unless the model is sure of one that begins, extends or ends another."""
    allowed = guide.allowed()
    if not state.feeds_forced_text:  # the engine follows the grammar itself, from its first token without a break
        return (yield from guide.sample(allowed))
    own = yield from sample_token()
    if allowed >> own & 1:
        return own
    text = written + guide.text(own)
    if regex.search("[0-9]", written) or (text.strip() and _NUMBER.fullmatch(text, partial=True)):
        return (yield from guide.sample_instead_of(own, allowed))
    return (yield from guide.sample(allowed))
