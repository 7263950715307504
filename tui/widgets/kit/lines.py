"""Lines of text with a role for each span. They never pass through a markup parser."""

import re
import textwrap
from collections.abc import Iterable

from rich.cells import cell_len, chop_cells, set_cell_size

from gpuplan.tui.plain.render import printable

Span = tuple[str, str]  # text, and its role: a class in app.tcss, or "" for none
Line = tuple[Span, ...]

_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069\u2028\u2029]")
PREVIEW_CHARACTERS = 400


def inert(text: str) -> str:
    return _REORDERING.sub("?", printable(text))


def plain(text: str, role: str = "") -> Line:
    """The start of any text, on one line."""
    return ((inert(" ".join(text[:PREVIEW_CHARACTERS].split())), role),)


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def fitted(line: Line, width: int, right: bool = False) -> Line:
    """Padded or cut to exactly `width` cells."""
    spare = width - width_of(line)
    if spare >= 0:
        return ((" " * spare, ""), *line) if right else (*line, (" " * spare, ""))
    kept, room = [], width - 1
    for text, role in line:
        if room > 0:
            kept.append((set_cell_size(text, room) if cell_len(text) > room else text, role))
        room -= cell_len(text)
    return (*kept, ("…", "faint")) if width > 0 else ()


def joined(parts: Iterable[Line], gap: str = "  ") -> Line:
    return tuple(span for part in parts if part for span in ((gap, ""), *part))[1:]


def ends(left: Line, right: Line, width: int) -> Line:
    return (*fitted(left, width - width_of(right) - 1), (" ", ""), *right)


def wrapped(text: str, width: int, role: str = "", hang: int = 0) -> list[Line]:
    """All of a text. `hang` indents what spills over from a line."""
    width = max(width, hang + 8)
    lines = []
    for paragraph in inert(text.replace("\r\n", "\n").expandtabs(4)).split("\n"):
        for piece in textwrap.wrap(paragraph, width, subsequent_indent=" " * hang, break_on_hyphens=False) or [""]:
            lines += chop_cells(piece, width) if cell_len(piece) > width else [piece]
    return [((line, role),) for line in lines]
