"""An Arrow column's cells as Python values."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from gpuplan.job.table.cells import Struct


def to_python(column: pa.Array | pa.ChunkedArray) -> list[object]:
    """Convert a column. Times that Python cannot hold (nanoseconds, years past 9999) become text that casts back."""
    try:
        cells = column.to_pylist()
    except (ValueError, OverflowError):
        return column.cast(pa.string()).to_pylist()
    if any(pa.types.is_struct(kind) or pa.types.is_map(kind) for kind in nested_types(column.type)):
        return [_with_objects(cell, column.type) for cell in cells]
    return cells


def nested_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    """A type, and every type inside it."""
    yield kind
    for index in range(kind.num_fields):
        yield from nested_types(kind.field(index).type)


def _with_objects(value: Any, kind: pa.DataType) -> object:
    """The value with its maps as dicts, which pyarrow gives as pairs, and its padded structs marked."""
    if value is None or not kind.num_fields:
        return value
    if pa.types.is_map(kind):
        mapping = {key: _with_objects(item, kind.item_type) for key, item in value if isinstance(key, str | int)}
        return mapping if len(mapping) == len(value) else value
    if pa.types.is_struct(kind):
        members = {field.name: _with_objects(value[field.name], field.type) for field in kind}
        return Struct(members) if None in members.values() else members
    return [_with_objects(item, kind.field(0).type) for item in value] if isinstance(value, list) else value
