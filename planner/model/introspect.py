"""Measure a model's shape from its config, its safetensors headers and the meta device."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import torch
from transformers.pytorch_utils import Conv1D

from gpuplan.errors import BadInput
from gpuplan.planner.model import architectures
from gpuplan.planner.model.architectures import setting
from gpuplan.planner.model.cache_spec import traced_cache_widths
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.meta_model import build_meta_model, float32_modules, read_config, uses_sdpa
from gpuplan.planner.model.safetensors_index import StoredTensor, stored_tensors
from gpuplan.planner.model.spec import INT8, ITEMSIZE, DType, Layer, ModelShape, Quantization, Weight
from gpuplan.planner.model.tp_plan import UNSPLIT, read_tp_plan, split_dimension

_STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_NO_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe", "recurrent")


def read_shape(checkpoint: Checkpoint) -> ModelShape:
    """Measure a text generator, without reading or allocating its weights."""
    config = read_config(checkpoint)
    text = architectures.text_config(config)
    model = build_meta_model(checkpoint, config)
    quant_config = setting(config, "quantization_config") or setting(text, "quantization_config") or {}
    quant_config = quant_config if isinstance(quant_config, dict) else quant_config.to_dict()
    stored = list(stored_tensors(checkpoint, remote=bool(quant_config)))
    remote_code = not type(model).__module__.startswith("transformers.")
    unsupported_reason = architectures.untuned_because(config, remote_code)

    names = {module: name for name, module in model.named_modules()}
    encoder, decoder = _layer_names(checkpoint, model, names)
    embedding_module = model.get_input_embeddings()
    head_module = model.get_output_embeddings()
    embedding = names[embedding_module]
    head = names.get(head_module, "")
    tied = head_module is not None and head_module.weight is embedding_module.weight
    tp_plan = UNSPLIT
    towers = _towers(model, [*encoder, *decoder, head])
    if not unsupported_reason and not quant_config and not towers and not checkpoint.adapter:
        tp_plan = read_tp_plan(model, decoder, head, embedding, tied)

    reader = _WeightReader(model, tp_plan.styles, quant_config, head=head)
    front = {name: reader.take(name) for name in (embedding, *towers)}
    layers = [_layer(model, text, name, reader) for name in (*encoder, *decoder)]
    caches = [(0, 0)] * len(encoder) + _cache_widths(model, text, len(decoder), traced=bool(unsupported_reason))
    layers = [
        replace(layer, kv_width=kv, state_width=state, window=architectures.window(text, i))
        for i, (layer, (kv, state)) in enumerate(zip(layers, caches, strict=True))
    ]
    heads, kv_heads, head_dim = architectures.head_counts(text)
    return ModelShape(
        name=checkpoint.name,
        layers=tuple(_with_stored_bytes(layers, stored) if quant_config and not encoder else layers),
        front=front,
        embedding=embedding,
        head_name=head,
        head=reader.take(head) if head else (),
        tied=tied,
        rest=(*reader.take(""), *_adapter_weights(checkpoint)),
        hidden_size=text.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=embedding_module.weight.shape[0],
        context_tokens=architectures.context_tokens(text),
        stored_dtype=_stored_dtype(config, text, stored),
        stored_quantization=_quantization(quant_config),
        encoder_decoder=bool(config.is_encoder_decoder),
        untuned_because=unsupported_reason,
        explicit_scores=bool(config.is_encoder_decoder or not uses_sdpa(model)),
        splits=tp_plan.styles,
        split_divisor=tp_plan.divisor,
        splits_heads=tp_plan.splits_heads,
    )


def _adapter_weights(checkpoint: Checkpoint) -> list[Weight]:
    """A LoRA adapter's weights, which peft holds in float32. They are small, so every stage is charged for all."""
    adapter = checkpoint.adapter
    if not adapter:
        return []
    numel = sum(math.prod(t.shape) for t in stored_tensors(adapter, remote=True)) or adapter.weight_file_bytes // 2
    return [Weight(numel, float32_under=("bfloat16", "float16"))]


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
    if not hasattr(model.base_model, "language_model") or model.base_model is model:
        return []
    children = (f"{model.base_model_prefix}.{name}" for name, _ in model.base_model.named_children())
    return [child for child in children if not any(f"{n}.".startswith(f"{child}.") for n in text_modules)]


