"""What a PEFT adapter's files say about how it must be run, read without importing peft."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
import transformers

from gpuplan.errors import BadInput, first_line
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import StoredTensor, stored_tensors
from gpuplan.planner.model.spec import Layer, Weight

_GENERATIVE_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_REFUSED_KINDS = {
    "POLY": "needs a task number for each row",
    "MULTITASK_PROMPT_TUNING": "needs a task number for each row",
    "LILY": "averages over a batch, so a row's answer would depend on the others",
    "XLORA": "mixes other adapters, which are not in its folder",
}
_REFUSED_SETTINGS = {
    "layer_replication": "adds layers to its base. Merge it with peft's `merge_and_unload`, and give that as `model`",
    "arrow_config": "routes between other adapters, which are not in its folder",
}


def check_adapter(adapter: Checkpoint) -> None:
    """Raise `BadInput` for an adapter whose answers gpuplan could not make as peft does."""
    settings = adapter.adapter_settings
    kind = settings.get("peft_type")
    if not isinstance(kind, str):
        raise BadInput(f"{adapter.name} is not a PEFT adapter: it has no adapter_config.json with a `peft_type`.")
    task = settings.get("task_type")
    trained_on = str((settings.get("auto_mapping") or {}).get("base_model_class"))
    if task not in _GENERATIVE_TASKS or re.search("Classification|QuestionAnswering", trained_on):
        raise BadInput(
            f"{adapter.name} was trained for {task or trained_on}, so its answers come from a head of its own, and are "
            "not text. Give an adapter that was trained as CAUSAL_LM or SEQ_2_SEQ_LM."
        )
    reasons = [_REFUSED_KINDS.get(kind), *(why for name, why in _REFUSED_SETTINGS.items() if settings.get(name))]
    if reason := next(filter(None, reasons), None):
        raise BadInput(f"cannot run {adapter.name}: this {kind} adapter {reason}.")


def needs_peft_forward(adapter: Checkpoint | None) -> str | None:
    """Why the adapter must run under peft's own `generate`. None for a LoRA, whose layers work wherever they are."""
    settings = adapter.adapter_settings if adapter else {"peft_type": "LORA"}
    if settings["peft_type"] != "LORA":
        return f"its adapter is {settings['peft_type']}, and only a LoRA runs there"
    if settings.get("alora_invocation_tokens"):
        return "its adapter is an activated LoRA, which applies to part of a sequence"
    return None


def num_virtual_tokens(adapter: Checkpoint | None) -> int:
    """How many learnt positions the adapter puts before each prompt."""
    return int(adapter.adapter_settings.get("num_virtual_tokens") or 0) if adapter else 0


def with_virtual_tokens(layer: Layer, adapter: Checkpoint | None) -> Layer:
    """Count the virtual tokens' cache as a state. As with one, a batch can have no padding: it would follow them."""
    return replace(layer, state_width=layer.state_width + layer.kv_width * num_virtual_tokens(adapter))


def adapter_weights(adapter: Checkpoint | None, vocab_size: int) -> list[Weight]:
    """An adapter's weights. peft holds them in float32, but for whole embeddings. Every stage is charged for all."""
    if adapter is None:
        return []
    tensors = list(stored_tensors(adapter, remote=True))
    whole = sum(math.prod(t.shape) for t in tensors if _is_whole_matrix(t) and t.shape[0] == vocab_size)
    total = sum(math.prod(t.shape) for t in tensors) or adapter.weight_file_bytes // 2
    return [Weight(total - whole, float32_under=("bfloat16", "float16")), Weight(whole)]


def trained_vocab_size(adapter: Checkpoint | None, model: Any) -> int:
    """The rows that the embedding had in training: those that the adapter has saved, or else its tokenizer's."""
    embedding = model.get_input_embeddings()
    base_rows = len(embedding.weight)
    if adapter is None:
        return base_rows
    ends = (embedding, model.get_output_embeddings())
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in ends}
    tensors = list(stored_tensors(adapter, remote=True))
    of_ends = [tensor for tensor in tensors if names.intersection(tensor.name.split("."))]
    if whole := next(filter(_is_whole_matrix, of_ends), None):
        return whole.shape[0]
    if not adapter.has_tokenizer or (tensors and not of_ends):
        return base_rows
    try:
        return max(base_rows, len(transformers.AutoTokenizer.from_pretrained(adapter.folder)))
    except Exception as error:  # each tokenizer class fails in its own way
        raise BadInput(f"cannot load the tokenizer in {adapter.folder}: {first_line(error)}") from None


def resize_vocabulary(model: Any, rows: int) -> None:
    """Give the embedding and the head `rows` rows, as far as this stage has them. A new row is the mean of the old."""
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in module.parameters(recurse=False) if module is not None else ():
            if len(parameter) != rows:  # a tied one has been resized already
                old = parameter.data
                new_rows = old.mean(0, keepdim=True).expand(max(0, rows - len(old)), *old.shape[1:])
                parameter.data = torch.cat([old[:rows], new_rows])
        for name in ("num_embeddings", "out_features"):
            if hasattr(module, name):
                setattr(module, name, rows)
    model.config.get_text_config().vocab_size = rows


def _is_whole_matrix(tensor: StoredTensor) -> bool:
    """True for a module's own matrix, which the adapter replaces."""
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight") and "lora_" not in tensor.name
