"""Opening a table: which format it is in, and which reader gets it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gpuplan.errors import BadInput
from gpuplan.job.table.decoding import TextFile, open_text
from gpuplan.job.table.files import JSON
from gpuplan.job.table.formats.delimited import read_delimited
from gpuplan.job.table.formats.jsonrows import read_json
from gpuplan.job.table.source import Source, open_source, read_errors
from gpuplan.job.table.table import EmptyFile, ReadOptions, Row, Table, check_width

_MAX_HEADER_ROW = 1_000_000
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_TAG = re.compile(r"\s*(<|MIME-Version:)")
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|!--|html|head|meta|style|body|table)\b", re.IGNORECASE)
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as plain .xlsx or .csv",
    b"%PDF-": "a PDF. Give it a name that ends in .pdf, and each page is a row",
    b"SQLite format 3\0": "an SQLite database. Export its table as CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@contextmanager
def open_table(source: str, options: ReadOptions, wanted: Sequence[str]) -> Iterator[Table]:
    """Open a path, or stdin for `-`. The names in `wanted` help to find the header and the delimiter."""
    if options.header_row is not None and not 1 <= options.header_row <= _MAX_HEADER_ROW:
        raise BadInput(f"--header-row must be from 1 to {_MAX_HEADER_ROW:,}, not {options.header_row}.")
    with ExitStack() as stack:
        opened = open_source(source, stack)
        with read_errors(opened.name):
            table = _read(opened, options, tuple(dict.fromkeys(wanted)))
        check_width(opened.name, len(table.columns))
        yield replace(table, rows=_with_read_errors(opened.name, _without_repeated_headers(table)))


def _read(source: Source, options: ReadOptions, wanted: Sequence[str]) -> Table:
    """Pick the reader, by content before extension, since files get renamed and stdin has no name."""
    extension = source.extension
    if not source.head:
        raise EmptyFile(f"{source.name} is empty. Check the file, or the command that made it.")
    for magic, what in _UNREADABLE.items():
        if source.head.startswith(magic):
            raise BadInput(f"{source.name} is {what}.")
    if source.head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in source.head[:257]:
        raise BadInput(f"{source.name} is a tar archive. Unpack it, and give the table or its folder.")
    if source.head.startswith(b"PK\x03\x04"):
        from gpuplan.job.table.formats.xlsx_reader import read_xlsx

        return read_xlsx(source, options, wanted)
    # 0x15 opens the first page or the footer; it tells Parquet from a column called PAR1.
    if source.head.startswith(b"PAR1\x15") or extension in (".parquet", ".pq"):
        from gpuplan.job.table.formats.parquet import read_parquet

        return read_parquet(source)
    if source.head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")) or extension in (".arrow", ".feather"):
        from gpuplan.job.table.formats.parquet import read_arrow

        return read_arrow(source)
    if extension in (".xlsx", ".xlsm"):
        raise BadInput(f"{source.name} is not an xlsx workbook. If it is text, rename it to end in .csv.")
    text = open_text(source, options.encoding)
    text.rewind()
    markup = _TAG if extension in (".xls", ".html", ".htm", ".xml") else _MARKUP
    if extension != ".txt" and markup.match(text.stream.read(4096)):  # a .txt file's lines may be snippets of it
        raise BadInput(f"{source.name} is HTML or XML. Open it in a spreadsheet, and save it as .xlsx or .csv.")
    if _is_json(text, extension):
        return read_json(text, extension, wanted)
    return read_delimited(text, extension, options, wanted)


def _is_json(text: TextFile, extension: str) -> bool:
    if extension in JSON:
        return True
    text.rewind()
    return extension != ".txt" and bool(_JSON_START.match(text.stream.read(4096)))


def _without_repeated_headers(table: Table) -> Iterator[Row]:
    """Skip the headers that joining files with `cat` leaves among the rows. In one column, that may be a real row."""
    first, *others = table.columns or ("",)
    rest = tuple(others)
    is_found = False
    for number, row in enumerate(table.rows, 1):
        if row[1:] == rest and row and isinstance(row[0], str) and row[0].strip('\ufeff"') == first:
            is_skipped = bool(rest)
            if not is_found:
                fate = "Such rows are skipped." if is_skipped else "It is kept; remove it if it is not data."
                table.warnings.append(f"Row {number} repeats the header. {fate}")
            is_found = True
            if is_skipped:
                continue
        yield row


def _with_read_errors(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    with read_errors(name):
        yield from rows
