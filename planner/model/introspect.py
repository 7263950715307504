"""Measure a model's shape from its config, its safetensors headers and the meta device."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import torch

from gpuplan.errors import BadInput, GpuplanError, first_line
from gpuplan.planner.model import architectures
from gpuplan.planner.model.adapter import (
    adapter_weights,
    check_adapter,
    needs_peft_forward,
    num_virtual_tokens,
    resize_vocabulary,
    trained_vocab_size,
    with_virtual_tokens,
)
from gpuplan.planner.model.architectures import setting
from gpuplan.planner.model.cache_spec import read_caches
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.experts import is_routed_experts
from gpuplan.planner.model.meta_model import build_meta_model, read_config, uses_sdpa
from gpuplan.planner.model.quantization_config import read_quantization_config
from gpuplan.planner.model.safetensors_index import StoredTensor, stored_tensors
from gpuplan.planner.model.spec import ITEMSIZE, DType, Layer, ModelShape
from gpuplan.planner.model.tied_head import untie_if_stored_apart
from gpuplan.planner.model.tp_plan import UNSPLIT, read_tp_plan
from gpuplan.planner.model.weight_inventory import WeightInventory

logger = logging.getLogger(__name__)

_STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def read_shape(checkpoint: Checkpoint) -> ModelShape:
    """Measure a text generator, without reading or allocating its weights."""
    try:
        return _read_shape(checkpoint)
    except GpuplanError:
        raise
    except Exception as error:  # transformers has hundreds of families, and some are like no other
        logger.debug("cannot measure %s", checkpoint.name, exc_info=True)
        raise BadInput(
            f"cannot plan {checkpoint.name}: its architecture is not one that gpuplan can measure "
            f"({type(error).__name__}: {first_line(error)})."
        ) from None


def _read_shape(checkpoint: Checkpoint) -> ModelShape:
    adapter = checkpoint.adapter
    if adapter:
        check_adapter(adapter)
    config = read_config(checkpoint)
    text = architectures.text_config(config)
    model = build_meta_model(checkpoint, config)
    vocab_size = trained_vocab_size(adapter, model)
    if vocab_size != len(model.get_input_embeddings().weight):
        resize_vocabulary(model, vocab_size)
    packing = read_quantization_config(checkpoint, config, model)
    stored = list(stored_tensors(checkpoint, remote=packing is not None))
    untie_if_stored_apart(model, checkpoint)

    names = {module: name for name, module in model.named_modules()}
    encoder, decoder = _layer_names(checkpoint, model, names)
    embedding_module = model.get_input_embeddings()
    head_module = model.get_output_embeddings()
    embedding = names[embedding_module]
    head = names.get(head_module, "")
    tied = head_module is not None and head_module.weight is embedding_module.weight
    tp_plan = UNSPLIT
    towers = _towers(model, [*encoder, *decoder, head])
    caches = read_caches(model, decoder, needs_peft_forward(adapter))
    if not caches.untuned_because and not packing and not adapter:
        tp_plan = read_tp_plan(model, caches.layers, head, embedding, tied)

    inventory = WeightInventory(checkpoint, model, head, tp_plan.styles, packing, stored)
    front = {name: inventory.take(name) for name in (embedding, *towers)}
    unweighed = [*(Layer(name) for name in encoder), *(with_virtual_tokens(layer, adapter) for layer in caches.layers)]
    layers = [_with_weights(layer, model, text, inventory) for layer in unweighed]
    if packing and packing.quantization.loader != "gpuplan" and not encoder:
        layers = _with_stored_bytes(layers, stored)
    heads, kv_heads, head_dim = architectures.head_counts(text)
    context_tokens = architectures.context_tokens(text)
    return ModelShape(
        name=checkpoint.name,
        layers=tuple(layers),
        front=front,
        embedding=embedding,
        head_name=head,
        head=inventory.take(head) if head else (),
        tied=tied,
        rest=(*inventory.take(""), *adapter_weights(adapter, vocab_size)),
        hidden_size=text.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=vocab_size,
        context_tokens=context_tokens and context_tokens - num_virtual_tokens(adapter),
        stored_dtype=_stored_dtype(config, text, stored),
        stored_quantization=packing.quantization if packing else None,
        encoder_decoder=bool(config.is_encoder_decoder),
        untuned_because=caches.untuned_because,
        explicit_scores=bool(config.is_encoder_decoder or not uses_sdpa(model)),
        splits=tp_plan.styles,
        split_divisor=tp_plan.divisor,
        splits_heads=tp_plan.splits_heads,
        traced=caches.traced,
        needs_proof=caches.traced and not architectures.is_among(config, architectures.TESTED_FAMILIES),
        layers_read_embeddings=caches.layers_read_embeddings,
        experts=max((len(module.down_proj) for module in model.modules() if is_routed_experts(module)), default=0),
        has_adapter=adapter is not None,
        layer_results=caches.layer_results,
    )


def _layer_names(checkpoint: Checkpoint, model: Any, names: dict[torch.nn.Module, str]) -> tuple[list[str], list[str]]:
    """The module names of the encoder's layers, if there is one, and of the decoder's."""

    def largest_list(root: torch.nn.Module) -> list[str]:
        lists = [module for module in root.modules() if isinstance(module, torch.nn.ModuleList) and len(module)]
        if not lists:
            raise BadInput(f"{checkpoint.name} has no list of layers to plan with.")
        largest = max(lists, key=lambda module: sum(p.numel() for p in module.parameters()))
        return [f"{names[largest]}.{i}" for i in range(len(largest))]

    if model.config.is_encoder_decoder:
        return largest_list(model.get_encoder()), largest_list(model.get_decoder())
    return [], largest_list(getattr(model.base_model, "language_model", model))


def _towers(model: Any, text_modules: list[str]) -> list[str]:
    """The names of vision and audio modules, which are loaded although a text prompt never reaches them."""
    if not hasattr(model.base_model, "language_model"):
        return []
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    children = (prefix + name for name, _ in model.base_model.named_children())
    return [child for child in children if not any(f"{n}.".startswith(f"{child}.") for n in text_modules)]


def _with_weights(layer: Layer, model: Any, text: Any, inventory: WeightInventory) -> Layer:
    """Add a layer's weights, its active parameters, and the width of its activations."""
    module = model.get_submodule(layer.name)
    weights = inventory.take(layer.name)
    matrices = [p.shape for p in module.parameters() if p.ndim == 2]
    experts = [p.shape for key, p in module.named_parameters() if p.ndim == 3 and "expert" in key]
    active = sum(p.numel() for p in module.parameters())
    # A gated MLP holds its gate, its up-projection and their product. A fused one is twice as wide,
    # and holds the activation and the product beside it.
    sides = {side for matrix in matrices for side in matrix} or {text.hidden_size}
    fused = max(sides) // 2 in sides - {text.hidden_size}
    mlp_width = (2 if fused else 3) * max(sides)
    if experts:
        top_k = architectures.max_over_layers(setting(text, "num_experts_per_tok", "moe_topk", "top_k_experts") or 1)
        active -= sum(shape.numel() // shape[0] * (shape[0] - top_k) for shape in experts)
        inner = min(shape.numel() // shape[0] for shape in experts) // text.hidden_size
        mlp_width = max(mlp_width, top_k * (4 * inner + 4 * text.hidden_size))
    return replace(layer, weights=weights, active_parameters=active, mlp_width=max(mlp_width, _mixer_width(layer)))


def _mixer_width(layer: Layer) -> int:
    """The 16-bit elements that a token takes in MLA or a recurrent layer, which may be wider than the MLP."""
    width = 0
    if layer.attention and layer.attention.latent_dim:  # the query, absorbed and then joined, and the result
        width += 4 * layer.attention.heads * layer.attention.head_dim
    for shape in layer.states:
        if len(shape) == 2:  # a convolution's inputs, and two float32 buffers
            width += 6 * shape[1]
        else:  # a scan's gate and result, and their float32 norm
            width += 6 * shape[0] * shape[2]
    return width


def _with_stored_bytes(layers: list[Layer], stored: Iterable[StoredTensor]) -> list[Layer]:
    """Give each layer its size in the checkpoint. Quantized formats differ in detail, so headers beat a formula."""
    by_list: dict[str, Counter[int]] = {}
    for tensor in stored:
        if match := re.match(r"(.*?)\.(\d+)\.", tensor.name):
            by_list.setdefault(match[1], Counter())[int(match[2])] += tensor.n_bytes
    sizes = max(by_list.values(), key=Counter.total, default=Counter())
    return [replace(layer, stored_bytes=sizes.get(i)) for i, layer in enumerate(layers)]


def _stored_dtype(config: Any, text: Any, stored: Iterable[StoredTensor]) -> DType | None:
    """The dtype of most of the stored bytes or, with no headers, the one that the config states."""
    sizes: Counter[str] = Counter()
    for tensor in stored:
        if tensor.dtype in _STORED_DTYPES:
            sizes[_STORED_DTYPES[tensor.dtype]] += tensor.n_bytes
    stated = str(setting(config, "dtype") or setting(text, "dtype")).removeprefix("torch.")
    name = sizes.most_common(1)[0][0] if sizes else stated
    return cast(DType, name) if name in ITEMSIZE else None
