"""Put a PEFT adapter into a loaded model, or into one pipeline stage of it."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import peft
import torch
from torch import Tensor

from gpuplan.errors import BadInput
from gpuplan.launcher.engine.hf.sharding import absent_modules
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.planner.model.files.adapter import needs_peft_forward
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import ModelShape

PREFIX = "base_model.model."  # of the model's own names, inside peft's wrapper
_SAVED_TWICE = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")  # a resized embedding, by peft
_REWRITING_INITS = ("pissa", "olora", "loftq", "corda", "lora_ga")  # at load, they take a part out of the base


def load_adapter(
    model: Any, adapter: Checkpoint, shape: ModelShape, layers: range, streamed: set[torch.nn.Module]
) -> peft.PeftModel:
    """Wrap the model in peft's layers, and fill them. They are not merged: in 16 bits that changes answers.

    This is `PeftModel.from_pretrained` without its last step, which would spread the model over every device.
    `streamed` are the modules whose weights stay in host memory.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.PeftConfig.from_pretrained(str(adapter.folder))
        config.inference_mode = True
        renamings = {} if config.is_prompt_learning else getattr(model, "_checkpoint_conversion_mapping", {})
        weights = peft.load_peft_weights(str(adapter.folder), device="cpu", key_mapping=renamings)
        weights = _moved_into_language_model(model, config, weights)
        wrapper = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING[_task(shape)] if needs_peft_forward(adapter) else peft.PeftModel
        _check_base_is_at_hand(model, config, weights, adapter, streamed)
        with _offloaded_as_present(model):
            adapted = wrapper(model, config)
            outcome = peft.set_peft_model_state_dict(adapted, weights)

    # Text never reaches a vision tower, and other stages check their own parts.
    elsewhere = [*absent_modules(shape, layers), *(name for name in shape.front if name != shape.embedding)]
    missing = _outside(_unset_keys(adapted, set(outcome.missing_keys)), elsewhere)
    unexpected = _outside(_unused_keys(adapted, outcome.unexpected_keys), elsewhere)
    if missing or unexpected:
        fault = f"no weights for {missing[0]}" if missing else f"weights that fit no layer, such as {unexpected[0]}"
        raise BadInput(f"the adapter {adapter.name} has {fault}. Was it trained on another model?")
    return adapted.eval()


def _task(shape: ModelShape) -> str:
    return "SEQ_2_SEQ_LM" if shape.encoder_decoder else "CAUSAL_LM"


def _check_base_is_at_hand(
    model: Any, config: Any, weights: dict[str, Tensor], adapter: Checkpoint, streamed: set[torch.nn.Module]
) -> None:
    """Refuse an adapter that reads or writes base weights which are packed or offloaded. It would get only a copy."""
    if config.is_prompt_learning:
        return
    only_adds = config.peft_type == "LORA" and not str(config.init_lora_weights).lower().startswith(_REWRITING_INITS)
    if not only_adds and any(isinstance(module, PackedLinear) for module in model.modules()):
        raise BadInput(f"{adapter.name} may change its base's own weights, and those are packed. Use a 16-bit base.")
    names = [*_offloaded_modules(model), *(name for name, module in model.named_modules() if module in streamed)]
    offloaded = tuple(f"{PREFIX}{name}." for name in names)
    if any(key.startswith(offloaded) and not (only_adds and re.search(r"\.lora_[AB]\.", key)) for key in weights):
        raise BadInput(
            f"{adapter.name} is more than a plain LoRA, so its layers cannot be offloaded. "
            "Pass --no-offload, use more devices, or merge it with peft's `merge_and_unload`."
        )


def _offloaded_modules(model: Any) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if any(parameter.is_meta for parameter in module.parameters(recurse=False))
    }


@contextmanager
def _offloaded_as_present(model: Any) -> Iterator[None]:
    """Make offloaded weights seem to be where they run. peft puts a layer's adapter on the device of its weights."""
    originals = [(m, dict(m.named_parameters(recurse=False))) for m in _offloaded_modules(model).values()]
    for module, parameters in originals:
        for name, parameter in parameters.items():
            zero = torch.zeros((), dtype=parameter.dtype, device=module._hf_hook.execution_device)
            setattr(module, name, torch.nn.Parameter(zero.expand(parameter.shape), requires_grad=False))
    yield
    for module, parameters in originals:
        for name, parameter in parameters.items():
            setattr(module, name, parameter)


def _moved_into_language_model(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the modules of an adapter that was trained on a vision model's text side alone, in `config` too."""
    if not hasattr(model.base_model, "language_model") or any("language_model." in key for key in weights):
        return weights

    def moved(name: str) -> str:
        return re.sub(rf"^(\^|{PREFIX})?model(\\?\.)(?=layers|embed_tokens|norm)", r"\1model\2language_model\2", name)

    for setting in ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern"):
        names = getattr(config, setting, None)
        if isinstance(names, dict):
            setattr(config, setting, {moved(name): value for name, value in names.items()})
        elif names:
            setattr(config, setting, moved(names) if isinstance(names, str) else type(names)(map(moved, names)))
    return {moved(key): tensor for key, tensor in weights.items()}


def _unset_keys(adapted: peft.PeftModel, missing: set[str]) -> list[str]:
    """The adapter's own parameters that got no weights. One that layers share is stored under one name only."""
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    loaded = {id(parameter) for key, parameter in parameters.items() if key not in missing}
    own = (key for key in parameters if ".default" in key and ".ranknum." not in key)  # AdaLoRA's is never saved
    return [key for key in own if id(parameters[key]) not in loaded]


def _unused_keys(adapted: peft.PeftModel, unexpected: Iterable[str]) -> list[str]:
    """The stored weights that set nothing, less the copies that peft saves with a resized embedding.

    One such copy is a tied head's trainable tokens, which are the embedding's.
    """
    tied = (name for name, module in adapted.named_modules() if getattr(module, "tied_adapter", None))
    copies = {f"{name}.trainable_tokens_delta" for name in tied}
    return [key for key in unexpected if key not in copies and not _SAVED_TWICE.search(key)]


def _outside(keys: Iterable[str], modules: Sequence[str]) -> list[str]:
    """The names within the model, of those keys that are in it but in none of `modules`."""
    names = (key.removeprefix(PREFIX) for key in keys if key.startswith(PREFIX))
    return [name for name in names if not name.startswith(tuple(f"{module}." for module in modules))]
