"""Check a decoded answer against the schema that was asked for. The grammar is not trusted to be all of it."""

import functools
import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex

from gpuplan.errors import first_line
from gpuplan.job.spec.schema import JsonSchema, as_meant

PATTERN_SECONDS = 1.0  # Python's patterns backtrack, as llguidance's do not


class SchemaValidator:
    def __init__(self, schema: JsonSchema) -> None:
        import jsonschema  # takes 0.1 s, which other jobs are spared
        import referencing

        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        if isinstance(schema.get("items"), list):  # a tuple, in older drafts
            kind = jsonschema.Draft7Validator
        kind = jsonschema.validators.extend(kind, {"pattern": _pattern, "multipleOf": _multiple_of})
        # An empty registry, so that no `$ref` is ever fetched. Of the formats, a grammar cannot know a month's days.
        self._validator = kind(
            as_meant(schema), registry=referencing.Registry(), format_checker=jsonschema.FormatChecker(["date"])
        )

    def parse(self, text: str) -> Any:
        """The value of a JSON text. Raises `ValueError` unless it follows the schema."""
        try:
            value = json.loads(text, parse_float=_finite, parse_int=_whole)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"the answer is not JSON: {first_line(error)}") from None
        self.check(value)
        return value

    def check(self, value: object) -> None:
        """Raise `ValueError` unless the value follows the schema."""
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        try:
            error = best_match(self._validator.iter_errors(value))
        except (re.error, regex.error, Unresolvable, TimeoutError, RecursionError, TypeError, AttributeError) as cause:
            raise ValueError(f"the answer cannot be checked against the schema: {first_line(cause)}") from None
        if error:
            raise ValueError(f"the answer does not follow the schema at {error.json_path}: {error.message[:200]}")


def validator_of(schema: JsonSchema) -> SchemaValidator:
    return _validator_of(json.dumps(schema))


@functools.lru_cache(maxsize=32)
def _validator_of(schema: str) -> SchemaValidator:
    return SchemaValidator(json.loads(schema))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the model wrote {text[:40]}, which is too large a number")
    return number


def _whole(text: str) -> int:
    _finite(text)
    return int(text)


def _pattern(validator: Any, pattern: str, value: object, schema: JsonSchema) -> Iterator[Exception]:
    """jsonschema's own check uses `re`, which lacks classes such as `\\p{L}`."""
    from jsonschema import ValidationError

    if isinstance(value, str) and not regex.search(pattern, value, timeout=PATTERN_SECONDS):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: object, schema: JsonSchema) -> Iterator[Exception]:
    """jsonschema's own check divides floats, by which 0.07 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")
