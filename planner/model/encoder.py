"""The shape of a text encoder such as BERTScore's, cut off after the layer that is wanted."""

from typing import Any

import torch
import transformers

from gpuplan.errors import BadInput, first_line
from gpuplan.planner.model.architectures import head_counts
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.meta_model import read_config, uses_sdpa
from gpuplan.planner.model.spec import Layer, ModelShape, Weight


def encoder_config(checkpoint: Checkpoint, n_layers: int) -> Any:
    """The encoder's config, cut to its first `n_layers` layers."""
    config = read_config(checkpoint)
    if config.is_encoder_decoder or n_layers > getattr(config, "num_hidden_layers", 0):
        raise BadInput(f"{checkpoint.name} is not an encoder with {n_layers} layers or more. Check `bertscore_layer`.")
    config.num_hidden_layers = n_layers
    return config


def encoder_meta_model(checkpoint: Checkpoint, config: Any) -> Any:
    try:
        with torch.device("meta"):
            return transformers.AutoModel.from_config(config)
    except Exception as error:  # any model's constructor
        raise BadInput(f"cannot build {checkpoint.name} as an encoder: {first_line(error)}") from None


def read_encoder_shape(checkpoint: Checkpoint, n_layers: int) -> ModelShape:
    """Measure an encoder. It is never split, so all but its embedding is counted as `n_layers` equal layers."""
    config = encoder_config(checkpoint, n_layers)
    model = encoder_meta_model(checkpoint, config)
    embedding = model.get_input_embeddings().weight
    layer_numel = (sum(p.numel() for p in model.parameters()) - embedding.numel()) // n_layers
    widest = max(module.out_features for module in model.modules() if isinstance(module, torch.nn.Linear))
    heads, _, head_dim = head_counts(config)
    padding = getattr(getattr(model, "embeddings", None), "padding_idx", None)  # RoBERTa's positions start after it
    positions = getattr(config, "max_position_embeddings", None)
    if positions and padding is not None:
        positions -= padding + 1
    return ModelShape(
        name=checkpoint.name,
        layers=tuple(Layer(str(i), (Weight(layer_numel),), layer_numel, 2 * widest) for i in range(n_layers)),
        front={"embedding": (Weight(embedding.numel()),)},
        embedding="embedding",
        head_name="",
        head=(),
        tied=False,
        rest=(),
        hidden_size=config.hidden_size,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        vocab_size=0,  # it computes no logits
        context_tokens=positions,
        stored_dtype="float32",
        untuned_because="it is an encoder",
        explicit_scores=not uses_sdpa(model),
        encoder_only=True,
    )
