"""Typed answers: parsing a job's `fields`, and the instruction that asks the model for them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

from gpuplan.job.spec.template import Template

DEFAULT_TEXT_TOKENS = 64
NUMBER_TOKENS = 24
TEXT_HINT = "one line of text"
MAX_OPTIONS = 1001
_INTEGER = r"-?[0-9]{1,15}"  # a float, which the grammar's bounds are, holds these exactly
_DECIMAL = rf"{_INTEGER}(?:\.[0-9]{{1,9}})?"
# All that belongs to a number as a model may write it. Not every such text is one.
WRITTEN_NUMBER = r"\s*[-+\u2212]?(?:[.,]?[0-9])+(?:[eE][-+]?[0-9]+)?"
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")


@dataclass(frozen=True)
class AnswerField:
    """One line of a typed answer: a choice, a number, or free text.

    An `integer` has so few values that all are weighed, as a choice's options are. A `number` is written out.
    """

    name: str
    kind: Literal["integer", "choice", "number", "text"]
    options: tuple[str, ...] = ()  # the choices, or each integer of the range, in order
    max_tokens: int = 0  # for a text or a number
    is_whole: bool = False  # of a number
    bounds: tuple[str, ...] = ()  # its least and greatest, as they were written; none if it may be any
    templates: tuple[Template, ...] = ()  # the choices, where they name columns

    @property
    def hint(self) -> Template:
        """How the prompt describes the field's value."""
        if self.templates:
            listed = (Template.literal(", ") + template for template in self.templates[1:])
            return sum(listed, Template.literal("one of: ") + self.templates[0])
        if self.kind == "choice":
            return Template.literal(f"one of: {', '.join(self.options)}")
        if self.kind == "text":
            return Template.literal(TEXT_HINT)
        noun = "a whole number" if self.is_whole else "a number"
        return Template.literal(f"{noun} from {self.bounds[0]} to {self.bounds[1]}" if self.bounds else noun)

    @property
    def number_grammar(self) -> str:
        """A space and then the number, in llguidance's Lark."""
        if not self.bounds:
            fraction = "" if self.is_whole else r"(\.[0-9]+)?"
            return f"start: / -?(0|[1-9][0-9]{{0,17}}){fraction}/"
        least, greatest = map(int if self.is_whole else float, self.bounds)
        schema = {"type": "integer" if self.is_whole else "number", "minimum": least, "maximum": greatest}
        return f'start: " " value\nvalue: %json {json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})}'

    def number_in(self, text: str) -> int | float:
        """The number that the model's text begins with. Raises `ValueError` if the field cannot hold just that."""
        match = re.match(WRITTEN_NUMBER, text)
        written = match[0].strip() if match else text.strip()
        digits = written.replace("\u2212", "-")
        if _GROUPED_DIGITS.fullmatch(digits):
            digits = digits.replace(",", "")
        try:
            number = Decimal(digits)
            is_held = math.isfinite(float(number)) and bool(float(number)) == bool(number)
        except ArithmeticError:
            is_held = False
        if is_held and self.is_whole:
            is_held = number == number.to_integral_value()
        if is_held and self.bounds:
            is_held = Decimal(self.bounds[0]) <= number <= Decimal(self.bounds[1])
        if not is_held:
            raise ValueError(f"the model wrote {written[:40]} for `{self.name}`, which is to be {self.hint.texts[0]}")
        return int(number) if self.is_whole else float(number)

    def for_row(self, cells: Mapping[str, str]) -> "AnswerField":
        """The field with a row's own choices, less any that is empty or repeats another."""
        if not self.templates:
            return self
        texts = (template.render(cells).strip() for template in self.templates)
        by_line = {" ".join(text.split()): text for text in texts if text}
        return replace(self, options=tuple(by_line.values()))


def parse_field(name: str, kind: object) -> AnswerField:
    """Parse one entry of `fields`: a list of choices, a range such as `1..5`, `integer`, `number` or `text`."""
    if not name.strip() or "\n" in name:
        raise ValueError("a field's name must be one line of text.")
    if isinstance(kind, list | tuple):
        return _choice(name, kind)
    word = str(kind).strip()
    if span := re.fullmatch(rf"({_DECIMAL})\s*\.\.\s*({_DECIMAL})", word):
        return _range(name, span[1], span[2])
    if word in ("integer", "number"):
        return AnswerField(name, "number", max_tokens=NUMBER_TOKENS, is_whole=word == "integer")
    if text := re.fullmatch(r"text(?:\s+([1-9][0-9]{0,5}))?", word):
        return AnswerField(name, "text", max_tokens=int(text[1] or DEFAULT_TEXT_TOKENS))
    raise ValueError(
        f"`{name}: {kind}` is no field. Write a range (1..5 or 0.0..2.5), choices ([yes, no]), integer, number, "
        "text, or text 200."
    )


def _choice(name: str, given: Sequence[object]) -> AnswerField:
    options = tuple(str(option).strip() for option in given if isinstance(option, str | int | float))
    usable = {option for option in options if option and "\n" not in option}
    if not 2 <= len(given) == len(usable) <= MAX_OPTIONS:
        raise ValueError(
            f"`{name}` needs 2 to {MAX_OPTIONS} different choices, each one line. Put null and {{column}} in quotes."
        )
    templates = tuple(map(Template.parse, options))
    return AnswerField(name, "choice", options, templates=templates if any(t.columns for t in templates) else ())


def _range(name: str, least: str, greatest: str) -> AnswerField:
    if float(least) >= float(greatest):
        raise ValueError(f"`{name}` must run upward, such as 1..5.")
    if "." in least + greatest:
        return AnswerField(name, "number", max_tokens=NUMBER_TOKENS, bounds=(least, greatest))
    numbers = range(int(least), int(greatest) + 1)
    bounds = (str(numbers[0]), str(numbers[-1]))
    if len(numbers) > MAX_OPTIONS:
        return AnswerField(name, "number", max_tokens=NUMBER_TOKENS, is_whole=True, bounds=bounds)
    return AnswerField(name, "integer", tuple(map(str, numbers)), is_whole=True, bounds=bounds)


def format_request(fields: Sequence[AnswerField]) -> Template:
    """The paragraph that ends the prompt and asks for `fields`, a line each."""
    lines = (Template.literal(f"\n{field.name}: <") + field.hint + Template.literal(">") for field in fields)
    return sum(lines, Template.literal("Answer in exactly this format:"))
