"""The tests under `where`. They are parsed, and never evaluated as code."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

Value = Decimal | str  # a number by its value, or text whatever its case
ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_COMPARISON = re.compile(r"\s*([<>=!][<>=]*)(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,4})?")
_EXAMPLES = 'Write a value, a list of values, or a comparison such as "< 0.9" or "!= none".'


def as_value(text: str) -> Value:
    """A cell's text as it is tested. A Decimal tells long ids apart, which a float would not."""
    folded = text.strip().casefold()
    return Decimal(folded) if _NUMBER.fullmatch(folded) else folded


@dataclass(frozen=True)
class Bound:
    """One comparison with a value."""

    symbol: str  # `!=`, or one of `ORDERINGS`
    value: Value

    def holds(self, value: Value) -> bool:
        if self.symbol == "!=":
            return value != self.value
        return isinstance(value, Decimal) and ORDERINGS[self.symbol](value, self.value)


@dataclass(frozen=True)
class Test:
    """What one column's cell must be: one of some values, or within all the bounds of one range."""

    values: frozenset[Value]
    ranges: tuple[tuple[Bound, ...], ...]

    @classmethod
    def parse(cls, given: object) -> "Test":
        """Raises `ValueError` for what is no test."""
        items = given if isinstance(given, list | tuple) else [given]
        if not items or not all(isinstance(item, str | int | float) for item in items):
            raise ValueError(f'{_EXAMPLES} An empty cell is "".')
        values: set[Value] = set()
        ranges: list[tuple[Bound, ...]] = []
        for text in map(str, items):
            match = _COMPARISON.fullmatch(text)
            if not match or match[1] in ("=", "==", "!"):
                values.add(as_value(match[2] if match and match[1] != "!" else text))
            elif match[1] == "!=":
                ranges.append((Bound("!=", as_value(match[2])),))
            else:
                ranges.append(tuple(map(_ordering, re.split(r"\s+and\s+", text))))
        if len(items) > 1 and any(bounds[0].symbol == "!=" for bounds in ranges):
            raise ValueError("a list passes any of its items, so `!=` cannot be one. List the values that are wanted.")
        return cls(frozenset(values), tuple(ranges))

    @property
    def needs_numbers(self) -> bool:
        return any(bound.symbol in ORDERINGS for bounds in self.ranges for bound in bounds)

    @property
    def named_values(self) -> set[Value]:
        """Those that a cell is to equal, or to differ from."""
        return {*self.values, *(bounds[0].value for bounds in self.ranges if bounds[0].symbol == "!=")}

    def passes(self, text: str) -> bool:
        value = as_value(text)
        return value in self.values or any(all(bound.holds(value) for bound in bounds) for bounds in self.ranges)


def _ordering(text: str) -> Bound:
    match = _COMPARISON.fullmatch(text)
    if not match or match[1] not in ORDERINGS:
        raise ValueError(f"`{text[:40]}` is no comparison. Begin it with <, <=, >, >=, == or !=.")
    value = as_value(match[2])
    if not isinstance(value, Decimal):
        raise ValueError(
            f'`{match[1]}` needs a number, as in "{match[1]} 0.9". For that very text, write "== {text[:40]}".'
        )
    return Bound(match[1], value)
