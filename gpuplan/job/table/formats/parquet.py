"""Reading Parquet and Arrow, and writing Parquet, through pyarrow."""

import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuplan.errors import BadInput, first_line
from gpuplan.job.table.arrow_cells import nested_types, to_python
from gpuplan.job.table.cells import cell_text, is_missing
from gpuplan.job.table.columns import distinct_names
from gpuplan.job.table.source import Source
from gpuplan.job.table.table import Row, Style, Table
from gpuplan.units import MIB

_READ_ROWS = 1024
_READ_BINARY_ROWS = 16  # a dictionary may hide how large they are
_READ_BYTES = 8 * MIB
_MAX_GROUP_ROWS = 16_384
_MAX_GROUP_CHARS = 16 * MIB
_VECTOR = pa.list_(pa.float32())
_GENERATED_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), array: _VECTOR}
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)

_Cells = Sequence[object]  # of one column, in one row group


@contextmanager
def _read_errors(name: str, format: str) -> Iterator[None]:
    try:
        yield
    except (*_CONVERSION_ERRORS, OSError, LookupError) as error:
        raise BadInput(f"{name} cannot be read as {format} ({first_line(error)}). Copy or export it again.") from error


def read_parquet(source: Source) -> Table:
    with _read_errors(source.name, "Parquet"):
        # Without a buffer size, pyarrow reads each row group whole, and a file may be one group.
        file = pq.ParquetFile(source.stream, buffer_size=MIB, pre_buffer=False)
        return _table(source.name, "Parquet", file.schema_arrow, _batches(file))


def _batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """Read so many rows at a time as take a few MiB."""
    kinds = {kind for field in file.schema_arrow for kind in nested_types(field.type)}
    max_rows = _READ_BINARY_ROWS if kinds & {pa.binary(), pa.large_binary()} else _READ_ROWS
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        num_rows = _READ_BYTES * group.num_rows // max(1, group.total_byte_size)
        yield from file.iter_batches(min(max(1, num_rows), max_rows), [index], use_threads=False)


def read_arrow(source: Source) -> Table:
    """Read Arrow's file format, which Feather is, or its stream format, which `datasets` saves."""
    with _read_errors(source.name, "Arrow"):
        if not source.head.startswith(b"ARROW1"):
            stream = pa.ipc.open_stream(source.stream)
            return _table(source.name, "Arrow", stream.schema, stream)
        file = pa.ipc.open_file(source.stream)
        return _table(source.name, "Arrow", file.schema, map(file.get_batch, range(file.num_record_batches)))


