"""The tokens that end a model's answer. Every request carries them, to its grammar, its engine and the server."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpuplan.job.prompt.chat_template import ChatTemplate
from gpuplan.job.prompt.tokenizer import Tokenizer, Tokens

_CALL_END = "<|call|>"  # gpt-oss's, which its first configs left out


def end_tokens(tokenizer: Tokenizer, configs: Iterable[Mapping[str, Any]], template: ChatTemplate | None) -> Tokens:
    """The `eos_token_id` of the first config that has one, or else the tokenizer's.

    A chat, which has a `template`, ends at the tokenizer's as well, and at the token that ends the assistant's turn.
    Fine-tunes often leave that out of their configs.
    """
    stated = (config["eos_token_id"] for config in configs if config.get("eos_token_id") not in (None, []))
    first: Any = next(stated, [])
    ends = list(first) if isinstance(first, list) else [first]
    if template or not ends:
        ends.append(tokenizer.eos_token_id)
    if template:
        ends += [template.turn_end(), tokenizer.added_tokens_encoder.get(_CALL_END)]
    return tuple(dict.fromkeys(token for token in ends if token is not None))
