"""A cell of any type, as text or as a JSON value."""

import base64
import json
import math
import re
from array import array
from collections.abc import Iterable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, cast

_SURROGATE = re.compile("[\ud800-\udfff]")
# Known by name, as pandas is not a dependency.
_PANDAS_MISSING = ("NAType", "NaTType")


class Media(str):
    """The text of a cell that held an image or a recording, and so must not go into a prompt. It pickles as itself."""


class Struct(dict[str, object]):
    """An object from an Arrow column. It has every key that any row of the column has, with None for those it lacks."""


def unpadded(value: object, padded: type[dict[Any, Any]] = Struct) -> object:
    """A nested cell as JSON would hold it: without the keys that a columnar format has filled in with None."""
    if isinstance(value, dict):
        keeps_none = not isinstance(value, padded) or is_media(value)
        return {key: unpadded(item, padded) for key, item in value.items() if keeps_none or item is not None}
    if isinstance(value, list) or (getattr(value, "ndim", 0) == 1 and getattr(value, "dtype", None) == "O"):
        return [unpadded(item, padded) for item in cast(Iterable[object], value)]
    return value


def is_media(value: object) -> bool:
    """Whether a cell holds an image, a recording or other binary data, whose text would mean nothing to a model."""
    if type(value) is str:
        return False
    if isinstance(value, bytes):
        return _utf8(value) is None
    if isinstance(value, dict):  # as `datasets` stores and decodes them
        is_stored_file = value.keys() == {"bytes", "path"}
        return is_stored_file or value.keys() >= {"array", "sampling_rate"} or any(map(is_media, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_media, value))
    return isinstance(value, Media) or type(value).__module__.startswith("PIL.") or getattr(value, "ndim", 0) > 2


def cell_text(value: object) -> str:
    """The text that a cell contributes to a prompt. It can always be encoded as UTF-8."""
    text = value if type(value) is str else _typed_text(value)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def json_value(value: object) -> object:
    """Convert `value` to standard JSON's types. NaN becomes null, and what JSON lacks becomes text."""
    if is_missing(value):
        return None
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, dict):
        return {key if isinstance(key, str) else cell_text(key): json_value(v) for key, v in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, array):  # an embedding
        return value.tolist()
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        plain = value.tolist()
        return str(value) if type(plain) is type(value) else json_value(plain)
    return value.isoformat() if isinstance(value, date) else cell_text(value)


def is_missing(value: object) -> bool:
    """Whether `value` is None, NaN or one of pandas' missing values."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in _PANDAS_MISSING


def _typed_text(value: object) -> str:
    """The text of a cell that is not a plain string."""
    if is_missing(value):
        return ""
    if isinstance(value, dict | list | tuple):
        return json.dumps(json_value(value), ensure_ascii=False)
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        return value.date().isoformat()  # spreadsheets and pandas keep a date as its midnight
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        return _bytes_text(value)
    if hasattr(value, "tolist"):
        plain = json_value(value)
        if plain is None or isinstance(plain, list):
            return _typed_text(plain)
    return str(value)


def _bytes_text(value: bytes) -> str:
    """UTF-8 text, which older Parquet writers store as bytes; or else base64, which loses nothing."""
    text = _utf8(value)
    return base64.b64encode(value).decode() if text is None else text


def _utf8(value: bytes) -> str | None:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None
