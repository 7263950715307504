"""One table from several files: shards one after another, or rows of texts and documents."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from gpuplan.errors import BadInput
from gpuplan.job.table.columns import fold
from gpuplan.job.table.decoding import open_text
from gpuplan.job.table.files import JSON, TableFiles
from gpuplan.job.table.formats import pdf
from gpuplan.job.table.reading import open_table
from gpuplan.job.table.source import open_source, read_errors, split_name
from gpuplan.job.table.table import MAX_CELL_CHARS, EmptyFile, FailedRow, ReadOptions, Row, RowInFolder, Style, Table
from gpuplan.units import count

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def open_files(files: TableFiles, options: ReadOptions, wanted: Sequence[str]) -> Iterator[Table]:
    """Open a table, however many files it is in. Only one of them is open at a time."""
    if files.document_kind:
        yield _documents(files, files.document_kind, wanted)
    elif files.is_one_file:
        with open_table(files.paths[0], options, wanted) as table:
            yield table
    else:
        yield _texts(files, options, wanted) if files.are_texts else _shards(files, options, wanted)


def _documents(files: TableFiles, kind: str, wanted: Sequence[str]) -> Table:
    """A row for each page of a PDF, or for each image or recording. Those two are read only by the task."""
    paths = [os.path.expanduser(path) for path in files.paths]
    if missing := next((path for path in paths if not os.path.lexists(path)), None):
        raise BadInput(f"There is no file {missing}. Check its name, and the folder that you are in.")
    names = [os.path.relpath(path, files.folder) for path in paths]
    if kind != "pdf":
        note = f"Each of {count(len(paths), 'file')} is a row, with the columns `file` and `{kind}`."
        return Table(("file", kind), ((name, name) for name in names), (*files.notes, note), Style())
    warnings: list[str] = []

    def rows() -> Iterator[Row]:
        num_blank = 0
        for path, name in zip(paths, names, strict=True):
            for row in pdf.pages(path, name):
                num_blank += not row[pdf.COLUMNS.index("text")] and not isinstance(row, FailedRow)
                yield row
        if num_blank and "text" in map(fold, wanted):
            warnings.append(f"No text was found on {count(num_blank, 'page')}. A scan needs `images: image`.")

    note = f"Each page of {count(len(paths), 'PDF')} is a row, with the columns `file`, `page`, `text` and `image`."
    return Table(pdf.COLUMNS, rows(), (*files.notes, note), Style(), warnings)


def _texts(files: TableFiles, options: ReadOptions, wanted: Sequence[str]) -> Table:
    others = [name for name in dict.fromkeys(wanted) if fold(name) != "file"]
    column = others[0] if len(others) == 1 else "text"
    warnings: list[str] = []

    def rows() -> Iterator[Row]:
        for path in files.paths:
            with ExitStack() as stack, read_errors(path):
                file = open_text(open_source(path, stack), options.encoding)
                file.rewind()
                text = file.stream.read(MAX_CELL_CHARS + 1)
            if len(text) > MAX_CELL_CHARS:
                raise BadInput(f"{path} is longer than a cell's limit of {MAX_CELL_CHARS:,} characters. Split it.")
            warnings.extend(f"{path}: {note}" for note in file.notes)
            yield os.path.relpath(os.path.expanduser(path), files.folder), re.sub(r"\r\n?", "\n", text).rstrip("\n")

    note = f"Each of {count(len(files.paths), 'text file')} is a row, with the columns `file` and `{column}`."
    return Table(("file", column), rows(), (*files.notes, note), Style(), warnings)


def _shards(files: TableFiles, options: ReadOptions, wanted: Sequence[str]) -> Table:
    """Every file's header is read first, so that one that does not belong is found before any row."""
    partitions = {path: _partition(path, files) for path in files.paths}
    partition_names = list(dict.fromkeys(name for partition in partitions.values() for name in partition))
    wanted = [name for name in wanted if name not in partition_names]
    paths: list[str] = []
    heads: list[Table] = []
    spellings: dict[str, str] = {}
    for path in files.paths:
        with suppress(EmptyFile), open_table(path, options, wanted) as table:
            paths.append(path)
            heads.append(replace(table, columns=_respelt(table.columns, spellings), rows=iter(())))
    if not paths:
        raise BadInput(f"{files.paths[0]} is empty, as is every other file. Check the command that made them.")
    own_columns = _common_columns(paths, heads, wanted)
    added = [name for name in partition_names if name not in own_columns]
    # A shard's paths may start from the table's folder too, unless the files there are another shard's.
    outer_folders = () if files.folder in map(_folder_of, paths) else (files.folder,)
    warnings: list[str] = []

    def rows() -> Iterator[Row]:
        for path, head in zip(paths, heads, strict=True):
            folder = _folder_of(path)
            with open_table(path, options, wanted) as table:
                for row in table.rows:
                    if head.columns != own_columns:
                        row = tuple(map(dict(zip(head.columns, row, strict=True)).get, own_columns))
                    row = (*row, *map(partitions[path].get, added))
                    if folder != files.folder:
                        row = RowInFolder(row)
                        row.folders = (folder, *outer_folders)
                    yield row
                warnings.extend(f"{path}: {warning}" for warning in table.warnings)

    first_with = {note: path for path, head in reversed(list(zip(paths, heads, strict=True))) for note in head.notes}
    notes = (
        *files.notes,
        f"The table is in {count(len(files.paths), 'file')}, from {files.paths[0]} to {files.paths[-1]}.",
        *(f"{path} is empty, and is passed over." for path in sorted(set(files.paths) - set(paths))[:3]),
        *(f"{path}: {note}" for note, path in first_with.items()),
    )
    types = heads[0].style.arrow_types
    agreed = {name: kind for name, kind in types.items() if all(h.style.arrow_types.get(name) == kind for h in heads)}
    return Table((*own_columns, *added), rows(), notes, replace(heads[0].style, arrow_types=agreed), warnings)


