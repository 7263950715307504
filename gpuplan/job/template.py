"""Prompt text with `{column}` places in it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# Braces around anything that reads as JSON are text, so that an example answer needs no escaping.
_PLACE = re.compile(r"""\{([^{}"'\n]*[^{}"'\s][^{}"'\n]*)\}""")
_PIECE = re.compile(rf"""\{{\{{|\}}\}}|{_PLACE.pattern}|\{{(?=\s*["'}}])|\}}""")


@dataclass(frozen=True)
class Template:
    texts: tuple[str, ...]  # around the columns, so one more than they
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, source: str) -> "Template":
        texts, columns = [""], []
        at = depth = 0  # of JSON objects, inside which `}}` is two closing braces
        while match := _PIECE.search(source, at):
            texts[-1] += source[at : match.start()]
            at = match.end()
            if match[1]:
                columns.append(match[1].strip())
                texts.append("")
                continue
            texts[-1] += match[0][0]
            if match[0] == "{":
                depth += 1
            elif match[0][0] == "}" and depth:
                depth, at = depth - 1, match.start() + 1
        texts[-1] += source[at:]
        return cls(tuple(texts), tuple(columns))

    def render(self, cells: Mapping[str, str]) -> str:
        """In one pass, so braces in a cell are never read as places."""
        filled = (cells[column] + text for column, text in zip(self.columns, self.texts[1:], strict=True))
        return self.texts[0] + "".join(filled)

    def followed_by(self, paragraph: str) -> "Template":
        return Template((*self.texts[:-1], f"{self.texts[-1].rstrip()}\n\n{paragraph}"), self.columns)
