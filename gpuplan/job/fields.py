"""Typed answers: what `fields` may say, and how the model is asked for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

TEXT_TOKENS = 64
MAX_OPTIONS = 1001


@dataclass(frozen=True)
class AnswerField:
    name: str
    kind: Literal["integer", "choice", "text"]
    options: tuple[str, ...] = ()  # an integer's too, in order
    max_tokens: int = 0  # of a text

    @property
    def hint(self) -> str:
        if self.kind == "integer":
            return f"a whole number from {self.options[0]} to {self.options[-1]}"
        return f"one of: {', '.join(self.options)}" if self.kind == "choice" else "one line of text"


def parse_field(name: str, kind: Any) -> AnswerField:
    if not name.strip() or "\n" in name:
        raise ValueError("a field's name must be one line of text.")
    if isinstance(kind, list | tuple):
        options = tuple(str(option).strip() for option in kind if isinstance(option, str | int | float))
        usable = {option for option in options if option and "\n" not in option}
        if not 2 <= len(kind) == len(usable) <= MAX_OPTIONS:
            raise ValueError(f"`{name}` needs 2 to {MAX_OPTIONS} different choices, each one line. Put null in quotes.")
        return AnswerField(name, "choice", options)
    if span := re.fullmatch(r"\s*(-?[0-9]{1,9})\s*\.\.\s*(-?[0-9]{1,9})\s*", str(kind)):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if not 2 <= len(numbers) <= MAX_OPTIONS:
            raise ValueError(f"`{name}` must run upward, over 2 to {MAX_OPTIONS} numbers, such as 1..5.")
        return AnswerField(name, "integer", tuple(map(str, numbers)))
    if text := re.fullmatch(r"text(?:\s+([1-9][0-9]{0,5}))?", str(kind).strip()):
        return AnswerField(name, "text", max_tokens=int(text[1] or TEXT_TOKENS))
    raise ValueError(f"`{name}: {kind}` is no field. Write a range (1..5), choices ([yes, no]), text, or text 200.")


def format_request(fields: Sequence[AnswerField]) -> str:
    return "\n".join(["Answer in exactly this format:", *(f"{field.name}: <{field.hint}>" for field in fields)])