def _folder_of(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path))).parent


def _respelt(columns: Sequence[str], spellings: dict[str, str]) -> tuple[str, ...]:
    """A file's columns as the first file to have each spells it, whatever its case and stray spaces here."""
    folded = list(map(fold, columns))
    if len(set(folded)) < len(folded):  # then their spelling tells them apart
        return tuple(columns)
    return tuple(map(spellings.setdefault, folded, columns))


def _partition(path: str, files: TableFiles) -> dict[str, str | None]:
    """The cells that Hive's folder names hold, as in `lang=en/part-0.parquet`."""
    folders = os.path.relpath(os.path.expanduser(path), files.folder).split(os.sep)[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _common_columns(paths: Sequence[str], heads: Sequence[Table], wanted: Sequence[str]) -> tuple[str, ...]:
    """In JSON, any row may lack a key. Other files must have the same columns, in any order."""
    if all(split_name(path)[1] in JSON for path in paths):
        _refuse_other_json(paths, heads, wanted)
        return tuple(dict.fromkeys(name for head in heads for name in head.columns))
    columns = heads[0].columns
    for path, head in zip(paths, heads, strict=True):
        is_reordered = sorted(head.columns) == sorted(columns) and len(set(columns)) == len(columns)
        if head.columns != columns and not is_reordered:
            odd = min(set(head.columns) ^ set(columns), default="a repeated name")
            shown = f"`{odd[:60]}`" if odd else "one with no name"
            raise BadInput(
                f"{path} and {paths[0]} have different columns, such as {shown}. "
                "Each file needs the same header; or leave one out."
            )
    return columns


def _refuse_other_json(paths: Sequence[str], heads: Sequence[Table], wanted: Sequence[str]) -> None:
    """Refuse a file that is about the shards, as a metadata.json is, and would be read as a row."""
    names = {fold(part) for name in wanted for part in (name, name.partition(".")[0])}
    has_wanted = [not names.isdisjoint(map(fold, head.columns)) for head in heads]
    if not any(has_wanted):
        return
    shard = has_wanted.index(True)
    for path, head, is_shard in zip(paths, heads, has_wanted, strict=True):
        is_alike = split_name(path)[1] == split_name(paths[shard])[1] and set(head.columns) & set(heads[shard].columns)
        if head.columns and not is_shard and not is_alike:
            raise BadInput(f"{path} has none of the job's columns, which {paths[shard]} has. Leave it out by a glob.")
