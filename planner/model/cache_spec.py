"""What each of a decoder's layers caches, and whether the native engine can keep that."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuplan.planner.model import architectures
from gpuplan.planner.model.architectures import setting
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention, is_latent_attention
from gpuplan.planner.model.hf.meta_memo import MetaMemo
from gpuplan.planner.model.hf.trace import ModelTrace, trace_model
from gpuplan.planner.model.spec import AttentionShape, Layer

logger = logging.getLogger(__name__)

_SCANNING = ("linear_attention", "mamba", "hybrid")
_NO_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe", "recurrent")


@dataclass(frozen=True)
class Caches:
    """The decoder's layers, with their caches but not yet their weights. The rest is as in `ModelShape`."""

    layers: list[Layer]
    native_obstacle: str | None = None
    traced: bool = False
    layers_read_embeddings: bool = False
    layer_results: int = 0


def read_caches(model: Any, layer_names: Sequence[str], native_obstacle: str | None = None) -> Caches:
    """`native_obstacle` is a reason for taking `generate` that the model itself does not show."""
    remote_code = architectures.is_remote_code(model)
    native_obstacle = native_obstacle or architectures.native_obstacle(model.config, remote_code)
    if not native_obstacle:
        if architectures.is_among(model.config, architectures.PLAIN_FAMILIES):
            return Caches(
                _from_config(model, layer_names), layer_results=2 if model.config.model_type == "bloom" else 0
            )
        try:
            return _from_trace(model, layer_names)
        except UnknownAttention as obstacle:
            native_obstacle = str(obstacle)
    return Caches(_as_generate_caches(model, layer_names), native_obstacle)


def _from_config(model: Any, layer_names: Sequence[str]) -> list[Layer]:
    text = architectures.text_config(model.config)
    attention = AttentionShape(*architectures.head_counts(text))
    return [
        Layer(name, kv_width=attention.kv_width, window=architectures.window(text, i), attention=attention)
        for i, name in enumerate(layer_names)
    ]


def _from_trace(model: Any, layer_names: Sequence[str]) -> Caches:
    trace = trace_model(model, layer_names)
    _check_against_config(trace, architectures.text_config(model.config))
    layers = []
    for name, traced in zip(layer_names, trace.layers, strict=True):
        latent_modules = filter(is_latent_attention, model.get_submodule(name).modules())
        layer = Layer(
            name,
            kv_width=traced.attention.kv_width if traced.attention else 0,
            window=traced.window,
            state_width=sum(map(math.prod, traced.states)),
            attention=traced.attention,
            states=tuple(traced.states),
            absorbed_numel=sum(module.kv_b_proj.weight.numel() for module in latent_modules),
        )
        layers.append(layer)
    return Caches(
        layers, traced=True, layers_read_embeddings=trace.layers_read_embeddings, layer_results=trace.layer_results
    )


def _check_against_config(trace: ModelTrace, text: Any) -> None:
    """Refuse a model whose config promises a recurrence or a window that the trace has not seen."""
    kinds = setting(text, "layer_types", "layers_block_type") or ()
    for kind, layer in zip(kinds, trace.layers, strict=False):
        if kind in _SCANNING and not any(len(shape) == 3 for shape in layer.states):
            raise UnknownAttention("its recurrent layers are of a kind that the engine does not know")
    for index, layer in enumerate(trace.layers):
        if layer.attention and not layer.window and architectures.window(text, index):
            raise UnknownAttention("its sliding window is kept by its cache alone, and not by a mask")


def _as_generate_caches(model: Any, layer_names: Sequence[str]) -> list[Layer]:
    text = architectures.text_config(model.config)
    widths = _cache_widths(model, text, len(layer_names))
    return [
        Layer(name, kv_width=kv_width, state_width=state_width, window=architectures.window(text, i))
        for i, (name, (kv_width, state_width)) in enumerate(zip(layer_names, widths, strict=True))
    ]


def _cache_widths(model: Any, text: Any, n_layers: int) -> list[tuple[int, int]]:
    """For each decoder layer, the elements that transformers' own cache holds per token and per sequence."""
    width = architectures.kv_width(text)
    if model.config.is_encoder_decoder:
        return [(width, 0)] * n_layers  # prompt tokens in cross-attention, new ones in self-attention
    widths = _measured_cache_widths(model)
    if widths and len(widths) <= n_layers:
        return widths + [(0, 0)] * (n_layers - len(widths))  # the last layers may share others' caches
    kinds = list(setting(text, "layer_types", "layers_block_type") or ())
    if len(kinds) != n_layers:
        kinds = ["attention" if setting(text, "num_attention_heads") else "mamba"] * n_layers
    state = 2 * text.hidden_size * (setting(text, "state_size", "mamba_d_state", "linear_key_head_dim") or 16)
    return [(0, state) if kind in _NO_ATTENTION else (width, 0) for kind in kinds]


def _measured_cache_widths(model: Any) -> list[tuple[int, int]] | None:
    """`_cache_widths`, read off a forward pass. None if the model does not run on the meta device.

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
    with torch.no_grad(), MetaMemo():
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
