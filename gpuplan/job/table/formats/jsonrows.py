"""Reading JSON Lines and JSON as tables, and writing JSON Lines."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO

from gpuplan.errors import BadInput
from gpuplan.job.table.cells import json_value
from gpuplan.job.table.columns import distinct_names, fold
from gpuplan.job.table.decoding import TextFile
from gpuplan.job.table.formats.jsonstream import JsonStream
from gpuplan.job.table.table import MAX_NESTING, EmptyFile, Style, Table, check_width

_Records = Iterable[tuple[int, object]]  # line number and value


def read_json(text: TextFile, extension: str, wanted: Sequence[str]) -> Table:
    """Scan the file for its keys, since any row may bring a new one, and then stream its rows."""
    records, notes = _find_records(text, extension, wanted)
    keys: dict[str, object] = {}
    for row in _objects(text.name, records(), wanted):
        keys.update(row)
        check_width(text.name, len(keys))
    # With no rows there are no keys to be wrong about.
    columns = tuple(keys) or tuple(wanted)
    if not keys and any(True for _ in records()):
        columns = ()
    rows = (tuple(map(row.get, columns)) for row in _objects(text.name, records(), wanted))
    return Table(columns, rows, text.notes + notes, Style())


def _find_records(
    text: TextFile, extension: str, wanted: Sequence[str]
) -> tuple[Callable[[], _Records], tuple[str, ...]]:
    """Return a function that reads the file's records from the start, and notes on where they were found."""
    stream = JsonStream(text)
    first = list(islice(stream.values(), 2))
    if not first and not stream.is_array:
        raise EmptyFile(f"{text.name} is empty. Check the file.")
    if len(first) == 1 and not stream.is_array and extension not in (".jsonl", ".ndjson"):
        line, document = first[0]
        unwrapped = _unwrap(document, wanted) if isinstance(document, dict) else None
        if unwrapped:
            rows, note = unwrapped
            return lambda: ((line, row) for row in rows), (note,)
    return lambda: JsonStream(text).values(), ()


def _unwrap(document: dict, wanted: Sequence[str]) -> tuple[list, str] | None:
    """Find the rows in a file that is one object, and return them with a note. None if the object is one row.

    It may be `{"data": [rows]}`, or hold a list or a mapping for each column.
    """
    values = list(document.values())
    has_wanted_key = {fold(key) for key in document} & {fold(name) for name in wanted}
    if not has_wanted_key:
        lists = [k for k, v in document.items() if v and isinstance(v, list) and isinstance(v[0], dict)]
        if len(lists) == 1:
            return document[lists[0]], f"The rows are the list under `{lists[0]}`."
    note = "Each key of the JSON object is a column."
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)], note
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return [{key: column[label] for key, column in document.items()} for label in values[0]], note
    return None


def _objects(name: str, records: _Records, wanted: Sequence[str]) -> Iterator[dict]:
    """Yield each record as an object. A bare string fills the prompt's one column."""
    for line, value in records:
        if isinstance(value, str) and len(wanted) == 1:
            value = {wanted[0]: value}
        if not isinstance(value, dict):
            raise BadInput(f'{name}, line {line}: a row is not a JSON object. Write rows like {{"text": "..."}}.')
        if _is_too_deep(value):
            raise BadInput(f"{name}, line {line}: it nests deeper than {MAX_NESTING} levels. Flatten it.")
        yield value


def _is_too_deep(row: dict) -> bool:
    level: Iterable[object] = row.values()
    for _ in range(MAX_NESTING):
        nested = [value for value in level if isinstance(value, (dict, list))]
        if not nested:
            return False
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    return True


def write_json_lines(file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Write an object a row, and return notes for the user."""
    names, notes = distinct_names(columns)
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for row in rows:
        cells = [cell if type(cell) is str else json_value(cell) for cell in row]
        line = encode(dict(zip(names, cells, strict=True))) + "\n"
        # Only a lone surrogate cannot be encoded, and its backslash form is also its JSON escape.
        file.write(line.encode(errors="backslashreplace"))
    return notes
