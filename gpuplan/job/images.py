"""Finding, reading and decoding a row's images. Nothing is ever fetched from a URL."""

import base64
import contextlib
import hashlib
import io
import json
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.errors import BadPrompt, first_line
from gpuplan.job.table.cells import cell_text, is_media, is_missing
from gpuplan.units import MIB, size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 64 * MIB
MAX_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # some of Pillow's others run outside programs
_ORIENTATION = 0x0112  # an EXIF tag; from 5 on, the picture is stored on its side


@dataclass(frozen=True)
class ImageSource:
    """An image as a cell gives it: its file's bytes, a `data:` URL or a path."""

    given: bytes | str
    folder: Path | None = None  # that a path starts from; None if no file may be read

    def read(self) -> bytes:
        """The file's bytes, or `BadPrompt`."""
        if isinstance(self.given, bytes):
            return self.given
        if self.given.startswith("data:"):
            try:
                return base64.b64decode(self.given.partition(",")[2])
            except ValueError:
                raise BadPrompt("an image's `data:` URL is not valid base64") from None
        if self.folder is None or re.match(r"\w+://", self.given):
            cure = "send it as a `data:` URL" if self.folder is None else "download it, and give its path"
            raise BadPrompt(f"the image {self.given[:200]} is not fetched: {cure}")
        try:
            path = self.folder / Path(self.given).expanduser()
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise BadPrompt(f"the image {self.given[:200]} is not a file")
            _check_bytes(status.st_size)
            return path.read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise BadPrompt(
                f"cannot read the image {self.given[:200]}: {cause}; paths start from the table's folder"
            ) from None

    def identity(self) -> tuple[bytes, int]:
        """A digest of its content, and its pixels. One that cannot be read is known by its name."""
        try:
            data = self.read()
        except BadPrompt:
            return ascii(self.given).encode(), 0
        width = height = 0
        with contextlib.suppress(BadPrompt):
            width, height = image_size(data)
        return hashlib.blake2b(data, digest_size=16).hexdigest().encode(), width * height


def image_sources(cell: object, folder: Path | None) -> Iterator[ImageSource]:
    """The images in a cell: none, one, or a list of them."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):  # a list or an object, as CSV holds one
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list | tuple):
        yield from (source for item in cell for source in image_sources(item, folder))
    elif isinstance(cell, dict):  # as `datasets` stores one, or as OpenAI's `image_url`
        yield from image_sources(cell.get("bytes") or cell.get("path") or cell.get("url"), folder)
    elif isinstance(cell, bytes):
        yield ImageSource(cell)
    elif not is_missing(cell) and (text := cell_text(cell).strip()):
        yield ImageSource(text, folder)


def with_data_urls(value: object) -> object:
    """A cell with each image's bytes inside it as a `data:` URL, so that it can be written as JSON."""
    if isinstance(value, dict):
        return {key: with_data_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_data_urls, value))
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) and is_media(value) else value


def image_size(data: bytes) -> tuple[int, int]:
    """Its width and height when upright, from its header."""
    with _opened(data) as image:
        is_on_its_side = image.format != "PNG" and image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else image.size


def checked(data: bytes) -> bytes:
    """Return a file that a worker will be able to decode, or raise `BadPrompt`."""
    with _opened(data) as image:
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
    return data


def decode_image(data: bytes) -> "Image":
    """The picture, upright and in RGB. What is transparent becomes white."""
    from PIL import Image, ImageOps

    with _opened(data) as stored:
        image = stored if stored.format == "PNG" else ImageOps.exif_transpose(stored)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def as_png(image: object) -> bytes:
    """A PIL image, or an array of pixels, as a file."""
    from PIL import Image, ImageOps

    picture = image if isinstance(image, Image.Image) else Image.fromarray(image)  # type: ignore[arg-type]
    picture = ImageOps.exif_transpose(picture)
    file = io.BytesIO()
    (picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr") else picture).save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    _check_bytes(len(data))
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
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
