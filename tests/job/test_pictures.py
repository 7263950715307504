"""Image files, as transformers' `load_image` reads them."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from gpuplan.job.prompt.images import ImageSource, as_png, checked, decode_image, image_size
from gpuplan.job.prompt.inputs import TaskInputs
from gpuplan.job.spec.task import Task
from tests.job.table.reading import read, save

WIDE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))


def saved(format, **options):
    WIDE.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "JPEG2000", "TGA"])
def test_a_picture_is_upright_in_every_format(format, orientation):
    if format not in Image.registered_extensions().values():
        pytest.skip(f"this Pillow has no {format}")
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(format, exif=exif)
    expected = load_image(Image.open(io.BytesIO(data)))
    assert image_size(checked(data)) == expected.size
    assert np.array_equal(decode_image(data), expected)
    assert np.array_equal(decode_image(as_png(Image.open(io.BytesIO(data)))), expected)


def test_damaged_exif_and_bare_base64_are_read():
    data = saved("WEBP", exif=b"Exif\0\0not a header")
    assert image_size(data) == decode_image(data).size == WIDE.size
    assert ImageSource(base64.b64encode(data).decode()).read() == data


@pytest.mark.parametrize("has_top_shard", [True, False])
def test_each_shard_has_the_pictures_beside_it(has_top_shard, tmp_path):
    (tmp_path / "extra").mkdir()
    for name in ("0.png", "1.png", "extra/0.png"):
        save(tmp_path / name, name)
    save(tmp_path / "extra/metadata.csv", "file\n0.png\n1.png\n")
    if has_top_shard:
        save(tmp_path / "metadata.csv", "file\n0.png\n")
    inputs = TaskInputs(Task(prompt="?", images="file"), ["file"], [], tmp_path)
    first, second, *rest = (inputs.of(row).images[0] for row in read(tmp_path, ["file"]).rows)
    assert [image.read() for image in (first, *rest)] == [b"extra/0.png", *[b"0.png"] * has_top_shard]
    assert second.identity()[0].startswith(b"'1.png") == has_top_shard  # there it would be another shard's
