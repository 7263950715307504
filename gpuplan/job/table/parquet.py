"""Parquet, through pyarrow."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from gpuplan.errors import BadInput, first_line
from gpuplan.job.table.cells import cell_text, is_missing
from gpuplan.job.table.columns import distinct_names
from gpuplan.job.table.source import Source
from gpuplan.job.table.table import Row, Style, Table
from gpuplan.units import MIB

_READ_ROWS = 1024
_GROUP_ROWS = 16_384
_GROUP_CHARS = 16 * MIB
_GENERATED_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)

_Cells = Sequence[object]  # of one column, in one row group


@contextmanager
def _damage_reported(name: str) -> Iterator[None]:
    try:
        yield
    except (*_CONVERSION_ERRORS, OSError, LookupError) as error:
        raise BadInput(f"{name} cannot be read as Parquet ({first_line(error)}). Copy or export it again.") from error


def read_parquet(source: Source) -> Table:
    with _damage_reported(source.name):
        # Without a buffer size, pyarrow reads each row group whole, and a file may be one group.
        file = pq.ParquetFile(source.stream, buffer_size=MIB, pre_buffer=False)
        schema = file.schema_arrow
        columns = tuple(schema.names)
    types = {name: kind for name, kind in zip(columns, schema.types, strict=True) if columns.count(name) == 1}
    return Table(columns, _rows(source.name, file), (), Style(arrow_types=types))


def _rows(name: str, file: pq.ParquetFile) -> Iterator[Row]:
    with _damage_reported(name):
        for batch in file.iter_batches(_READ_ROWS, use_threads=False):
            yield from zip(*map(_to_python, batch.columns), strict=True)


def _to_python(column: pa.Array) -> list[object]:
    """Python's times stop at microseconds and the year 9999; text holds the rest, and casts back."""
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return column.cast(pa.string()).to_pylist()


def write_parquet(
    file: BinaryIO,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Style,
    generated: Mapping[int, type],
) -> list[str]:
    """Goes by way of a scratch file, as the schema comes first and the last row can change it."""
    names, notes = distinct_names([cell_text(column) for column in columns])
    types = [
        _ColumnType(_GENERATED_TYPES[generated[i]] if i in generated else style.arrow_types.get(name))
        for i, name in enumerate(columns)
    ]
    with tempfile.TemporaryFile() as scratch:
        for group in _row_groups(rows):
            pickle.dump(group, scratch)
            for kind, cells in zip(types, group, strict=True):
                kind.widen(cells)
        for group in _replay(scratch):
            for kind, cells in zip(types, group, strict=True):
                kind.check(cells)
        schema = pa.schema([(name, kind.settled()) for name, kind in zip(names, types, strict=True)])
        with pq.ParquetWriter(file, schema) as writer:
            for group in _replay(scratch):
                arrays = [_to_arrow(cells, kind) for cells, kind in zip(group, schema.types, strict=True)]
                writer.write_batch(pa.record_batch(arrays, schema=schema))
    mixed = [name for name, kind in zip(names, types, strict=True) if kind.mixed]
    return notes + [f"No Parquet type holds every cell of `{name}`, so it is written as text." for name in mixed]


class _ColumnType:
    """The declared type of a column, or else the one that holds all its cells, or else text."""

    def __init__(self, declared: pa.DataType | None) -> None:
        self._declared = declared is not None
        self._type = declared if self._declared else pa.null()
        self.mixed = False

    def widen(self, cells: _Cells) -> None:
        if self._declared or self.mixed:
            return
        try:
            schemas = [pa.schema([("", self._type)]), pa.schema([("", pa.infer_type(_nulled(cells)))])]
            self._type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except _CONVERSION_ERRORS:
            self.mixed = True

    def check(self, cells: _Cells) -> None:
        if self.mixed:
            return
        try:
            array = _to_arrow(cells, self._type)
            self.mixed = not self._declared and not all(map(_is_same, cells, array.to_pylist()))
        except _CONVERSION_ERRORS:
            self.mixed = True

    def settled(self) -> pa.DataType:
        self.mixed = self.mixed or "struct<>" in str(self._type)  # Parquet has no empty struct
        return pa.string() if self.mixed or (self._type == pa.null() and not self._declared) else self._type


def _is_same(cell: object, stored: object) -> bool:
    if is_missing(cell):
        return is_missing(stored)
    if isinstance(cell, str):
        return isinstance(stored, str)
    return isinstance(cell, bool) == isinstance(stored, bool) and bool(cell == stored)


def _nulled(cells: _Cells) -> list[object]:
    return [None if is_missing(cell) and not isinstance(cell, float) else cell for cell in cells]


def _to_arrow(cells: _Cells, kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        return pa.array([None if is_missing(cell) else cell_text(cell) for cell in cells], kind)
    if pa.types.is_timestamp(kind) and any(isinstance(cell, str) for cell in cells):
        return pa.array([None if cell is None else str(cell) for cell in cells]).cast(kind)
    return pa.array(_nulled(cells), kind)


def _row_groups(rows: Iterable[Sequence[object]]) -> Iterator[list[_Cells]]:
    group, n_chars = [], 0
    for row in rows:
        group.append(row)
        n_chars += sum(len(cell) for cell in row if isinstance(cell, (str, bytes, list)))
        if len(group) == _GROUP_ROWS or n_chars >= _GROUP_CHARS:
            yield list(zip(*group, strict=True))
            group, n_chars = [], 0
    if group:
        yield list(zip(*group, strict=True))


def _replay(scratch: BinaryIO) -> Iterator[list[_Cells]]:
    end = scratch.seek(0, 2)
    scratch.seek(0)
    while scratch.tell() < end:
        yield pickle.load(scratch)