class _WeightReader:
    """Describes a model's parameters, each once only, so that tied weights count once."""

    def __init__(self, model: Any, splits: dict[str, str], quant_config: dict[str, Any], head: str) -> None:
        self.model = model
        self.splits = splits
        self.seen: set[int] = set()
        self.float32 = {dtype: float32_modules(model, dtype) for dtype in ("float16", "bfloat16")}
        skipped = quant_config.get("modules_to_not_convert") or quant_config.get("llm_int8_skip_modules") or ()
        self.unquantized = [*filter(None, [head]), *skipped, *self.float32["float16"]]

    def take(self, root: str) -> tuple[Weight, ...]:
        """The parameters under the module `root` that no earlier call has returned."""
        weights = []
        for path, module in self.model.get_submodule(root).named_modules(prefix=root):
            for name, parameter in module.named_parameters(recurse=False):
                if id(parameter) not in self.seen:
                    self.seen.add(id(parameter))
                    weights.append(self._weight(path, module, name, parameter))
        return tuple(weights)

    def _weight(self, path: str, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> Weight:
        full = f".{path}.{name}."
        weight = Weight(
            parameter.numel(),
            split=split_dimension(self.splits.get(path), name) is not None,
            float32_under=tuple(d for d, parts in self.float32.items() if any(f".{p}." in full for p in parts)),
        )
        if any(f".{part}." in full for part in self.unquantized):
            return weight
        if name == "weight" and type(module) in (torch.nn.Linear, Conv1D):
            output_dim = 1 if type(module) is Conv1D else 0  # Conv1D stores its matrix transposed
            return replace(weight, kind="linear", rows=parameter.shape[output_dim])
        if parameter.ndim == 3 and "expert" in path:
            return replace(weight, kind="experts", rows=parameter.shape[0] * parameter.shape[1])
        return weight


def _layer(model: Any, text: Any, name: str, reader: _WeightReader) -> Layer:
    """One layer's weights, active parameters and MLP width. The caller adds its cache."""
    module = model.get_submodule(name)
    weights = reader.take(name)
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
    return Layer(name, weights, active, mlp_width)


def _cache_widths(model: Any, text: Any, n_layers: int, traced: bool) -> list[tuple[int, int]]:
    """For each decoder layer, the elements cached per token and per sequence."""
    width = architectures.kv_width(text)
    if model.config.is_encoder_decoder:
        return [(width, 0)] * n_layers  # prompt tokens in cross-attention, new ones in self-attention
    widths = traced_cache_widths(model) if traced else None
    if widths and len(widths) <= n_layers:
        return widths + [(0, 0)] * (n_layers - len(widths))  # the last layers may share others' caches
    kinds = list(setting(text, "layer_types", "layers_block_type") or ())
    if len(kinds) != n_layers:
        kinds = ["attention" if setting(text, "num_attention_heads") else "mamba"] * n_layers
    state = 2 * text.hidden_size * (setting(text, "state_size", "mamba_d_state", "linear_key_head_dim") or 16)
    return [(0, state) if kind in _NO_ATTENTION else (width, 0) for kind in kinds]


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


def _quantization(quant_config: dict[str, Any]) -> Quantization | None:
    """Read a checkpoint's `quantization_config`, whose keys differ from method to method."""
    if not quant_config:
        return None
    method = str(getattr(quant_config.get("quant_method"), "value", quant_config.get("quant_method", "unknown")))
    if quant_config.get("load_in_8bit"):
        return INT8
    if quant_config.get("load_in_4bit"):
        double = bool(quant_config.get("bnb_4bit_use_double_quant"))
        return Quantization(quant_config.get("bnb_4bit_quant_type", "fp4"), 4, 64, double)
    if method == "fp8":
        return Quantization(method, 8, (quant_config.get("weight_block_size") or [0])[0])
    if method == "mxfp4":
        return Quantization(method, 4, 64)  # a byte for 32 weights is two bytes for 64
    schemes = [group.get("weights") or {} for group in (quant_config.get("config_groups") or {}).values()]
    scheme = schemes[0] if schemes else quant_config
    bits = scheme.get("bits") or scheme.get("num_bits") or scheme.get("w_bit") or 8
    return Quantization(method, bits, max(0, scheme.get("group_size") or scheme.get("q_group_size") or 0))
