"""The bytes of a table, from a file or a pipe, unpacked, as a stream that can be rewound."""

import gzip
import lzma
import os
import re
import stat
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from gpuplan.errors import BadInput, GpuplanError, first_line, nearest
from gpuplan.units import MIB, size

_HEAD_BYTES = 4096
# A file may unpack to the larger of these. Tables shrink some ten times.
_MAX_UNPACKED_BYTES = 128 * MIB
_MAX_RATIO = 1000
_PACKED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2",
    rb"\xfd7zXZ": "xz",
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
}


@dataclass(frozen=True)
class Source:
    """A table's bytes, unpacked and seekable."""

    name: str  # as messages show it
    extension: str
    stream: BinaryIO
    head: bytes  # the first bytes, which tell the format


def split_name(source: str) -> tuple[str, str]:
    """The stem and the lower-case extension, looking through `.gz` and the like."""
    path = Path("stdin" if source == "-" else source)
    if path.suffix.lower() in _PACKED:
        path = Path(path.stem)
    return path.stem, path.suffix.lower()


@contextmanager
def read_errors(name: str) -> Iterator[None]:
    """Turn I/O errors into `BadInput`."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _damaged(name, "gzip", error) from error
    except OSError as error:
        raise BadInput(
            f"Cannot read {name}: {error.strerror or first_line(error)}. Check the path and its permissions."
        ) from error


def open_source(source: str, stack: ExitStack) -> Source:
    """Open a path, or stdin for `-`. `stack` closes it."""
    name = "stdin" if source == "-" else source
    _, extension = split_name(source)
    with read_errors(name):
        stream = _open_stdin(stack) if source == "-" else _open_path(source, stack)
        head = _head_of(stream)
        codec = next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)
        if codec == "gzip":  # quick enough to be unpacked again at each pass
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")))
        elif codec:
            stream = _unpacked(name, codec, stream, stack)
        elif source.lower().endswith(".zip"):
            stream, extension = _unzipped(name, stream, stack)
        return Source(name, extension, stream, _head_of(stream))


def _head_of(stream: BinaryIO) -> bytes:
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return head


def _unpacked(name: str, codec: str, stream: BinaryIO, stack: ExitStack) -> BinaryIO:
    import pyarrow as pa

    max_bytes = max(_MAX_UNPACKED_BYTES, _MAX_RATIO * os.fstat(stream.fileno()).st_size)
    try:
        chunks = _xz_chunks(stream) if codec == "xz" else _chunks(pa.CompressedInputStream(stream, codec))
        return _copy_to_tempfile(_bounded(name, chunks, max_bytes), stack)
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise _damaged(name, codec, error) from error


def _xz_chunks(stream: BinaryIO) -> Iterator[bytes]:
    """Unpack every stream of an xz file. `lzma.open` ends in silence at padding, and at a later one that is damaged."""
    decoder = None
    for data in _chunks(stream):
        while data := data if decoder else data.lstrip(b"\0"):
            decoder = decoder or lzma.LZMADecompressor()
            yield decoder.decompress(data, MIB)
            while not (decoder.eof or decoder.needs_input):
                yield decoder.decompress(b"", MIB)
            data = decoder.unused_data
            if decoder.eof:
                decoder = None
    if decoder:
        raise EOFError("it ends inside a stream")


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    return iter(partial(stream.read, MIB), b"")


def _bounded(name: str, chunks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    num_bytes = 0
    for chunk in chunks:
        num_bytes += len(chunk)
        if num_bytes > max_bytes:
            raise BadInput(
                f"{name} unpacks to over {size(max_bytes)}, and over {_MAX_RATIO:,} times its size, which is the "
                "limit. If it is a table, unpack it and give that file."
            )
        yield chunk


def _unzipped(name: str, stream: BinaryIO, stack: ExitStack) -> tuple[BinaryIO, str]:
    """An archive's one file, and its extension."""
    try:
        archive = zipfile.ZipFile(stream)
        members = [member for member in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", member)]
        if len(members) != 1:
            raise BadInput(f"{name} holds {len(members)} files, and not one table. Unpack it, and give the folder.")
        with archive.open(members[0]) as member:
            max_bytes = max(_MAX_UNPACKED_BYTES, _MAX_RATIO * archive.getinfo(members[0]).compress_size)
            chunks = _bounded(name, _chunks(cast(BinaryIO, member)), max_bytes)
            return _copy_to_tempfile(chunks, stack), split_name(members[0])[1]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise _damaged(name, "zip", error) from error


def _damaged(name: str, codec: str, error: Exception) -> BadInput:
    return BadInput(f"{name} is a damaged or unfinished {codec} file ({first_line(error)}). Copy it again.")


def _open_stdin(stack: ExitStack) -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise BadInput("`-` reads the table from stdin, but nothing is piped in. Pipe it, or give its path.")
    return _copy_to_tempfile(_chunks(sys.stdin.buffer), stack)


def _open_path(source: str, stack: ExitStack) -> BinaryIO:
    path = Path(os.path.expanduser(source))
    if path.is_symlink() and not path.exists():
        raise BadInput(
            f"{source} is a link to {os.readlink(path)}, which is not there. Restore it, or remove the link."
        )
    if not path.exists():
        raise BadInput(f"There is no file {source}. {_offer_neighbour(path)}")
    mode = path.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
        what = "a folder" if stat.S_ISDIR(mode) else "a device"
        raise BadInput(f"{source} is {what}, not a table. Give the path of one file.")
    stream = stack.enter_context(path.open("rb"))
    return stream if stream.seekable() else _copy_to_tempfile(_chunks(stream), stack)


def _offer_neighbour(path: Path) -> str:
    """Suggest the closest file name in `path`'s folder."""
    names = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
    return nearest(path.name, names) if names else "Check the path."


def _copy_to_tempfile(chunks: Iterable[bytes], stack: ExitStack) -> BinaryIO:
    """Make a stream seekable, since detection reads a table more than once."""
    try:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.writelines(chunks)
        copy.seek(0)
    except OSError as error:
        if error.errno is None:  # a decompressor's
            raise
        raise GpuplanError(
            f"Cannot copy the table to a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with room, or give the path of a plain file."
        ) from error
    return copy
