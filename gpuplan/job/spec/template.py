"""Prompt text with `{column}` placeholders."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# Braces around anything that reads as JSON are text, so that an example answer needs no escaping.
_PLACEHOLDER = re.compile(r"""\{([^{}"'\n]*[^{}"'\s][^{}"'\n]*)\}""")
# An escaped brace, a placeholder, or a brace that opens or closes a JSON object.
_PIECE = re.compile(rf"""\{{\{{|\}}\}}|{_PLACEHOLDER.pattern}|\{{(?=\s*["'}}])|\}}""")
_DOUBLED = re.compile(r"(?<!\{)\{\{([^{}\n]+)\}\}(?!\})")


def doubled_names(source: str) -> list[str]:
    """The names that a prompt has in double braces, as Jinja would have a column."""
    return [name.strip() for name in _DOUBLED.findall(source)]


@dataclass(frozen=True)
class Template:
    """A parsed prompt: literal texts, with a column between each two."""

    texts: tuple[str, ...]  # one more than `columns`
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, source: str) -> "Template":
        texts = [""]
        columns = []
        position = 0
        json_depth = 0  # inside a JSON object, `}}` is two closing braces and not an escape
        while match := _PIECE.search(source, position):
            texts[-1] += source[position : match.start()]
            position = match.end()
            if match[1]:
                columns.append(match[1].strip())
                texts.append("")
                continue
            brace = match[0][0]
            texts[-1] += brace
            if match[0] == "{":
                json_depth += 1
            elif brace == "}" and json_depth:
                json_depth -= 1
                position = match.start() + 1
        texts[-1] += source[position:]
        return cls(tuple(texts), tuple(columns))

    @classmethod
    def literal(cls, text: str) -> "Template":
        return cls((text,), ())

    @classmethod
    def cell(cls, column: str) -> "Template":
        return cls(("", ""), (column,))

    def __add__(self, other: "Template") -> "Template":
        seam = self.texts[-1] + other.texts[0]
        return Template((*self.texts[:-1], seam, *other.texts[1:]), self.columns + other.columns)

    def render(self, cells: Mapping[str, str]) -> str:
        """Fill in the cells, in one pass, so that braces in a cell are never read as placeholders."""
        filled = (cells[column] + text for column, text in zip(self.columns, self.texts[1:], strict=True))
        return self.texts[0] + "".join(filled)

    def followed_by(self, paragraph: "Template") -> "Template":
        """This template with a paragraph at its end."""
        return Template((*self.texts[:-1], f"{self.texts[-1].rstrip()}\n\n"), self.columns) + paragraph
