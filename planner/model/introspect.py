"""Measure a model's shape from its config, its safetensors headers and the meta device."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gpuplan.errors import BadInput, GpuplanError, first_line
from gpuplan.planner.model import architectures
from gpuplan.planner.model.architectures import setting
from gpuplan.planner.model.cache_spec import read_caches
from gpuplan.planner.model.experts import is_routed_experts
from gpuplan.planner.model.files.adapter import (
    adapter_weights,
    check_adapter,
    needs_peft_forward,
    num_virtual_tokens,
    resize_vocabulary,
    trained_vocab_size,
    with_virtual_tokens,
)
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import StoredTensor, stored_tensors
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.hf.meta_model import build_meta_model, read_config, stored_dtype, uses_sdpa
from gpuplan.planner.model.hf.tied_head import untie_if_stored_apart
from gpuplan.planner.model.hf.tp_plan import UNSPLIT, read_tp_plan
from gpuplan.planner.model.layers import language_model, layer_names, with_weights
from gpuplan.planner.model.quantization.config import read_quantization_config
from gpuplan.planner.model.spec import Layer, ModelShape, Tower
from gpuplan.planner.model.weight_inventory import WeightInventory

logger = logging.getLogger(__name__)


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
    encoder, decoder = _layer_names(model)
    embedding_module = model.get_input_embeddings()
    head_module = model.get_output_embeddings()
    embedding = names[embedding_module]
    head = names.get(head_module, "")
    tied = head_module is not None and head_module.weight is embedding_module.weight
    tp_plan = UNSPLIT
    towers = _towers(model, [*encoder, *decoder, head])
    caches = read_caches(model, decoder, needs_peft_forward(adapter))
    if not caches.native_obstacle and not packing and not adapter:
        tp_plan = read_tp_plan(model, caches.layers, head, embedding, tied)

    inventory = WeightInventory(checkpoint, model, head, tp_plan.styles, packing, stored)
    front = {name: inventory.take(name) for name in (embedding, *towers)}
    unweighed = [*(Layer(name) for name in encoder), *(with_virtual_tokens(layer, adapter) for layer in caches.layers)]
    layers = [with_weights(layer, model, text, inventory) for layer in unweighed]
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
        stored_dtype=stored_dtype(config, stored),
        stored_quantization=packing.quantization if packing else None,
        encoder_decoder=bool(config.is_encoder_decoder),
        native_obstacle=caches.native_obstacle,
        explicit_scores=bool(config.is_encoder_decoder or not uses_sdpa(model)),
        splits=tp_plan.styles,
        split_divisor=tp_plan.divisor,
        splits_heads=tp_plan.splits_heads,
        traced=caches.traced,
        needs_proof=not caches.native_obstacle and not _is_tested(config),
        layers_read_embeddings=caches.layers_read_embeddings,
        experts=max((len(module.down_proj) for module in model.modules() if is_routed_experts(module)), default=0),
        has_adapter=adapter is not None,
        remote_code=architectures.is_remote_code(model),
        layer_results=caches.layer_results,
        tower=_vision_tower(config, model, towers),
        scaled_rope=architectures.scaled_rope(text),
    )


def _is_tested(config: Any) -> bool:
    return internals.is_tested_version() and architectures.is_among(config, architectures.TESTED_FAMILIES)


def _layer_names(model: Any) -> tuple[list[str], list[str]]:
    """The module names of the encoder's layers, if there is one, and of the decoder's."""
    if model.config.is_encoder_decoder:
        return layer_names(model, model.get_encoder()), layer_names(model, model.get_decoder())
    return [], layer_names(model, language_model(model) or model)


def _towers(model: Any, text_modules: list[str]) -> list[str]:
    """The names of vision and audio modules, which are loaded although a text prompt never reaches them."""
    if language_model(model) is None:
        return []
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    children = (prefix + name for name, _ in model.base_model.named_children())
    return [child for child in children if not any(f"{n}.".startswith(f"{child}.") for n in text_modules)]


def _vision_tower(config: Any, model: Any, towers: list[str]) -> Tower | None:
    vision = getattr(config, "vision_config", None)
    image_token = setting(config, "image_token_id", "image_token_index")
    if vision is None or image_token is None or config.is_encoder_decoder:
        return None
    parameters = [p for name in towers if "audio" not in name for p in model.get_submodule(name).parameters()]
    hidden_size = setting(vision, "embed_dim", "hidden_size") or 1024
    patch_size = architectures.max_over_layers(setting(vision, "patch_size") or 14)
    is_gated = any("gate" in name for tower in towers for name, _ in model.get_submodule(tower).named_parameters())
    mlp_width = (3 if is_gated else 2) * (setting(vision, "intermediate_size") or 4 * hidden_size)
    return Tower(
        image_token=image_token,
        patch_values=3 * patch_size**2 * (setting(vision, "temporal_patch_size") or 1),
        width=mlp_width + 4 * hidden_size,
        active_parameters=sum(parameter.numel() for parameter in parameters),
        is_spliced=config.model_type in architectures.SPLICED_IMAGE_FAMILIES,
        has_grids=config.model_type in architectures.GRID_IMAGE_FAMILIES,
        deep_layers=len(setting(vision, "deepstack_visual_indexes") or ()) if "qwen3_vl" in config.model_type else 0,
        block_tokens=config.mm_tokens_per_image if config.model_type == "gemma3" else 0,
    )


def _with_stored_bytes(layers: list[Layer], stored: Iterable[StoredTensor]) -> list[Layer]:
    """Give each layer its size in the checkpoint. Quantized formats differ in detail, so headers beat a formula."""
    by_list: dict[str, Counter[int]] = {}
    for tensor in stored:
        if match := re.match(r"(.*?)\.(\d+)\.", tensor.name):
            by_list.setdefault(match[1], Counter())[int(match[2])] += tensor.n_bytes
    sizes = max(by_list.values(), key=Counter.total, default=Counter())
    return [replace(layer, stored_bytes=sizes.get(i)) for i, layer in enumerate(layers)]
