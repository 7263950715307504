"""The shape of a model that reads images or sound. Such models are too unlike for a formula, so one pass is traced."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from gpuplan.errors import BadInput, first_line
from gpuplan.planner.model.architectures import is_remote_code
from gpuplan.planner.model.encoder import refuse_adapter
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import stored_tensors
from gpuplan.planner.model.hf.meta_model import read_config, stored_dtype, unquantized
from gpuplan.planner.model.hf.pass_costs import pass_costs
from gpuplan.planner.model.layers import layer_names
from gpuplan.planner.model.quantization.config import read_quantization_config
from gpuplan.planner.model.spec import AUTO_CLASSES, SPEECH_OUTPUTS, Layer, Media, ModelShape, Output
from gpuplan.planner.model.weight_inventory import WeightInventory

WINDOW_SECONDS = 30
TOKENS_A_SECOND = 50
PIXELS_A_TOKEN = 16 * 16
SAMPLE_IMAGE_SIZE = (640, 480)


def media_architecture(checkpoint: Checkpoint, output: Output) -> tuple[Any, Any]:
    """The config, and the model on the meta device."""
    config = read_config(checkpoint)
    auto_class = getattr(transformers, AUTO_CLASSES[output])
    try:
        with torch.device("meta"):
            model = auto_class.from_config(unquantized(config), trust_remote_code=checkpoint.trust_remote_code)
    except Exception as error:  # any model's constructor
        raise BadInput(f"cannot build {checkpoint.name}: {first_line(error)}") from None
    return config, model.eval()


def load_preprocessor(checkpoint: Checkpoint, output: Output) -> Any:
    """The model's own image processor, or its feature extractor for sound."""
    auto_class = "AutoFeatureExtractor" if output in SPEECH_OUTPUTS else "AutoImageProcessor"
    return _preprocessor(auto_class, checkpoint.folder, checkpoint.trust_remote_code)


@functools.lru_cache(maxsize=4)
def _preprocessor(auto_class: str, folder: Path, trust_remote_code: bool) -> Any:
    try:
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each class fails in its own way
        cure = " Run: pip install torchvision" if "torchvision" in str(error).lower() else ""
        raise BadInput(f"cannot load the preprocessor in {folder}: {first_line(error)}{cure}") from None


def image_encoder(model: Any, output: Output) -> Any:
    """What takes the image processor's tensors."""
    return model.get_image_features if output == "image_text" else model


def read_media_shape(checkpoint: Checkpoint, output: Output) -> ModelShape:
    """Measure it, without reading its weights."""
    refuse_adapter(checkpoint)
    config, model = media_architecture(checkpoint, output)
    packing = read_quantization_config(checkpoint, config, model)
    stored = list(stored_tensors(checkpoint, remote=packing is not None))
    media, flops = _traced(checkpoint, model, output)
    inventory = WeightInventory(checkpoint, model, "", {}, packing, stored)
    names = layer_names(model, getattr(model, "vision_model", model))
    active_parameters = flops // (2 * media.tokens * len(names))  # as if each token met so many
    return ModelShape(
        name=checkpoint.name,
        layers=tuple(Layer(name, inventory.take(name), active_parameters) for name in names),
        front={"": ()},
        embedding="",
        head_name="",
        head=(),
        tied=False,
        rest=inventory.take(""),
        hidden_size=1,
        heads=1,
        kv_heads=1,
        head_dim=1,
        vocab_size=0,
        context_tokens=media.tokens,
        stored_dtype=stored_dtype(config, stored),
        stored_quantization=packing.quantization if packing else None,
        native_obstacle="it reads images or sound",
        remote_code=is_remote_code(model),
        output=output,
        media=media,
    )


def _traced(checkpoint: Checkpoint, model: Any, output: Output) -> tuple[Media, int]:
    """One image's or window's size, and its FLOPs."""
    from PIL import Image

    preprocessor = load_preprocessor(checkpoint, output)
    if output in SPEECH_OUTPUTS:
        silence = np.zeros(WINDOW_SECONDS * preprocessor.sampling_rate, dtype=np.float32)
        made = preprocessor(silence, sampling_rate=preprocessor.sampling_rate, return_tensors="pt")
        inputs = {model.main_input_name: made[model.main_input_name]}
        forward = model.get_encoder() if output == "whisper" else model
        tokens = WINDOW_SECONDS * TOKENS_A_SECOND
    else:
        inputs = dict(preprocessor(Image.new("RGB", SAMPLE_IMAGE_SIZE), return_tensors="pt"))
        forward = image_encoder(model, output)
        tokens = max(1, inputs["pixel_values"].numel() // (3 * PIXELS_A_TOKEN))
    try:
        elements, flops = pass_costs(forward, inputs)
    except Exception as error:  # its forward pass depends on values
        raise BadInput(
            f"cannot plan {checkpoint.name}: its forward pass cannot be traced ({first_line(error)})."
        ) from None
    if output == "whisper":
        config = model.config
        cache = 2 * config.decoder_layers * (config.max_source_positions + config.max_target_positions)
        decoding = (cache + config.max_source_positions) * config.d_model + 4 * config.vocab_size
        elements = max(elements, decoding + inputs["input_features"].numel())
    return Media(tokens, elements), flops
