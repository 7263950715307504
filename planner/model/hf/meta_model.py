"""A model's config and class, and the model itself on the meta device, where it takes no memory."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

import torch
import transformers

from gpuplan.errors import BadInput, first_line
from gpuplan.planner.model.architectures import setting, text_config
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import StoredTensor
from gpuplan.planner.model.spec import ITEMSIZE, DType

_STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_NOT_GENERATIVE = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForCTC", "BertModel")


def read_config(checkpoint: Checkpoint) -> Any:
    """The checkpoint's transformers config. Raises BadInput if its type is unknown or it is not valid."""
    raw = checkpoint.json("config.json")
    if not checkpoint.trust_remote_code and raw.get("model_type") not in transformers.CONFIG_MAPPING:
        cure = (
            "It brings its own code: read that, then set `trust_remote_code: true`."
            if "auto_map" in raw
            else "Check `model_type` in its config.json, or upgrade transformers."
        )
        kind = raw.get("model_type")
        raise BadInput(f"transformers {transformers.__version__} does not know {checkpoint.name} ({kind}). {cure}")
    try:
        return transformers.AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code
        )
    except Exception as error:  # configs validate themselves, with errors of their own
        raise BadInput(f"the config.json of {checkpoint.name} is not valid: {first_line(error)}") from None


def unquantized(config: Any) -> Any:
    """A copy of the config that does not mention quantization."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def build_meta_model(checkpoint: Checkpoint, config: Any) -> Any:
    """The text generator on the meta device, unquantized. Raises BadInput for any other kind of model."""
    config = unquantized(config)
    if any(name.endswith(_NOT_GENERATIVE) for name in config.architectures or ()):
        cure = (
            "`kind: classify` runs its head"
            if "ForSequence" in config.architectures[0]
            else "`kind: embed` pools its hidden states"
        )
        raise BadInput(f"{checkpoint.name} is a {config.architectures[0]}, which does not generate text; {cure}.")
    try:
        with torch.device("meta"):
            return (
                _auto_class(config)
                .from_config(config, trust_remote_code=checkpoint.trust_remote_code, dtype=torch.bfloat16)
                .eval()
            )
    except Exception as error:  # any model's constructor
        raise BadInput(f"cannot build {checkpoint.name} as a text generator: {first_line(error)}") from None


def float32_modules(model: Any, dtype: str) -> list[str]:
    """Names of the modules that transformers keeps in float32 under this dtype. It has no public way to ask."""
    names = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == "float16":
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    return names


def stored_dtype(config: Any, stored: Iterable[StoredTensor]) -> DType | None:
    """The dtype of most of the stored bytes or, with no headers, the one that the config states."""
    sizes: Counter[str] = Counter()
    for tensor in stored:
        if tensor.dtype in _STORED_DTYPES:
            sizes[_STORED_DTYPES[tensor.dtype]] += tensor.n_bytes
    stated = str(setting(config, "dtype") or setting(text_config(config), "dtype")).removeprefix("torch.")
    name = sizes.most_common(1)[0][0] if sizes else stated
    return cast(DType, name) if name in ITEMSIZE else None


def uses_sdpa(model: Any) -> bool:
    """True if the model's attention runs in a fused kernel. Where that cannot be told, the plan counts the scores."""
    return bool(getattr(model, "_supports_sdpa", False))


def _auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
