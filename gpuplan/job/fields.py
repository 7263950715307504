"""Typed answers: parsing a job's `fields`, and the instruction that asks the model for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

DEFAULT_TEXT_TOKENS = 64
MAX_OPTIONS = 1001


@dataclass(frozen=True)
class AnswerField:
    """One line of a typed answer: an integer in a range, a choice, or free text."""

    name: str
    kind: Literal["integer", "choice", "text"]
    options: tuple[str, ...] = ()  # the choices, or each integer of the range, in order
    max_tokens: int = 0  # for a text field

    @property
    def hint(self) -> str:
        """How the prompt describes the field's value."""
        if self.kind == "integer":
            return f"a whole number from {self.options[0]} to {self.options[-1]}"
        if self.kind == "choice":
            return f"one of: {', '.join(self.options)}"
        return "one line of text"


def parse_field(name: str, kind: object) -> AnswerField:
    """Parse one entry of `fields`: a list of choices, a range such as `1..5`, `text` or `text 200`."""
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
        return AnswerField(name, "text", max_tokens=int(text[1] or DEFAULT_TEXT_TOKENS))
    raise ValueError(f"`{name}: {kind}` is no field. Write a range (1..5), choices ([yes, no]), text, or text 200.")


def format_request(fields: Sequence[AnswerField]) -> str:
    """The paragraph that ends the prompt and asks for `fields`, a line each."""
    return "\n".join(["Answer in exactly this format:", *(f"{field.name}: <{field.hint}>" for field in fields)])
