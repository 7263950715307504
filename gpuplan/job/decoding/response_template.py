"""Reading a finished reply with transformers' own parser, for a model that ships a `response_template`."""

import logging
from collections.abc import Sequence

from gpuplan.job.decoding.reasoning import THINKING_FIELDS
from gpuplan.job.prompt.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

PREFIX_TOKENS = 64  # of the prompt; the parser reads only what follows the start of the assistant's turn


def parse_reply(tokenizer: Tokenizer, prompt: Sequence[int], reply: Sequence[int]) -> tuple[str, str] | None:
    """The reply's thinking and its answer. None if there is no template, or if the two would not be all of it."""
    if not getattr(tokenizer, "response_template", None):
        return None
    try:
        message = tokenizer.parse_response(list(reply), prefix=list(prompt[-PREFIX_TOKENS:]))
    except Exception as error:  # a required field is missing, or its content parser has failed in its own way
        logger.debug("the response template does not fit a reply: %s", type(error).__name__)
        return None
    assert isinstance(message, dict)
    thinking = next((message[name] for name in THINKING_FIELDS if name in message), "")
    content = message.get("content")
    if not isinstance(thinking, str) or not isinstance(content, str) or message.get("tool_calls"):
        return None
    return thinking.strip(), content
