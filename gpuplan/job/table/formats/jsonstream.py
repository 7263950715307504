"""Streaming the items of a JSON array, or a run of JSON values, in constant memory."""

import json
import re
from collections.abc import Iterator

from gpuplan.errors import BadInput, first_line
from gpuplan.job.table.decoding import TextFile
from gpuplan.job.table.table import MAX_LINE_CHARS, MAX_NESTING

_CHUNK_CHARS = 2**16
# Commas between rows carry no meaning, so a missing or spare one is no error.
_GAP = re.compile(r"[\s,\ufeff]*")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build an object, refusing a repeated key, of which `json` would silently keep the last."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = iter(mapping)
        repeated = next(key for key, _ in pairs if key != next(keys, None))
        raise ValueError(f"the key `{repeated}` is given twice")
    return mapping


# Not strict: a raw tab inside a string has only one meaning.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


class JsonStream:
    """Feeds a file to the `json` module's `raw_decode` through a sliding buffer.

    `json.load` would hold a whole array, and `json.loads` on each line would refuse objects that span lines.
    """

    def __init__(self, text: TextFile) -> None:
        text.rewind()
        self._text = text
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # the file's line at that position
        self.is_array = self._peek() == "["

    def values(self) -> Iterator[tuple[int, object]]:
        """Yield the number of the line that each value starts on, and the value."""
        if self.is_array:
            self._position += 1
        while self._peek() not in ("", "]"):
            yield self._line, self._decode()
        if self.is_array:
            if not self._peek():
                raise self._error("the file ends before its list is closed with ]")
            self._position += 1
        if self._peek():
            raise self._error("text follows the end of the list; each row must be a JSON object")

    def _peek(self) -> str:
        """Skip to the next value and return its first character, or nothing at the end of the file."""
        while True:
            gap = _GAP.match(self._buffer, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _decode(self) -> object:
        """Decode the next value, reading on until the buffer holds all of it."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                if not (self._may_be_cut(error) and self._read_more()):
                    where = "" if line == self._line else f" on line {line}"
                    raise self._error(f"it is not valid JSON ({error.msg.removesuffix(' at')}{where})") from None
            except RecursionError:
                raise self._error(f"it nests deeper than {MAX_NESTING} levels") from None
            except ValueError as error:
                raise self._error(first_line(error)) from None
            else:
                self._advance(end)
                return value

    def _may_be_cut(self, error: json.JSONDecodeError) -> bool:
        """Whether the error may come from the buffer ending, rather than from the file."""
        return error.msg.startswith("Unterminated") or len(self._buffer) - error.pos <= len("\\ud83d\\ude00")

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what has been decoded and extend the buffer. Return False at the end of the file."""
        rest = self._buffer[self._position :]
        if len(rest) > MAX_LINE_CHARS:
            raise BadInput(
                f"{self._text.name}, line {self._line}: one JSON value is longer than the limit of "
                f"{MAX_LINE_CHARS:,} characters. Save the table as JSON Lines, an object a row."
            )
        # Doubling keeps the repeated attempts at one long value linear in its length.
        more = self._text.stream.read(min(max(_CHUNK_CHARS, len(rest)), MAX_LINE_CHARS + 1 - len(rest)))
        self._buffer = rest + more
        self._position = 0
        return bool(more)

    def _error(self, cause: str) -> BadInput:
        return BadInput(f"{self._text.name}, line {self._line}: {cause}. Mend or remove that row.")
