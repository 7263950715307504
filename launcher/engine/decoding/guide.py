"""Follow a grammar through an answer, a token at a time."""

import math
from collections.abc import Collection

from gpuplan.job.decoding.grammar import forget_matchers, new_matcher, vocabulary
from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.engine.decoding.decode_state import LogitsQuery, RowFailure, Script

# A model that gives a token more than this has chosen it. With less it is unsure, and a mask may steer it.
SURE = 0.5


class Guide:
    """A grammar's matcher. Sets of tokens are integers, with a bit for each token."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        """`ends` may end a whole answer. llguidance knows only the tokenizer's own."""
        self.grammar = grammar
        self.matcher = new_matcher(grammar, tokenizer)
        self._vocabulary = vocabulary(tokenizer)
        self.ends = {*ends, *self._vocabulary.eos_tokens}

    def allowed(self) -> int:
        tokens = int.from_bytes(self.matcher.compute_bitmask(), "little")
        self.check()
        return tokens | sum(1 << end for end in self.ends) if self.matcher.is_accepting() else tokens

    def sample(self, allowed: int) -> Script[int]:
        token, _ = yield LogitsQuery(allowed=_as_bytes(allowed), grammar=self.grammar)
        return token

    def sample_instead_of(self, refused: int, allowed: int) -> Script[int]:
        """An allowed token; or the refused one, if the model is sure of it."""
        token, logprobs = yield LogitsQuery((refused,), allowed=_as_bytes(allowed), grammar=self.grammar)
        return refused if math.exp(logprobs[0]) > SURE else token

    def text(self, token: int) -> str:
        """Empty for an end token, and for one that the tokenizer lacks."""
        if token in self.ends or token >= self._vocabulary.vocab_size:
            return ""
        return self._vocabulary.decode_bytes([token]).decode(errors="replace")

    def check(self) -> None:
        if self.matcher.is_error():
            forget_matchers()
            cause = self.matcher.get_error().splitlines()[0][:200]
            raise RowFailure(f"the answer's format could not be enforced: {cause}")


def _as_bytes(tokens: int) -> bytes:
    return tokens.to_bytes(tokens.bit_length() // 8 + 1, "little")
