"""Detecting a text table's delimiter and header line from its first lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from gpuplan.errors import BadInput
from gpuplan.job.table.decoding import TextFile
from gpuplan.job.table.header import SAMPLE_ROWS, find_header, num_filled
from gpuplan.job.table.records import NO_DELIMITER, Dialect, split_records
from gpuplan.job.table.table import MAX_CELL_CHARS, EmptyFile, ReadOptions

DELIMITER_NAMES = {",": "comma", "\t": "tab", ";": "semicolon", "|": "pipe"}

_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)
_SAMPLE_CHARS = MAX_CELL_CHARS // 16


@dataclass(frozen=True, kw_only=True)
class Detection:
    """How the first lines of a file read with one delimiter."""

    dialect: Dialect
    header_line: int
    header: list[str]
    matches: int  # wanted names in the header
    fit: float  # the share of sampled rows that are as wide as the header
    has_titles: bool
    short_line: int | None  # the first sampled row that is narrower than the header
    line_end: str


def detect_dialect(text: TextFile, options: ReadOptions, wanted: Sequence[str]) -> Detection:
    """Try each possible delimiter on the first lines, and return the reading that ranks best."""
    declared = _SEP_LINE.fullmatch(next(text.lines(), ""))
    given = declared[1] if declared else None
    if options.delimiter is not None:
        given = _parse_delimiter(options.delimiter)
    first_line = options.header_row or (2 if declared else 1)
    sample = _sample(text, first_line)
    candidates = [
        detection
        for delimiter in ([given] if given else DELIMITER_NAMES)
        if (detection := _try_delimiter(text.name, sample, first_line, delimiter, options, wanted))
    ]
    if not candidates and options.header_row:
        raise BadInput(f"{text.name} has no header on line {first_line}. Check --header-row.")
    if not candidates:
        is_blank = not any(line.strip('"\t\r\n ') for line in text.lines())
        error = EmptyFile if is_blank else BadInput
        raise error(f"{text.name} is empty, or starts with {SAMPLE_ROWS} blank lines. Check the file.")
    best = max(candidates, key=_rank)
    if len(best.header) == 1 and options.delimiter is None:
        return replace(
            best,
            dialect=Dialect(NO_DELIMITER, quoted=best.dialect.quoted),
            fit=min(candidate.fit for candidate in candidates),
        )
    return best


def _rank(detection: Detection) -> tuple[float, ...]:
    """Prefer more wanted names, then several columns, then even rows, then no titles, then more columns."""
    width = len(detection.header)
    return detection.matches, width > 1, detection.fit, not detection.has_titles, width


def _parse_delimiter(flag: str) -> str:
    by_name = {name: mark for mark, name in DELIMITER_NAMES.items()} | {"\\t": "\t", "space": " "}
    delimiter = by_name.get(flag.lower(), flag)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise BadInput(f"--delimiter `{flag}` cannot separate cells. Give one character, such as ';', or `tab`.")
    return delimiter


def _sample(text: TextFile, first_line: int) -> list[str]:
    """The lines to detect from: at most `SAMPLE_ROWS` of them, and `_SAMPLE_CHARS` in all."""
    sample = []
    room = _SAMPLE_CHARS
    for line in islice(text.lines(), first_line - 1, first_line - 1 + SAMPLE_ROWS):
        sample.append(line[:room])
        room -= len(line)
        if room <= 0:
            break
    return sample


def _try_delimiter(
    name: str, sample: list[str], first_line: int, delimiter: str, options: ReadOptions, wanted: Sequence[str]
) -> Detection | None:
    """Read `sample` with `delimiter`. None if it has no header."""
    dialect = Dialect(delimiter, quoted=options.quoting != "none")
    records = list(split_records(name, sample, dialect, first_line, strict=False))
    rows = [cells for _, cells in records]
    # Spaces before a quote hide it, and so the name inside it.
    names = [[cell.strip(' "') for cell in row] for row in rows]
    found = find_header(names[:1] if options.header_row else names, wanted)
    if found is None:
        return None
    line, header = records[found.index]
    below = [row for row in rows[found.index + 1 :] if num_filled(row)]
    whole = records[found.index + 1 : -1]  # the sample may end inside its last record
    return Detection(
        dialect=replace(dialect, spaced=_is_spaced(header, below)),
        header_line=line,
        header=header,
        matches=found.matches,
        fit=sum(len(row) == len(header) for row in below) / len(below) if below else 1.0,
        has_titles=any(map(num_filled, rows[: found.index])),
        short_line=next((number for number, row in whole if len(row) < len(header) and num_filled(row)), None),
        line_end="\r\n" if sample[line - first_line].endswith("\r\n") else "\n",
    )


def _is_spaced(header: list[str], below: list[list[str]]) -> bool:
    """Whether the file is typed as `a, b, c`. In the rows, quotes may upset all but the first split."""
    second_cells = [row[1] for row in below if len(row) > 1 and row[1]]
    spaced_rows = sum(cell.startswith(" ") for cell in second_cells)
    spaced_header = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return spaced_header and spaced_rows > len(second_cells) / 2
