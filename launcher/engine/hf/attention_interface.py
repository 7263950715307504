"""Where transformers' attention modules call into the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from gpuplan.launcher.engine.attention.base import AttentionParams, Expansion
from gpuplan.planner.model.hf.attention_arguments import refuse_unknown_arguments

NAME = "gpuplan"
# Takes a layer's query, key and value as [tokens, heads, size], and how it weighs them.
Attend = Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]

# Not every model hands keyword arguments down to its attention, so this carries the step instead.
# It is set only for the length of one forward call, on the calling thread.
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Within this context, the model's attention layers call `attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def is_engine_step() -> bool:
    """False in a model's plain forward, with which a proof compares the engine."""
    return _attend.get(None) is not None


def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attend with the current step's backend: from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return _attend.get()(query, key, value, params)[None].to(value.dtype)


class LatentAttention:
    """MLA over its compressed cache. It takes the place of one module's `expand_kv`."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.own_expand_kv = module.expand_kv
        # By calling it, this gets the matrix even if that is quantized, offloaded or has an adapter.
        matrix = module.kv_b_proj(torch.eye(module.kv_lora_rank, dtype=dtype, device=device))
        by_head = matrix.unflatten(1, (-1, module.qk_nope_head_dim + module.v_head_dim))
        self.expansion = Expansion(by_head, module.qk_nope_head_dim)

    def __call__(self, latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
        """Pass both on as they are, where the module expects keys and values."""
        return (latent, rotary_key) if is_engine_step() else self.own_expand_kv(latent, rotary_key)

    def attend(self, query: Tensor, latent: Tensor, rotary_key: Tensor, params: AttentionParams) -> Tensor:
        key = torch.cat((latent, rotary_key), dim=-1)
        return attend(query, key, key, replace(params, expansion=self.expansion))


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
    refuse_unknown_arguments(module, others)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    params = AttentionParams(scale, window=sliding_window, softcap=softcap, sinks=s_aux)
    latent_attention = vars(module).get("expand_kv")
    if isinstance(latent_attention, LatentAttention):
        return latent_attention.attend(query, key, value, params), None
    return attend(query, key, value, params), None


AttentionInterface.register(NAME, _interface)