def _table(name: str, format: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Table:
    def rows() -> Iterator[Row]:
        with _read_errors(name, format):
            for batch in batches:
                batch.validate(full=True)  # an Arrow file's offsets are used as they stand
                step = min(max(1, _READ_BYTES * len(batch) // max(1, batch.nbytes)), _READ_ROWS)
                for start in range(0, len(batch), step):
                    yield from zip(*map(to_python, batch.slice(start, step).columns), strict=True)

    columns = tuple(schema.names)
    counts = Counter(columns)
    types = {name: kind for name, kind in zip(columns, schema.types, strict=True) if counts[name] == 1}
    return Table(columns, rows(), (), Style(arrow_types=types))


def write_parquet(
    file: BinaryIO,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Style,
    generated: Mapping[int, type],
    spill_folder: Path,
) -> list[str]:
    """Write a Parquet file, and return notes for the user.

    The rows are spilled to a temporary file, since the schema is written first and the last row can change it.
    One pass widens each column's type, a second checks that it loses nothing, and a third writes.
    """
    names, notes = distinct_names([cell_text(column) for column in columns])
    types = [
        _ColumnType(_GENERATED_TYPES.get(generated[i]) if i in generated else style.arrow_types.get(name))
        for i, name in enumerate(columns)
    ]
    with tempfile.TemporaryFile(dir=spill_folder) as spill:
        for group in _row_groups(rows):
            pickle.dump(group, spill)
            for kind, cells in zip(types, group, strict=True):
                kind.widen(cells)
        for group in _replay(spill):
            for kind, cells in zip(types, group, strict=True):
                kind.check(cells)
        schema = pa.schema([(name, kind.resolve()) for name, kind in zip(names, types, strict=True)])
        with pq.ParquetWriter(file, schema) as writer:
            for group in _replay(spill):
                arrays = [_to_arrow(cells, kind) for cells, kind in zip(group, schema.types, strict=True)]
                writer.write_batch(pa.record_batch(arrays, schema=schema))
    mixed = [name for name, kind in zip(names, types, strict=True) if kind.mixed]
    return notes + [f"No Parquet type holds every cell of `{name}`, so it is written as text." for name in mixed]


class _ColumnType:
    """Chooses a column's Arrow type: the declared one, or else one that holds all its cells, or else text."""

    def __init__(self, declared: pa.DataType | None) -> None:
        self._declared = declared is not None
        self._type = declared if self._declared else pa.null()
        self.mixed = False  # no one type holds every cell

    def widen(self, cells: _Cells) -> None:
        """Promote an undeclared type so that it holds `cells` too."""
        if self._declared or self.mixed:
            return
        try:
            schemas = [pa.schema([("", self._type)]), pa.schema([("", pa.infer_type(_with_nulls(cells)))])]
            self._type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except _CONVERSION_ERRORS:
            self.mixed = True

    def check(self, cells: _Cells) -> None:
        """Mark the column as mixed if `cells` do not survive conversion to its type."""
        if self.mixed:
            return
        try:
            converted = _to_arrow(cells, self._type)
            self.mixed = not self._declared and not all(map(_is_same, cells, converted.to_pylist()))
        except _CONVERSION_ERRORS:
            self.mixed = True

    def resolve(self) -> pa.DataType:
        """Return the type to write, once every cell has been seen."""
        if "struct<>" in str(self._type):  # Parquet has no empty struct
            self.mixed = True
        is_all_null = self._type == pa.null() and not self._declared
        return pa.string() if self.mixed or is_all_null else self._type


def _is_same(cell: object, stored: object) -> bool:
    """Whether a cell came back from Arrow unchanged."""
    if is_missing(cell):
        return is_missing(stored)
    if isinstance(cell, str):
        return isinstance(stored, str)
    return isinstance(cell, bool) == isinstance(stored, bool) and bool(cell == stored)


def _with_nulls(cells: _Cells) -> list[object]:
    """Replace pandas' missing values with None. NaN stays, as it is a float."""
    return [None if is_missing(cell) and not isinstance(cell, float) else cell for cell in cells]


def _to_arrow(cells: _Cells, kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        return pa.array([None if is_missing(cell) else cell_text(cell) for cell in cells], kind)
    if kind == _VECTOR:
        return pa.array([np.frombuffer(cell, np.float32) if isinstance(cell, array) else cell for cell in cells], kind)
    if pa.types.is_timestamp(kind) and any(isinstance(cell, str) for cell in cells):
        return pa.array([None if cell is None else str(cell) for cell in cells]).cast(kind)
    return pa.array(_with_nulls(cells), kind)


def _row_groups(rows: Iterable[Sequence[object]]) -> Iterator[list[_Cells]]:
    """Yield the rows in groups of bounded size, each as a list of columns."""
    group = []
    num_chars = 0
    for row in rows:
        group.append(row)
        num_chars += sum(map(_size, row))
        if len(group) == _MAX_GROUP_ROWS or num_chars >= _MAX_GROUP_CHARS:
            yield list(zip(*group, strict=True))
            group = []
            num_chars = 0
    if group:
        yield list(zip(*group, strict=True))


def _size(cell: object) -> int:
    """About the bytes that a cell takes."""
    if isinstance(cell, str | bytes):
        return len(cell)
    if isinstance(cell, array):
        return len(cell) * cell.itemsize
    if isinstance(cell, dict | list | tuple):
        return sum(map(_size, cell.values() if isinstance(cell, dict) else cell))
    return 8


def _replay(spill: BinaryIO) -> Iterator[list[_Cells]]:
    end = spill.seek(0, 2)
    spill.seek(0)
    while spill.tell() < end:
        yield pickle.load(spill)
