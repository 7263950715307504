"""The bytes of a table, from a file, a pipe or gzip, as a stream that can be rewound."""

import gzip
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from gpuplan.errors import BadInput, GpuplanError, first_line, nearest

_HEAD_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Source:
    """A table's bytes, unpacked and seekable."""

    name: str  # as messages show it
    stream: BinaryIO
    head: bytes  # the first bytes, which tell the format


def split_name(source: str) -> tuple[str, str]:
    """The stem and the lower-case extension, looking through `.gz`."""
    path = Path("stdin" if source == "-" else source)
    if path.suffix.lower() in (".gz", ".gzip"):
        path = Path(path.stem)
    return path.stem, path.suffix.lower()


@contextmanager
def read_errors(name: str) -> Iterator[None]:
    """Turn I/O and gzip errors into `BadInput`."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{name} is a damaged or unfinished gzip file ({first_line(error)}). Copy it again.") from error
    except OSError as error:
        raise BadInput(
            f"Cannot read {name}: {error.strerror or first_line(error)}. Check the path and its permissions."
        ) from error


def open_source(source: str, stack: ExitStack) -> Source:
    """Open a path, or stdin for `-`. `stack` closes it."""
    name = "stdin" if source == "-" else source
    with read_errors(name):
        stream = _open_stdin(stack) if source == "-" else _open_path(source, stack)
        gzipped = stream.read(2) == _GZIP_MAGIC
        stream.seek(0)
        if gzipped:
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")))
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
    return Source(name, stream, head)


def _open_stdin(stack: ExitStack) -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise BadInput("`-` reads the table from stdin, but nothing is piped in. Pipe it, or give its path.")
    return _copy_to_tempfile(sys.stdin.buffer, stack)


def _open_path(source: str, stack: ExitStack) -> BinaryIO:
    path = Path(os.path.expanduser(source))
    if not path.exists():
        raise BadInput(f"There is no file {source}. {_offer_neighbour(path)}")
    mode = path.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
        what = "a folder" if stat.S_ISDIR(mode) else "a device"
        raise BadInput(f"{source} is {what}, not a table. Give the path of one file.")
    stream = stack.enter_context(path.open("rb"))
    return stream if stream.seekable() else _copy_to_tempfile(stream, stack)


def _offer_neighbour(path: Path) -> str:
    """Suggest the closest file name in `path`'s folder."""
    names = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
    return nearest(path.name, names) if names else "Check the path."


def _copy_to_tempfile(pipe: BinaryIO, stack: ExitStack) -> BinaryIO:
    """Make a pipe seekable, since detection reads a table more than once."""
    try:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, copy)
        copy.seek(0)
    except OSError as error:
        raise GpuplanError(
            f"Cannot copy the piped table to a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with room, or give the table's path."
        ) from error
    return copy
