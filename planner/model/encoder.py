"""The shape of a model that reads a whole text at once: a classifier, a reranker or an embedding model."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from gpuplan.errors import BadInput, first_line
from gpuplan.planner.model import architectures
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import stored_tensors
from gpuplan.planner.model.files.sentence_modules import Dense, SentenceModules, read_sentence_modules
from gpuplan.planner.model.hf.meta_model import read_config, stored_dtype, unquantized, uses_sdpa
from gpuplan.planner.model.layers import language_model, layer_names, with_weights
from gpuplan.planner.model.quantization.config import read_quantization_config
from gpuplan.planner.model.spec import AUTO_CLASSES, Layer, ModelShape, Output, Weight
from gpuplan.planner.model.weight_inventory import WeightInventory


def encoder_architecture(checkpoint: Checkpoint, output: Output, n_layers: int | None = None) -> tuple[Any, Any]:
    """The config, and the model on the meta device: with its classification head, or with none.

    `n_layers` cuts it after that many layers.
    """
    config = read_config(checkpoint)
    classifies = output in ("labels", "token_labels")
    if n_layers is not None:
        if config.is_encoder_decoder or n_layers > getattr(config, "num_hidden_layers", 0):
            raise BadInput(
                f"{checkpoint.name} is not an encoder with {n_layers} layers or more. Check `bertscore_layer`."
            )
        config.num_hidden_layers = n_layers
    architectures.text_config(config).use_cache = False
    auto_class = getattr(transformers, AUTO_CLASSES[output])
    if config.is_encoder_decoder and not classifies:
        auto_class = transformers.AutoModelForTextEncoding  # the encoder alone
    try:
        with torch.device("meta"):
            model = auto_class.from_config(unquantized(config), trust_remote_code=checkpoint.trust_remote_code)
    except Exception as error:  # any model's constructor
        role = "a classifier" if classifies else "an encoder"
        raise BadInput(f"cannot build {checkpoint.name} as {role}: {first_line(error)}") from None
    return config, model.eval()


def read_encoder_shape(checkpoint: Checkpoint, output: Output, n_layers: int | None = None) -> ModelShape:
    """Measure it, without reading its weights. It keeps no cache, and computes no logits over a vocabulary."""
    refuse_adapter(checkpoint)
    config, model = encoder_architecture(checkpoint, output, n_layers)
    text = architectures.text_config(config)
    packing = read_quantization_config(checkpoint, config, model)
    stored = list(stored_tensors(checkpoint, remote=packing is not None))
    inventory = WeightInventory(checkpoint, model, "", {}, packing, stored)
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    front = {embedding: inventory.take(embedding)}
    names = layer_names(model, language_model(model) or model)
    layers = [_measured(name, model, text, inventory) for name in names]
    modules = SentenceModules(modes=()) if output != "hidden_states" or n_layers else read_sentence_modules(checkpoint)
    last_layers = modules.last_layers
    context_tokens = _context_tokens(model, text)
    if context_tokens and architectures.setting(text, "rope_parameters"):  # no table of positions bounds it
        context_tokens = max(context_tokens, modules.max_tokens or 0)
    heads, kv_heads, head_dim = architectures.head_counts(text)
    return ModelShape(
        name=checkpoint.name,
        layers=tuple(layers),
        front=front,
        embedding=embedding,
        head_name="",
        head=(),
        tied=False,
        rest=(*inventory.take(""), *(Weight(layer.numel) for layer in last_layers if isinstance(layer, Dense))),
        hidden_size=text.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=0,
        context_tokens=context_tokens,
        scaled_rope=architectures.scaled_rope(text),
        stored_dtype=stored_dtype(config, stored),
        stored_quantization=packing.quantization if packing else None,
        native_obstacle="it reads whole texts, and generates none",
        explicit_scores=not uses_sdpa(model),
        remote_code=architectures.is_remote_code(model),
        output=output,
        cut_layers=n_layers,
    )


def refuse_adapter(checkpoint: Checkpoint) -> None:
    if checkpoint.adapter:
        raise BadInput(
            f"an adapter can be applied only to a model that generates or scores. Merge {checkpoint.adapter.name} "
            "into its base with peft's `merge_and_unload`, and give the result as `model`."
        )


def _measured(name: str, model: Any, text: Any, inventory: WeightInventory) -> Layer:
    layer = with_weights(Layer(name), model, text, inventory)
    matrices = [(key, p.shape) for key, p in model.get_submodule(name).named_parameters() if p.ndim == 2]
    widest = max((side for _, shape in matrices for side in shape), default=0)
    is_plain_mlp = sum(widest in shape for _, shape in matrices) == 2  # it holds its input to the activation, and that
    return replace(layer, mlp_width=2 * widest) if is_plain_mlp else layer


def _context_tokens(model: Any, text: Any) -> int | None:
    positions = architectures.context_tokens(text)
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return positions - padding - 1 if positions and padding is not None else positions  # RoBERTa's start after it
