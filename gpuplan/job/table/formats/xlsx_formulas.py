"""Finding a sheet's formulas that were saved with no value, which openpyxl reads as empty cells."""

import re
from collections.abc import Iterator
from typing import BinaryIO

_CHUNK_BYTES = 2**20
# A formula whose result is empty text has the type `str`, and is not one of these.
_UNSAVED = re.compile(
    rb'<c (?![^>]*t="str")[^>]*?\br="([A-Z]+)(\d+)"[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def unsaved_formulas(sheet_xml: BinaryIO) -> Iterator[tuple[str, int]]:
    """Each such cell's column letters and row number. The XML is searched, which is much quicker than parsing it."""
    rest = b""
    while chunk := sheet_xml.read(_CHUNK_BYTES):
        cells, end, rest = (rest + chunk).rpartition(b"</c>")
        for match in _UNSAVED.finditer(cells + end):
            yield match[1].decode(), int(match[2])
