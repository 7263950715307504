"""A table's bytes as lines of text. The whole file is validated before its first row is read."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpuplan.encoding import detect_encoding, encoding_label
from gpuplan.errors import BadInput
from gpuplan.job.table.source import Source
from gpuplan.job.table.table import MAX_LINE_CHARS

_CHUNK_BYTES = 2**18
_FENCE = re.compile(r"(`{3,}|~{3,})\w*\s*")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")


@dataclass(frozen=True, kw_only=True)
class TextFile:
    """A decoded table that can be read from its start any number of times, by one reader at a time."""

    name: str
    stream: io.TextIOWrapper
    is_plain_utf8: bool  # UTF-8 with no byte-order mark
    notes: tuple[str, ...]

    def rewind(self) -> None:
        """Go to the first character after the byte-order mark, if there is one."""
        self.stream.seek(0)
        if self.stream.read(1) != "\ufeff":
            self.stream.seek(0)

    def lines(self) -> Iterator[str]:
        """Yield every line from the first, with its line end. A Markdown fence round them all is blank lines."""
        lines = self._lines()
        first = next(lines, "")
        if not (fence := _FENCE.fullmatch(first)):
            yield from itertools.chain(filter(None, [first]), lines)
            return
        yield "\n"
        held: list[str] = []  # what may be the closing fence, and the blank lines after it
        for line in lines:
            if line.strip():
                yield from held
                held = []
            if held or line.strip() == fence[1]:
                held.append(line)
            else:
                yield line

    def _lines(self) -> Iterator[str]:
        self.rewind()
        number = 0
        while line := self.stream.readline(MAX_LINE_CHARS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARS:
                raise BadInput(
                    f"{self.name}, line {number}: it is longer than the limit of {MAX_LINE_CHARS:,} "
                    "characters. Split it into several rows."
                )
            yield line


def open_text(source: Source, requested_encoding: str | None) -> TextFile:
    """Decode `source` as `--encoding` asks, or else as detected, with a note unless that is UTF-8."""
    notes: tuple[str, ...] = ()
    if requested_encoding:
        encoding = _codec_name(requested_encoding)
    else:
        encoding = detect_encoding(source.stream)
        if not encoding.startswith(("utf-16", "utf-32")):
            _refuse_binary(source)
        if encoding != "utf-8":
            notes = (f"Read the text as {encoding_label(encoding)}; --encoding picks another.",)
    _validate(source, encoding)
    source.stream.seek(0)
    return TextFile(
        name=source.name,
        stream=io.TextIOWrapper(source.stream, encoding, newline=""),
        is_plain_utf8=encoding.startswith("utf-8") and not source.head.startswith(codecs.BOM_UTF8),
        notes=notes,
    )


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # unlike a look-up, this refuses codecs that are not for text
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise BadInput(
            f"--encoding {encoding} is not a known encoding. Try utf-8, utf-16, cp1252 or latin-1."
        ) from None


def _refuse_binary(source: Source) -> None:
    """Refuse a file that is full of control bytes. Such a file, a tar archive for one, may be valid UTF-8."""
    if len(_CONTROL_BYTE.findall(source.head)) > max(16, len(source.head) / 20):
        raise BadInput(
            f"{source.name} does not look like text, Parquet or xlsx. Save it as CSV; "
            "or, if it is text, name its encoding with --encoding."
        )


def _validate(source: Source, encoding: str) -> None:
    """Decode the whole file, and name the first line that is not valid in `encoding`."""
    decoder = codecs.getincrementaldecoder(encoding)()
    num_valid_bytes = 0
    source.stream.seek(0)
    try:
        while chunk := source.stream.read(_CHUNK_BYTES):
            decoder.decode(chunk)
            num_valid_bytes += len(chunk)
        decoder.decode(b"", final=True)
    except UnicodeError:
        raise BadInput(
            f"{source.name}, line {_invalid_line(source, encoding, num_valid_bytes)}: it is not valid "
            f"{encoding_label(encoding)} text. Save the file as UTF-8, or name its encoding with --encoding "
            "(such as cp1252, cp1251, shift_jis or gb18030)."
        ) from None


def _invalid_line(source: Source, encoding: str, num_valid_bytes: int) -> int:
    """Count lines up to the first invalid byte: by chunks through the part known to be valid, then by bytes."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    source.stream.seek(0)
    while chunk := source.stream.read(_CHUNK_BYTES if source.stream.tell() < num_valid_bytes else 1):
        try:
            line += decoder.decode(chunk).count("\n")
        except UnicodeError:
            break
    return line
