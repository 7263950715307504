"""Hold an answer to a schema or another grammar. Fixed text is fed in, not generated.

A mask changes a number where the model would write what the grammar lacks. At a bound it cuts 1000 to 100, and where a
unit or a line break would follow 42, it may pick a further digit. So a number's tokens are first sampled freely.
"""

import functools
import re
from collections.abc import Collection

from gpuplan.job.decoding.grammar import new_matcher
from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.job.spec.schema import JSON_GRAMMAR_START
from gpuplan.launcher.engine.decoding.decode_state import DecodeState, RowFailure, Script, sample_token
from gpuplan.launcher.engine.decoding.guide import Guide
from gpuplan.launcher.request import GenerateRequest

_THROUGH_LAST_STRING = re.compile(r'(?:[^"]*+"(?:[^"\\]++|\\.)*+")*')
_ENDING_NUMBER = re.compile(r"-?[0-9][-+0-9.eE]*\Z")


def write_json(
    state: DecodeState, grammar: str, tokenizer: Tokenizer, ends: Collection[int], max_length: int
) -> Script[bool]:
    """Write a value of the grammar. False if the state's tokens reach `max_length` before it is whole."""
    guide = Guide(grammar, tokenizer, ends)
    matcher = guide.matcher
    watches_numbers = state.feeds_forced_text and grammar.startswith(JSON_GRAMMAR_START)
    tail = ""  # since the last whole string
    has_sampled = False  # a request must ask something, so the first token is sampled even where it is forced
    while True:
        number = _ending_number(tail) if watches_numbers else ""
        room = max_length - len(state.tokens)
        if matcher.is_stopped() and not (number and room > 0):
            break
        if room <= 0:
            return False
        tokens = matcher.compute_ff_tokens()[:room] if state.feeds_forced_text and has_sampled and not number else []
        if not tokens:
            allowed = guide.allowed()
            if number or (watches_numbers and '"' not in tail and allowed & _numeric_tokens(tokenizer)):
                token = yield from _sample_in_number(state, guide, allowed, number, tokenizer)
            else:
                token = yield from guide.sample(allowed)
            has_sampled = True
            if token in guide.ends and matcher.is_accepting():
                break
            tokens = [token]
        matcher.consume_tokens(tokens)
        guide.check()
        state.extend(tokens)
        if watches_numbers:
            text = "".join(map(guide.text, tokens))
            tail = _THROUGH_LAST_STRING.sub("", tail + text, count=1) if '"' in text else tail + text
    guide.check()
    return True


def _ending_number(tail: str) -> str:
    """The number that the text ends in, unless that is inside a string."""
    match = tail[-1:].isdigit() and '"' not in tail and _ENDING_NUMBER.search(tail[-64:])
    return match[0] if match else ""


def _sample_in_number(state: DecodeState, guide: Guide, allowed: int, number: str, tokenizer: Tokenizer) -> Script[int]:
    """Sample the token after `number`, which may be empty. Fail if the model is sure of one that the schema lacks."""
    own = yield from sample_token()
    if allowed >> own & 1:
        return own
    text = guide.text(own)
    closing = allowed & ~_numeric_tokens(tokenizer)
    if number and text == "." and not (isinstance(state.request, GenerateRequest) and state.request.stream):
        is_sure = (yield from guide.sample_instead_of(own, allowed)) == own
        if is_sure:
            text += yield from _peek_after(state, guide, own)
        if re.match(r"\.0*[1-9]", text):
            raise _refused(number + text)
    if number and closing and not text[:1].isdigit():  # the number has ended
        return min(guide.ends) if guide.matcher.is_accepting() else (yield from guide.sample(closing))
    if not number and not re.match(r"\s*[-0-9]", text):
        return (yield from guide.sample(allowed))
    token = yield from guide.sample_instead_of(own, allowed)
    if token != own:
        return token
    raise _refused(number + text if re.search(r"[-0-9]", text) else number)


def _peek_after(state: DecodeState, guide: Guide, token: int) -> Script[str]:
    """The text that the model would write after a token, which is then taken back."""
    state.append(token)
    following = yield from sample_token()
    state.replace_from(len(state.tokens) - 1, ())
    return guide.text(following)


def _refused(number: str) -> RowFailure:
    return RowFailure(f"the model wrote a number that begins {number.strip()[:40]}, which the schema does not allow")


@functools.lru_cache(maxsize=4)
def _numeric_tokens(tokenizer: Tokenizer) -> int:
    """The tokens that could begin a number, or go on with one."""
    matcher = new_matcher(r"start: /( ?[-0-9]|[.eE])(?s:.*)/", tokenizer)
    return int.from_bytes(matcher.compute_bitmask(), "little")
