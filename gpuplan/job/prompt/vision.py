"""A vision-language model's own processor, which says how many tokens an image takes and prepares its pixels."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput, BadPrompt, first_line
from gpuplan.job.prompt.images import image_size

MAX_SIZES = 4096  # whose token counts are remembered


@dataclass(frozen=True)
class PromptImage:
    """One image, as the native engine takes it: by itself, whatever prompt it is in."""

    file: bytes = field(repr=False)
    arguments: Mapping[str, Any] = field(hash=False)
    digest: bytes  # equal for images of equal content that are prepared alike
    num_tokens: int
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, for a model with M-RoPE


@dataclass(frozen=True)
class PromptImages:
    """A prompt's images, with what a worker needs to run the processor on them."""

    files: tuple[bytes, ...] = field(repr=False)
    text: str  # the prompt, before the processor expands its placeholders
    arguments: Mapping[str, Any] = field(hash=False)  # the job's `image_args`
    pixel_values: int = 0  # how many numbers the processor makes of them
    input_bytes: int = 0  # of all that it makes
    each: tuple[PromptImage, ...] = ()  # where the native engine takes the model's images

    def token_keys(self) -> Iterator[int]:
        """For each image token, a negative number that stands for its image's content."""
        for image in self.each:
            yield from repeat(_key(image.digest), image.num_tokens)
        if not self.each:
            yield from repeat(_key(_digest(b"".join(self.files), self.arguments)))


def _digest(file: bytes, arguments: Mapping[str, Any]) -> bytes:
    return hashlib.sha256(ascii(arguments).encode() + file).digest()


def _key(digest: bytes) -> int:
    return -1 - int.from_bytes(digest[:7])


def load_image_processor(folder: Path, trust_remote_code: bool) -> Any:
    """Load the processor in `folder`, or raise `BadInput`."""
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each processor class fails in its own way
        cure = " Run: pip install torchvision" if "torchvision" in str(error).lower() else ""
        raise BadInput(f"cannot load the image processor in {folder}: {first_line(error)}{cure}") from None
    if not getattr(processor, "image_processor", None):
        raise BadInput(f"{folder} has no image processor. Save the model's processor beside it.")
    return processor


def process(
    processor: Any, texts: list[str], pictures: list[list[Any]], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's inputs for a batch of prompts, as tensors. Raises `BadPrompt`."""
    options = {"add_special_tokens": False, "padding": len(texts) > 1, "return_tensors": "pt", **arguments}
    try:
        return dict(processor(text=texts, images=pictures, **options))
    except (ValueError, TypeError, KeyError, IndexError, ZeroDivisionError) as error:
        raise BadPrompt(f"the model's processor refuses the image: {first_line(error)}") from None


def process_alone(processor: Any, picture: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The model's inputs for a prompt that is one image and no text."""
    return process(processor, [str(processor.image_token)], [[picture]], arguments)


class ImageTokenizer:
    """Tokenizes prompts with images, in the supervisor. It reads only their sizes, which decide their tokens."""

    def __init__(self, processor: Any, spliced_token: int | None) -> None:
        """`spliced_token` is the image token, if the native engine takes the model's images."""
        self._processor = processor
        self._spliced_token = spliced_token
        self._image_processor = processor.image_processor
        processor.image_processor = _BySize(processor.image_processor)

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Refuse `image_args` that the processor would ignore."""
        known = self._image_processor.valid_kwargs.__annotations__
        if unknown := arguments.keys() - known.keys():
            raise BadInput(f"`image_args`: the model's processor takes no `{min(unknown)}`, only {', '.join(known)}.")

    def encode(self, text: str, files: Sequence[bytes], arguments: Mapping[str, Any]) -> tuple[list[int], PromptImages]:
        """The prompt's tokens, with each placeholder expanded. Raises `BadPrompt`."""
        from PIL import Image

        fields = [Image.new("1", image_size(file)) for file in files]
        inputs = process(self._processor, [text], [fields], arguments)
        sizes = {name: value for name, value in inputs.items() if hasattr(value, "nbytes")}
        pixel_values = sizes["pixel_values"].numel() if "pixel_values" in sizes else 0
        input_bytes = sum(tensor.nbytes for tensor in sizes.values())
        each = []
        for file, picture in zip(files, fields, strict=True) if self._spliced_token is not None else ():
            own_inputs = inputs if len(files) == 1 else process_alone(self._processor, picture, arguments)
            each.append(self._spliced(file, own_inputs, arguments))
        images = PromptImages(tuple(files), text, arguments, pixel_values, input_bytes, tuple(each))
        return inputs["input_ids"][0].tolist(), images

    def _spliced(self, file: bytes, inputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> PromptImage:
        """`inputs` are those of a prompt with no other image."""
        num_tokens = int((inputs["input_ids"] == self._spliced_token).sum())
        grid = None
        if "image_grid_thw" in inputs:
            _, rows, columns = inputs["image_grid_thw"][0].tolist()
            patches_a_side = math.isqrt(rows * columns // num_tokens)  # of a token
            grid = (rows // patches_a_side, columns // patches_a_side)
        return PromptImage(file, arguments, _digest(file, arguments), num_tokens, grid)


class _BySize:
    """Stands in for an image processor, and runs it once for each size of image. The pixels it returns are void."""

    def __init__(self, image_processor: Any) -> None:
        self._image_processor = image_processor
        self._outputs: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image_processor, name)

    def __call__(self, images: Any, **options: Any) -> Any:
        key = repr((_each(images, lambda image: image.size), options))
        if key not in self._outputs:
            if len(self._outputs) >= MAX_SIZES:
                self._outputs.clear()
            outputs = self._image_processor(_each(images, lambda image: image.convert("RGB")), **options)
            for name in [name for name in outputs if name.startswith("pixel") and hasattr(outputs[name], "expand")]:
                outputs[name] = outputs[name].new_zeros(()).expand(outputs[name].shape)  # which takes no memory
            self._outputs[key] = outputs
        outputs = self._outputs[key]
        return type(outputs)(dict(outputs))  # a processor takes entries out of it


def _each(images: Any, function: Any) -> Any:
    return [_each(image, function) for image in images] if isinstance(images, list | tuple) else function(images)
