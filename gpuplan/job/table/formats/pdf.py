"""PDFs, a row a page, through pypdfium2."""

import contextlib
import functools
import hashlib
import io
import math
import os
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuplan.errors import BadPrompt, first_line, require
from gpuplan.job.table.table import MAX_CELL_CHARS, FailedRow, Row
from gpuplan.units import GIB, size

COLUMNS = ("file", "page", "text", "image")
PAGE_REFERENCE = re.compile(r"(.+\.pdf)#page=([1-9][0-9]{0,5})", re.IGNORECASE | re.DOTALL)
MAX_FILE_BYTES = GIB
MAX_PAGES = 10_000
DOTS_PER_POINT = 2  # 144 an inch
MAX_PAGE_PIXELS = 4_000_000  # a larger page is drawn smaller
_SAMPLED_CHARS = 100
_PASSWORD_ERRORS = (4, 5)  # PDFium's, for a wrong password and for an unknown scheme


def pages(path: str, name: str) -> Iterator[Row]:
    """A file's rows. A page that cannot be read fails its row, and such a file gets one row, which fails."""
    try:
        with _document(Path(path)) as document:
            for number in range(1, len(document) + 1):
                image = f"{name}#page={number}"
                try:
                    yield name, number, _text(document, number), image
                except BadPrompt as error:
                    yield FailedRow.of((name, number, "", image), str(error))
    except BadPrompt as error:
        yield FailedRow.of((name, None, "", ""), str(error))


def page_image(path: Path, number: int) -> bytes:
    """A page as a PNG file. Raises `BadPrompt`."""
    with _document(path) as document, _page(document, number) as page:
        width, height = page.get_size()
        scale = min(DOTS_PER_POINT, math.sqrt(MAX_PAGE_PIXELS / max(1, width * height)))
        file = io.BytesIO()
        page.render(scale=scale).to_pil().save(file, "PNG", compress_level=1)
        return file.getvalue()


def file_digest(path: Path) -> bytes:
    """Of a file's content. It is read once for all of its pages."""
    status = path.stat()
    if not path.is_file() or status.st_size > MAX_FILE_BYTES:
        raise BadPrompt("it is not a PDF that can be read")
    return _digest(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1024)
def _digest(path: Path, _changed_at: int, _size: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "blake2b").hexdigest()[:32].encode()


def _text(document: Any, number: int) -> str:
    with _page(document, number) as page:
        page.set_rotation(_upright_rotation(page))  # PDFium gives the lines of text that runs downwards in reverse
        with contextlib.closing(page.get_textpage()) as text:
            if text.count_chars() > MAX_CELL_CHARS:
                raise BadPrompt(f"the page has over {MAX_CELL_CHARS:,} characters")
            # PDFium marks a hyphen at a line's end with U+FFFE or U+0002, and leaves the line break out.
            return re.sub("[\ufffe\x02]", "-", text.get_text_range()).replace("\r\n", "\n").strip()


def _upright_rotation(page: Any) -> int:
    """The page's rotation, in degrees, at which most of its characters stand upright."""
    from pypdfium2.raw import FPDFText_GetCharAngle

    with contextlib.closing(page.get_textpage()) as text:
        sample = range(0, text.count_chars(), 1 + text.count_chars() // _SAMPLED_CHARS)
        quarter_turns = [round(FPDFText_GetCharAngle(text, index) / (math.pi / 2)) for index in sample]
    return -90 * statistics.mode(quarter_turns or [0]) % 360


@contextlib.contextmanager
def _page(document: Any, number: int) -> Iterator[Any]:
    import pypdfium2

    if number > len(document):
        raise BadPrompt(f"the PDF has no page {number}")
    try:
        with contextlib.closing(document[number - 1]) as page:
            yield page
    except (pypdfium2.PdfiumError, ValueError) as error:
        raise BadPrompt(f"the page is damaged: {first_line(error)}") from None


@contextlib.contextmanager
def _document(path: Path) -> Iterator[Any]:
    require("pypdfium2", "Reading a PDF")
    import pypdfium2

    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise BadPrompt(f"the PDF is over {size(MAX_FILE_BYTES)}: split it")
        document = pypdfium2.PdfDocument(path)
    except OSError as error:
        raise BadPrompt(f"cannot read the PDF: {error.strerror or 'it is no file'}") from None
    except pypdfium2.PdfiumError as error:
        if error.err_code in _PASSWORD_ERRORS:
            raise BadPrompt("the PDF is encrypted: save a copy with no password") from None
        raise BadPrompt("the PDF is damaged, or is no PDF") from None
    with contextlib.closing(document):
        if len(document) > MAX_PAGES:
            raise BadPrompt(f"the PDF has over {MAX_PAGES:,} pages: split it")
        document.init_forms()  # or what is filled in would not be drawn
        yield document
