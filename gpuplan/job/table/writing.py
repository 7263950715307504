"""Choosing the output's path and format, and writing it atomically."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from gpuplan.errors import BadInput, GpuplanError, first_line
from gpuplan.job.table.files import TableFiles
from gpuplan.job.table.formats.delimited import write_delimited
from gpuplan.job.table.formats.jsonrows import write_json_lines
from gpuplan.job.table.source import split_name
from gpuplan.job.table.table import Style
from gpuplan.privacy import OWNER, Readers, create

_WRITABLE = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
_CLOSEST = {".tab": ".tsv", ".xlsm": ".xlsx"} | dict.fromkeys((".json", ".ndjson"), ".jsonl")
_CLOSEST |= dict.fromkeys((".pq", ".arrow", ".feather", ".ipc"), ".parquet")


def default_output(sources: str | Sequence[str]) -> Path:
    """`<stem>.out.<ext>` in the current folder, in the input's format or the closest that is writable.

    For several files, the stem is the start that their names share, or else their folder's name.
    """
    sources = [sources] if isinstance(sources, str) else sources
    try:  # so that the name is the same once the output lies among the files
        files = TableFiles.find(sources, own=[path for path in Path().glob("*.out.*") if path.is_file()])
    except BadInput:  # they may all be earlier outputs
        files = TableFiles.find(sources)
    stem, extension = split_name(files.paths[0])
    if not files.is_one_file:
        stems = [split_name(path)[0] for path in files.paths]
        shared = os.path.commonprefix(stems).rstrip("0123456789-_. ")  # noqa: RUF071
        is_folder = len(sources) == 1 and os.path.isdir(os.path.expanduser(sources[0]))
        stem = shared if len(shared) > 1 and not is_folder else files.folder.name or "table"
    if extension not in _WRITABLE:
        extension = _CLOSEST.get(extension, ".csv")
    return Path(f"{stem}.out{extension}")


def check_output(path: Path) -> None:
    """Raise `BadInput` if `path` cannot be written, so that a job fails before its work and not after."""
    try:
        if path.is_dir():
            raise BadInput(f"The output {path} is a folder. Name a file, such as {path / 'out.csv'}.")
        _check_extension(path)
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            raise BadInput(f"Cannot write {path}: there is no folder {target.parent}. Create it first.")
        with tempfile.TemporaryFile(dir=target.parent) as file:
            file.write(b"\n")
            file.flush()
    except OSError as error:
        raise BadInput(_cannot_write(path, error)) from error


def write_table(
    path: Path,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Style | None,
    generated: Mapping[int, type],
    guarded: Sequence[int] = (),
    move_into_place: Callable[[Path, Path], None] = os.replace,
    readers: Readers = OWNER,
) -> list[str]:
    """Write all of the table or nothing, and return notes for the user.

    `generated` maps the indices of the columns that gpuplan produced to their cells' types. `guarded` are
    those in which a CSV must hold no formula.
    """
    _check_extension(path)
    style = style or Style()
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        with _temporary_beside(target, readers) as file:
            notes = _write(file, target.with_name(path.name), columns, rows, style, generated, guarded)
            file.flush()
            os.fsync(file.fileno())
            move_into_place(_draft_of(target), target)
    except OSError as error:
        raise GpuplanError(_cannot_write(path, error)) from error
    return notes


def _write(
    file: BinaryIO,
    path: Path,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Style,
    generated: Mapping[int, type],
    guarded: Sequence[int],
) -> list[str]:
    extension = path.suffix.lower()
    if extension == ".jsonl":
        return write_json_lines(file, columns, rows)
    if extension == ".parquet":
        from gpuplan.job.table.formats.parquet import write_parquet

        return write_parquet(file, columns, rows, style, generated, spill_folder=path.parent)
    if extension == ".xlsx":
        from gpuplan.job.table.formats.xlsx_writer import write_xlsx

        return write_xlsx(file, columns, rows)
    if extension == ".tsv":
        style = replace(style, delimiter="\t")
    return write_delimited(file, columns, rows, style, guarded)


def _check_extension(path: Path) -> None:
    if path.suffix.lower() not in _WRITABLE:
        raise BadInput(f"Cannot write {path}: the output's name must end in one of {', '.join(_WRITABLE)}.")


@contextmanager
def _temporary_beside(target: Path, readers: Readers) -> Iterator[BinaryIO]:
    """Open a draft in `target`'s folder, with the mode that the table is to have."""
    remove_draft(target)
    temporary = _draft_of(target)
    try:
        with create(temporary, readers, like=target) as file:
            yield file
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_draft(path: Path) -> None:
    """Remove what a killed write to `path` has left. No other may be under way."""
    with suppress(OSError):
        _draft_of(Path(os.path.realpath(path))).unlink()


def _draft_of(target: Path) -> Path:
    return target.with_name(f".gpuplan-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}.tmp")


def _cannot_write(path: Path, error: OSError) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = "Free some space there and in TMPDIR, or choose" if full else "Choose"
    return f"Cannot write {path}: {error.strerror or first_line(error)}. {fix} another place with -o."
