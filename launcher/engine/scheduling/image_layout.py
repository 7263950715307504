"""Where a prompt's images lie among its tokens, and what that does to its positions."""

from collections.abc import Iterator

import numpy as np

from gpuplan.launcher.engine.forward_batch import ImageSpan, Indices
from gpuplan.launcher.request import GenerateRequest

NUM_AXES = 3  # of M-RoPE: time, row and column


class ImageLayout:
    """One prompt's. It covers the answer too, whose tokens follow the prompt's last."""

    def __init__(self, request: GenerateRequest) -> None:
        assert request.images is not None
        self._is_image = np.array(request.prompt) == request.image_token
        self._images = request.images.each
        ends = np.cumsum([image.num_tokens for image in self._images])
        self._positions = np.split(np.flatnonzero(self._is_image), ends[:-1])  # of each image's tokens
        self._shifts = self._grid_shifts() if self._images[0].grid else None

    @property
    def has_grids(self) -> bool:
        return self._shifts is not None

    def spans(self, start: int, end: int, batch_index: int) -> Iterator[ImageSpan]:
        """The image tokens among a chunk of the prompt, which goes into the batch at `batch_index`."""
        for image, positions in zip(self._images, self._positions, strict=True):
            first, stop = np.searchsorted(positions, (start, end))
            if stop > first:
                yield ImageSpan(image, int(first), positions[first:stop] - start + batch_index)

    def block_end(self, end: int) -> int:
        """The first point from `end` on that does not lie between two image tokens."""
        while end < len(self._is_image) and self._is_image[end - 1] and self._is_image[end]:
            end += 1
        return end

    def shifts(self, start: int, end: int) -> Indices:
        """[axes, tokens]: what M-RoPE adds to these positions."""
        assert self._shifts is not None
        return self._shifts.take(np.arange(start, end), axis=1, mode="clip")

    def _grid_shifts(self) -> Indices:
        """An image's tokens share one time, and count its rows and columns from there.

        The text after it goes on from the largest of those. The last column stands for all tokens after the prompt.
        """
        shifts = np.zeros((NUM_AXES, len(self._is_image) + 1), dtype=np.int64)
        for image, positions in zip(self._images, self._positions, strict=True):
            assert image.grid is not None
            in_grid = np.indices((1, *image.grid)).reshape(NUM_AXES, -1)
            shifts[:, positions] += in_grid - np.arange(image.num_tokens)
            shifts[:, positions[-1] + 1 :] += max(image.grid) - image.num_tokens
        return shifts
