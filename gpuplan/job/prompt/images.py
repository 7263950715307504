"""Finding, reading and decoding a row's images. Nothing is ever fetched from a URL."""

import base64
import contextlib
import hashlib
import io
import json
import re
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.errors import BadPrompt, first_line
from gpuplan.job.table.cells import cell_text, is_media, is_missing
from gpuplan.job.table.formats import pdf
from gpuplan.units import MIB, size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 64 * MIB
MAX_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200  # a processor that scales the shorter side would make billions of pixels of a strip
# Some of Pillow's others run outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO", "PCX", "QOI", "TGA")
Folders = tuple[Path, ...]  # that a path may start from, the likeliest first. With none, no file may be read
_ORIENTATION = 0x0112  # an EXIF tag; from 5 on, the picture is stored on its side
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/\s]{24,}={0,2}")  # PNG, JPEG, WebP or GIF


@dataclass(frozen=True)
class ImageSource:
    """An image as a cell gives it: its file's bytes, a `data:` URL, base64, a path, or `NAME.pdf#page=N`."""

    given: bytes | str
    folders: Folders = ()

    def read(self) -> bytes:
        """The file's bytes, or `BadPrompt`."""
        if isinstance(self.given, bytes):
            return self.given
        if self.given.startswith("data:") or _BARE_BASE64.fullmatch(self.given):
            try:
                return base64.b64decode(self.given.rpartition(",")[2])
            except ValueError:
                raise BadPrompt("an image's `data:` URL is not valid base64") from None
        if not self.folders or re.match(r"\w+://", self.given):
            cure = "download it, and give its path" if self.folders else "send it as a `data:` URL"
            raise BadPrompt(f"the image {self.given[:200]} is not fetched: {cure}")
        try:
            if page := pdf.PAGE_REFERENCE.fullmatch(self.given):
                return pdf.page_image(self._found(page[1]), int(page[2]))
            path = self._found(self.given)
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise BadPrompt(f"the image {self.given[:200]} is not a file")
            _check_bytes(status.st_size)
            return path.read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise BadPrompt(
                f"cannot read the image {self.given[:200]}: {cause}; paths start from the folder of the row's file"
            ) from None

    def identity(self) -> tuple[bytes, int]:
        """A digest of its content, and its pixels. One that cannot be read is known by its name."""
        try:
            if isinstance(self.given, str) and self.folders and (page := pdf.PAGE_REFERENCE.fullmatch(self.given)):
                return pdf.file_digest(self._found(page[1])) + page[2].encode(), pdf.MAX_PAGE_PIXELS // 2
            data = self.read()
        except (BadPrompt, OSError, ValueError, RuntimeError):
            return ascii(self.given).encode(), 0
        width = height = 0
        with contextlib.suppress(BadPrompt), _opened(data) as image:
            width, height = image.size
        return hashlib.blake2b(data, digest_size=16).hexdigest().encode(), width * height

    def _found(self, name: str) -> Path:
        paths = [folder / Path(name).expanduser() for folder in self.folders]
        return next(filter(Path.exists, paths), paths[0])


def image_sources(cell: object, folders: Folders) -> Iterator[ImageSource]:
    """The images in a cell: none, one, or a list of them."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):  # a list or an object, as CSV holds one
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list | tuple):
        yield from (source for item in cell for source in image_sources(item, folders))
    elif isinstance(cell, dict):  # as `datasets` stores one, or as OpenAI's `image_url`
        yield from image_sources(cell.get("bytes") or cell.get("path") or cell.get("url"), folders)
    elif isinstance(cell, bytes):
        yield ImageSource(cell)
    elif not is_missing(cell) and (text := cell_text(cell).strip()):
        yield ImageSource(text, folders)


def with_data_urls(value: object) -> object:
    """A cell with each image's bytes inside it as a `data:` URL, so that it can be written as JSON."""
    if isinstance(value, dict):
        return {key: with_data_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_data_urls, value))
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) and is_media(value) else value


def image_size(data: bytes) -> tuple[int, int]:
    """Its width and height when upright."""
    with _opened(data) as image:
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def checked(data: bytes) -> bytes:
    """Return a file that a worker will be able to decode, or raise `BadPrompt`."""
    with _opened(data) as image:
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
    return data


def decode_image(data: bytes) -> "Image":
    """The picture, upright and in RGB. What is transparent becomes white."""
    from PIL import Image

    with _opened(data) as stored:
        image = _upright(stored)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def as_png(image: object) -> bytes:
    """A PIL image, or an array of pixels, as a file."""
    from PIL import Image

    picture = image if isinstance(image, Image.Image) else Image.fromarray(image)  # type: ignore[arg-type]
    picture = _upright(picture)
    file = io.BytesIO()
    if picture.mode in ("CMYK", "YCbCr"):
        picture = picture.convert("RGB")
    picture.save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()


def _upright(image: "Image") -> "Image":
    """`ImageOps.exif_transpose`, which would raise at a damaged tag that is not the orientation."""
    from PIL.Image import Transpose

    turn = _TURNS.get(_orientation(image))
    return image.transpose(Transpose[turn]) if turn else image


def _orientation(image: "Image") -> int:
    """The EXIF orientation that is yet to be applied. A picture with damaged EXIF counts as upright."""
    if image.format == "TIFF":  # Pillow turns it while loading
        image.load()
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return orientation if orientation in _TURNS else 1


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    _check_bytes(len(data))
    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise BadPrompt(f"the image is over {MAX_ASPECT_RATIO} times as long as it is wide: crop it")
            if image.mode.startswith(("I", "F")):  # converting would clip nearly all of it to white
                raise BadPrompt("the image has more than 8 bits a channel: scale it to 8")
            yield image
    except Image.DecompressionBombError:
        raise BadPrompt(f"the image has over {MAX_PIXELS:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise BadPrompt(f"the image is broken, or in none of the formats {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadPrompt(f"the image is broken: {first_line(error)}") from None


def _check_bytes(n_bytes: int) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise BadPrompt(f"the image's file is over {size(MAX_FILE_BYTES)}: scale it down")
