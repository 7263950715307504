"""Rich `Text` from text that may be a user's. It is never parsed as markup, and holds no control characters."""

import re
import textwrap
from collections.abc import Iterable

from rich.cells import chop_cells
from rich.text import Text

from gpuplan.tui.plain.render import printable

MAX_LINE_CHARACTERS = 400
_BIDI_AND_SEPARATORS = re.compile("[\u202a-\u202e\u2066-\u2069\u2028\u2029]")


def sanitized(text: str) -> str:
    """Replace with `?` whatever could steer the terminal, or reorder or break a line. Newlines stay."""
    return _BIDI_AND_SEPARATORS.sub("?", printable(text))


def line(text: str, style: str = "") -> Text:
    """The start of a text, on one line."""
    return Text(sanitized(" ".join(text[:MAX_LINE_CHARACTERS].split())), style)


def paragraphs(text: str, style: str = "") -> Text:
    """All of a text, with its line breaks."""
    return Text(sanitized(text.replace("\r\n", "\n").expandtabs(4)), style)


def wrapped(text: str, width: int, style: str = "", hang: int = 0) -> list[Text]:
    """All of a text, as lines. `hang` indents what spills over from a line."""
    width = max(width, hang + 8)
    lines = []
    for paragraph in paragraphs(text).plain.split("\n"):
        pieces = textwrap.wrap(paragraph, width, subsequent_indent=" " * hang, break_on_hyphens=False)
        if not pieces:
            lines.append("")
        for piece in pieces:
            lines += chop_cells(piece, width)  # textwrap counts characters, and some take two cells
    return [Text(piece, style) for piece in lines]


def fitted(text: Text, width: int, right: bool = False) -> Text:
    """A copy that is padded or cut to exactly `width` cells."""
    if width <= 0:
        return Text()
    padding = width - text.cell_len
    if padding >= 0:
        return Text.assemble(" " * padding, text) if right else Text.assemble(text, " " * padding)
    text = text.copy()
    text.truncate(width, overflow="ellipsis")
    return text


def joined(parts: Iterable[Text], gap: str = "  ") -> Text:
    """The parts that are not empty, with a gap between them."""
    return Text(gap).join(part for part in parts if part)


def spread(left: Text, right: Text, width: int) -> Text:
    """One part at each end of a line. The left is cut if they do not both fit."""
    return Text.assemble(fitted(left, width - right.cell_len - 1), " ", right)


def badge(words: str, style: str) -> Text:
    return Text(f" {words} ", f"{style} bold reverse")
