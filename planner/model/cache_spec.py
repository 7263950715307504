"""What an unfamiliar model caches, read off a forward pass on the meta device."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

logger = logging.getLogger(__name__)


def traced_cache_widths(model: Any) -> list[tuple[int, int]] | None:
    """For each layer, the elements cached per token and per sequence. None if the model does not run on `meta`.

    It compares the cache after two tokens and after three: what grows is KV, and what stays is recurrent state.
    """
    try:
        after_two = _cached_elements(model, 2)
        after_three = _cached_elements(model, 3)
        widths = []
        for two, three in zip(after_two, after_three, strict=True):
            per_token = three - two
            widths.append((per_token, max(0, two - 2 * per_token)))
    except Exception as error:  # a forward pass may need real values, in any way
        logger.debug("cannot trace the cache of %s, so its config is used: %r", type(model).__name__, error)
        return None
    return widths


def _cached_elements(model: Any, tokens: int) -> list[int]:
    with torch.no_grad():
        output = model(input_ids=torch.zeros((1, tokens), dtype=torch.long, device="meta"), use_cache=True)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    return [sum(tensor.numel() for tensor in _tensors(vars(layer)) if tensor.ndim > 1) for layer in cache.layers]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
