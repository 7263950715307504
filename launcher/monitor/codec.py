"""Dataclasses to JSON values and back, by their annotations. Unlike a pickle, what is read cannot run code."""

import functools
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)  # what reading bad JSON can raise


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return value


def decode(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        given = [argument for argument in arguments if argument is not NoneType]
        return value if value is None or len(given) > 1 else decode(given[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**decode_fields(kind, value))
    if kind is range:
        return range(*value)
    if origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(decode(*pair) for pair in zip(kinds, value, strict=True))
    if origin is dict:
        return {key: decode(arguments[1], item) for key, item in value.items()}
    if kind in (str, int, float) and not isinstance(value, str if kind is str else int | float):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def decode_fields(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    """Fields that a later gpuplan has added are passed over."""
    hints = _hints(kind)
    return {name: decode(hints[name], value) for name, value in values.items() if name in hints}


_hints = functools.cache(get_type_hints)
