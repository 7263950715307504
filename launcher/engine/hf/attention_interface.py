"""Where transformers' attention modules call into the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from gpuplan.launcher.engine.attention.base import AttentionParams

NAME = "gpuplan"
# The layer's index, its query, key and value as [tokens, heads, size], and how it weighs them.
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]

# Not every model hands keyword arguments down to its attention, so this carries the step instead.
# It is set only for the length of one forward call, on the calling thread.
_attend: ContextVar[Attend] = ContextVar("attend")
# Handed down by the model for other implementations' sake, and of no effect on attention.
_IGNORED_ARGUMENTS = frozenset({"position_ids", "use_cache", "cache_position", "return_dict", "logits_to_keep"})


class UnknownAttention(Exception):
    """The model asks for something that the engine does not do, so it must run through `generate`."""


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Within this context, the model's attention layers call `attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attend with the current step's backend: from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return _attend.get()(layer, query, key, value, params)[None].to(value.dtype)


def _interface(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    others["attention_mask"] = attention_mask
    if others.pop("is_causal", None) is False or not getattr(module, "is_causal", True):
        raise UnknownAttention("its attention is not causal")
    for name, given in others.items():
        if name not in _IGNORED_ARGUMENTS and (isinstance(given, Tensor) or given):
            raise UnknownAttention(f"its attention takes `{name}`, which the engine does not know")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    params = AttentionParams(scale, window=sliding_window, softcap=softcap, sinks=s_aux)
    return attend(module.layer_idx, query, key, value, params), None


AttentionInterface.register(NAME, _interface)
