"""A text that a regular expression matches, to force a mark that a model's files give only as a pattern."""

import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gpuplan.errors import BadInput


def shortest_match(pattern: str) -> str:
    """The text that takes each first alternative, and each repeat as few times as it may."""
    try:
        return _example(_parser.parse(pattern))
    except re.error as error:
        raise BadInput(f"cannot read the pattern `{pattern}` in the model's `response_template`: {error}.") from None


def _example(items: Any) -> str:
    text = ""
    for kind, value in items:
        match str(kind):
            case "LITERAL":
                text += chr(value)
            case "RANGE":
                text += chr(value[0])
            case "CATEGORY" | "ANY":
                text += " "
            case "IN":
                text += _example(value[:1])
            case "BRANCH":
                text += _example(value[1][0])
            case "SUBPATTERN":
                text += _example(value[-1])
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                text += _example(value[2]) * value[0]
    return text


def shortest_length(pattern: str) -> int:
    """The length of the shortest text that a pattern matches. 0 if it is not in Python's syntax."""
    try:
        return int(_parser.parse(pattern).getwidth()[0])
    except (re.error, OverflowError, RecursionError):
        return 0
