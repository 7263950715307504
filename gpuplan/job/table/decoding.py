"""From bytes to lines of text. All of the file is checked first, as one accent at its end can decide."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from gpuplan.errors import BadInput
from gpuplan.job.table.source import Source
from gpuplan.job.table.table import MAX_LINE_CHARS

_CHUNK_BYTES = 2**18
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")


@dataclass(frozen=True)
class Text:
    name: str
    stream: io.TextIOWrapper
    bom: bool
    is_utf8: bool
    notes: tuple[str, ...]

    def rewind(self) -> None:
        self.stream.seek(0)
        if self.stream.read(1) != "\ufeff":
            self.stream.seek(0)

    def lines(self) -> Iterator[str]:
        """Every line from the first, with its line end."""
        self.rewind()
        readline, number = self.stream.readline, 0
        while line := readline(MAX_LINE_CHARS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARS:
                raise BadInput(
                    f"{self.name}, line {number}: it is longer than the limit of {MAX_LINE_CHARS:,} "
                    "characters. Split it into several rows."
                )
            yield line


def open_text(source: Source, requested: str | None) -> Text:
    marked = next((encoding for bom, encoding in _BOMS if source.head.startswith(bom)), None)
    encoding = _known(requested) if requested else marked or _unmarked_utf16(source.head) or "utf-8"
    if encoding == "utf-8" and not requested:
        _refuse_binary(source)
    bad_line = _first_bad_line(source, encoding)
    if bad_line and not requested and not marked and encoding == "utf-8" and _looks_western(source):
        encoding = "cp1252"
        bad_line = _first_bad_line(source, encoding)
    if bad_line:
        raise BadInput(
            f"{source.name}, line {bad_line}: it is not valid {_label(encoding)} text. Save the file as "
            "UTF-8, or name its encoding with --encoding (such as cp1252, cp1251, shift_jis or gb18030)."
        )
    source.stream.seek(0)
    stream = io.TextIOWrapper(source.stream, encoding, newline="")
    notes = () if requested or encoding == "utf-8" else (f"Read the text as {_label(encoding)}.",)
    return Text(source.name, stream, marked is not None, encoding.startswith("utf-8"), notes)


def _label(encoding: str) -> str:
    return "Windows-1252" if encoding == "cp1252" else encoding.upper().removesuffix("-LE").removesuffix("-BE")


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)  # unlike a look-up, this refuses codecs that are not for text
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise BadInput(
            f"--encoding {encoding} is not a known encoding. Try utf-8, utf-16, cp1252 or latin-1."
        ) from None


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, every other byte of an ASCII character is zero."""
    even, odd, pairs = head[0::2].count(0), head[1::2].count(0), len(head) // 2
    if max(even, odd) > pairs / 2 and min(even, odd) <= pairs / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(source: Source) -> None:
    if len(_CONTROL.findall(source.head.decode("latin-1"))) > max(16, len(source.head) / 20):
        raise BadInput(
            f"{source.name} does not look like text, Parquet or xlsx. Save it as CSV; "
            "or, if it is text, name its encoding with --encoding."
        )


def _chunks(source: Source) -> Iterator[bytes]:
    source.stream.seek(0)
    return iter(lambda: source.stream.read(_CHUNK_BYTES), b"")


def _first_bad_line(source: Source, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    n_chunks = 0
    try:
        for chunk in _chunks(source):
            decoder.decode(chunk)
            n_chunks += 1
        decoder.decode(b"", final=True)
    except UnicodeError:
        return _count_good_lines(source, encoding, n_chunks) + 1
    return None


def _count_good_lines(source: Source, encoding: str, bad_chunk: int) -> int:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    n_lines = 0
    with suppress(UnicodeError):
        for index, chunk in enumerate(_chunks(source)):
            step = 1 if index == bad_chunk else len(chunk)
            for start in range(0, len(chunk), step):
                n_lines += decoder.decode(chunk[start : start + step]).count("\n")
    return n_lines


def _looks_western(source: Source) -> bool:
    """Windows-1252 decodes nearly anything, so rule out damaged UTF-8 and other scripts first.

    Western text has its accents in ones and twos, which only by rare chance spell valid UTF-8.
    """
    n_runs = n_unlikely = 0
    for chunk in _chunks(source):
        runs = [] if chunk.isascii() else _HIGH_RUN.findall(chunk)
        n_runs += len(runs)
        n_unlikely += sum(1 for run in runs if len(run) > 3 or run.decode(errors="ignore"))
    return n_unlikely <= n_runs / 5
