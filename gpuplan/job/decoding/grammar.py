"""llguidance, which finds the tokens that a grammar allows next. Grammars are in its Lark, which vLLM takes too."""

import functools
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from gpuplan.errors import BadInput, first_line
from gpuplan.job.decoding.pattern_example import shortest_length
from gpuplan.job.prompt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_FORCED_CHARS = 20_000
TRIAL_STEPS = 4


def new_matcher(grammar: str, tokenizer: Tokenizer) -> "LLMatcher":
    """A parser at the start of the grammar."""
    return _compiled(grammar, tokenizer).deep_copy()


def forget_matchers() -> None:
    """Free the compiled grammars. One that has run into llguidance's limits holds hundreds of MiB."""
    _compiled.cache_clear()


def regex_grammar(pattern: str) -> str:
    """The grammar of the texts that a regular expression matches. Raises `ValueError` if all are too long."""
    from llguidance import regex_to_lark

    if shortest_length(pattern) > MAX_FORCED_CHARS:
        raise ValueError(f"its shortest match has over {MAX_FORCED_CHARS:,} characters, which is the limit")
    return f"start: /{regex_to_lark(pattern, '')}/"


def with_end_tokens(grammar: str, ends: Collection[int]) -> str:
    """The grammar with one of `ends` after it, for an engine that knows only the tokenizer's own end token."""
    if not ends:
        return grammar
    return f"start: answer (<[{','.join(map(str, sorted(ends)))}]>)?\nanswer: %lark {{\n{grammar}\n}}"


def check_grammar(grammar: str, tokenizer: Tokenizer, what: str) -> None:
    """Raise `BadInput` unless all of the grammar can be enforced with this tokenizer. `what` names it."""
    try:
        obstacle = _obstacle(grammar, tokenizer)
    except ValueError as error:
        raise BadInput(f"{what} cannot be enforced with this model's tokenizer: {first_line(error)}") from None
    if obstacle:
        raise BadInput(f"{what} cannot be enforced: {obstacle}.")


@functools.lru_cache(maxsize=256)
def _obstacle(grammar: str, tokenizer: Tokenizer) -> str | None:
    """Compile the grammar and write its first few tokens, since some of llguidance's limits show only then."""
    from llguidance import LLMatcher

    _, problems = LLMatcher.validate_grammar_with_warnings(grammar, vocabulary(tokenizer))
    if problems:
        cause = " ".join(re.split(r"\n\s*\d+ \|", problems[0])[0].split())  # what follows is the grammar's own text
        return f"{cause[:300]}. Leave that out, or say it in the prompt"
    matcher = _compiled.__wrapped__(grammar, tokenizer)
    for step in range(TRIAL_STEPS):
        matcher.consume_tokens(matcher.compute_ff_tokens()[:MAX_FORCED_CHARS])
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error() and (step or re.search("too many|max is", matcher.get_error())):
            return f"it is too large ({matcher.get_error().splitlines()[0].partition(';')[0][:120]}). Simplify it"
        if matcher.is_error() or not allowed:
            return "the model's tokenizer has no token that could begin the answer"
        if matcher.is_accepting():
            break
        matcher.consume_token(allowed.bit_length() - 1)
    return None


@functools.lru_cache(maxsize=4)
def vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    """llguidance's trie of the tokens. It takes about a second to build."""
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer)


@functools.lru_cache(maxsize=32)
def _compiled(grammar: str, tokenizer: Tokenizer) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=1_000_000)  # an optional property takes four items
    return LLMatcher(vocabulary(tokenizer), grammar, log_level=0, limits=limits)
