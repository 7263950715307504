"""What an unfamiliar model caches, read off a forward pass on the meta device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def traced_cache_widths(model: Any) -> list[tuple[int, int]] | None:
    """For each layer, the numbers cached a token and a sequence. None if it does not run there."""
    with contextlib.suppress(Exception):  # a forward pass may need real values, in any way
        short, long = _cached_numbers(model, 2), _cached_numbers(model, 3)
        return [(more - fewer, max(0, fewer - 2 * (more - fewer))) for fewer, more in zip(short, long, strict=True)]
    return None


def _cached_numbers(model: Any, tokens: int) -> list[int]:
    with torch.no_grad():
        output = model(input_ids=torch.zeros((1, tokens), dtype=torch.long, device="meta"), use_cache=True)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    return [sum(tensor.numel() for tensor in _tensors(vars(layer)) if tensor.ndim > 1) for layer in cache.layers]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
