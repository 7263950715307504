"""llguidance, which finds the tokens that a grammar allows next. Grammars are in its Lark, which vLLM takes too."""

import functools
from typing import TYPE_CHECKING

from gpuplan.errors import BadInput, first_line
from gpuplan.job.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


def new_matcher(grammar: str, tokenizer: Tokenizer) -> "LLMatcher":
    """A parser at the start of the grammar."""
    return _compiled(grammar, tokenizer).deep_copy()


def regex_grammar(pattern: str) -> str:
    """The grammar of the texts that a regular expression matches."""
    from llguidance import regex_to_lark

    return f"start: /{regex_to_lark(pattern, '')}/"


def check_grammar(grammar: str, tokenizer: Tokenizer, what: str) -> None:
    """Raise `BadInput` unless all of the grammar can be enforced with this tokenizer. `what` names it."""
    from llguidance import LLMatcher

    try:
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar, vocabulary(tokenizer))
    except ValueError as error:
        raise BadInput(f"{what} cannot be enforced with this model's tokenizer: {first_line(error)}") from None
    if problems:
        cause = " ".join(problems[0].split())[:300]
        raise BadInput(f"{what} cannot be enforced: {cause}. Leave that out, or say it in the prompt.")
    matcher = new_matcher(grammar, tokenizer)
    if not any(matcher.compute_bitmask()) or matcher.is_error():
        raise BadInput(f"{what} cannot be enforced: the model's tokenizer has no token that could begin the answer.")


@functools.lru_cache(maxsize=4)
def vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    """llguidance's trie of the tokens. It takes about a second to build."""
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer)


@functools.lru_cache(maxsize=32)
def _compiled(grammar: str, tokenizer: Tokenizer) -> "LLMatcher":
    from llguidance import LLMatcher

    return LLMatcher(vocabulary(tokenizer), grammar, log_level=0)
