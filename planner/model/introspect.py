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
from gpuplan.planner.model.tp_plan import read_splits, split_dimension

_STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_NO_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe", "recurrent")


def read_shape(checkpoint: Checkpoint) -> ModelShape:
    config = read_config(checkpoint)
    text = architectures.text_config(config)
    model = build_meta_model(checkpoint, config)
    packing = setting(config, "quantization_config") or setting(text, "quantization_config") or {}
    packing = packing if isinstance(packing, dict) else packing.to_dict()
    stored = list(stored_tensors(checkpoint, remote=bool(packing)))
    untuned = architectures.untuned_because(config, not type(model).__module__.startswith("transformers."))

    names = {module: name for name, module in model.named_modules()}
    encoder, decoder = _layer_names(checkpoint, model, names)
    embedding_module, head_module = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = names[embedding_module], names.get(head_module, "")
    tied = head_module is not None and head_module.weight is embedding_module.weight
    splits, divisor, splits_heads = {}, 1, False  # type: dict[str, str], int, bool
    towers = _towers(model, [*encoder, *decoder, head])
    if not untuned and not packing and not towers and not checkpoint.adapter:
        splits, divisor, splits_heads = read_splits(model, decoder, head, embedding, tied)

    reader = _WeightReader(model, splits, packing, never_packed=head)
    front = {name: reader.take(name) for name in (embedding, *towers)}
    layers = [_layer(model, text, name, reader) for name in (*encoder, *decoder)]
    caches = [(0, 0)] * len(encoder) + _cache_widths(model, text, len(decoder), traced=bool(untuned))
    layers = [
        replace(layer, kv_width=kv, state_width=state, window=architectures.window(text, at))
        for at, (layer, (kv, state)) in enumerate(zip(layers, caches, strict=True))
    ]
    heads, kv_heads, head_dim = architectures.head_counts(text)
    return ModelShape(
        name=checkpoint.name,
        layers=tuple(_with_stored_bytes(layers, stored) if packing and not encoder else layers),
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
        stored_quantization=_quantization(packing),
        encoder_decoder=bool(config.is_encoder_decoder),
        untuned_because=untuned,
        explicit_scores=bool(config.is_encoder_decoder or not uses_sdpa(model)),
        splits=splits,
        split_divisor=divisor,
        splits_heads=splits_heads,
    )


def _adapter_weights(checkpoint: Checkpoint) -> list[Weight]:
    """peft holds them in float32. They are small, so every stage is charged for all."""
    if not (adapter := checkpoint.adapter):
        return []
    numel = sum(math.prod(t.shape) for t in stored_tensors(adapter, remote=True)) or adapter.weight_file_bytes // 2
    return [Weight(numel, float32_under=("bfloat16", "float16"))]


def _layer_names(checkpoint: Checkpoint, model: Any, names: dict[Any, str]) -> tuple[list[str], list[str]]:
    def largest_list(root: Any) -> list[str]:
        lists = [module for module in root.modules() if isinstance(module, torch.nn.ModuleList) and len(module)]
        if not lists:
            raise BadInput(f"{checkpoint.name} has no list of layers to plan with.")
        largest = max(lists, key=lambda module: sum(p.numel() for p in module.parameters()))
        return [f"{names[largest]}.{at}" for at in range(len(largest))]

    if model.config.is_encoder_decoder:
        return largest_list(model.get_encoder()), largest_list(model.get_decoder())
    return [], largest_list(getattr(model.base_model, "language_model", model))


def _towers(model: Any, text_modules: list[str]) -> list[str]:
    """Vision and audio modules: loaded, though a text prompt never reaches them."""
    if not hasattr(model.base_model, "language_model") or model.base_model is model:
        return []
    children = (f"{model.base_model_prefix}.{name}" for name, _ in model.base_model.named_children())
    return [child for child in children if not any(f"{n}.".startswith(f"{child}.") for n in text_modules)]


class _WeightReader:
    """Hands out each parameter once, so that tied weights count once."""

    def __init__(self, model: Any, splits: dict[str, str], packing: dict[str, Any], never_packed: str) -> None:
        self.model, self.splits = model, splits
        self.seen: set[int] = set()
        self.float32 = {dtype: float32_modules(model, dtype) for dtype in ("float16", "bfloat16")}
        skipped = packing.get("modules_to_not_convert") or packing.get("llm_int8_skip_modules") or ()
        self.unpacked = [*filter(None, [never_packed]), *skipped, *self.float32["float16"]]

    def take(self, root: str) -> tuple[Weight, ...]:
        weights = []
        for path, module in self.model.get_submodule(root).named_modules(prefix=root):
            for name, parameter in module.named_parameters(recurse=False):
                if id(parameter) not in self.seen:
                    self.seen.add(id(parameter))
                    weights.append(self._weight(path, module, name, parameter))
        return tuple(weights)

    def _weight(self, path: str, module: Any, name: str, parameter: torch.Tensor) -> Weight:
        full = f".{path}.{name}."
        weight = Weight(
            parameter.numel(),
            split=split_dimension(self.splits.get(path), name) is not None,
            float32_under=tuple(d for d, parts in self.float32.items() if any(f".{p}." in full for p in parts)),
        )
        if any(f".{part}." in full for part in self.unpacked):
            return weight
        if name == "weight" and type(module) in (torch.nn.Linear, Conv1D):
            return replace(weight, kind="linear", rows=parameter.shape[type(module) is Conv1D])
        if parameter.ndim == 3 and "expert" in path:
            return replace(weight, kind="experts", rows=parameter.shape[0] * parameter.shape[1])
        return weight


def _layer(model: Any, text: Any, name: str, reader: _WeightReader) -> Layer:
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
        chosen = setting(text, "num_experts_per_tok", "moe_topk", "top_k_experts") or 1
        chosen = max(chosen) if isinstance(chosen, list | tuple) else chosen
        active -= sum(shape.numel() // shape[0] * (shape[0] - chosen) for shape in experts)
        inner = min(shape.numel() // shape[0] for shape in experts) // text.hidden_size
        mlp_width = max(mlp_width, chosen * (4 * inner + 4 * text.hidden_size))
    return Layer(name, weights, active, mlp_width)


def _cache_widths(model: Any, text: Any, n_layers: int, traced: bool) -> list[tuple[int, int]]:
    width = architectures.kv_width(text)
    if model.config.is_encoder_decoder:
        return [(width, 0)] * n_layers  # prompt tokens in cross-attention, new ones in self-attention
    if traced and (widths := traced_cache_widths(model)) and len(widths) <= n_layers:
        return widths + [(0, 0)] * (n_layers - len(widths))  # the last layers may share others' caches
    kinds = list(setting(text, "layer_types", "layers_block_type") or ())
    if len(kinds) != n_layers:
        kinds = ["attention" if setting(text, "num_attention_heads") else "mamba"] * n_layers
    state = 2 * text.hidden_size * (setting(text, "state_size", "mamba_d_state", "linear_key_head_dim") or 16)
    return [(0, state) if kind in _NO_ATTENTION else (width, 0) for kind in kinds]


def _with_stored_bytes(layers: list[Layer], stored: Iterable[StoredTensor]) -> list[Layer]:
    """Packed formats differ in their details, so their headers overrule the formula."""
    by_list: dict[str, Counter[int]] = {}
    for tensor in stored:
        if match := re.match(r"(.*?)\.(\d+)\.", tensor.name):
            by_list.setdefault(match[1], Counter())[int(match[2])] += tensor.n_bytes
    sizes = max(by_list.values(), key=Counter.total, default=Counter())
    return [replace(layer, stored_bytes=sizes.get(at)) for at, layer in enumerate(layers)]


def _stored_dtype(config: Any, text: Any, stored: Iterable[StoredTensor]) -> DType | None:
    sizes: Counter[str] = Counter()
    for tensor in stored:
        if tensor.dtype in _STORED_DTYPES:
            sizes[_STORED_DTYPES[tensor.dtype]] += tensor.n_bytes
    stated = str(setting(config, "dtype") or setting(text, "dtype")).removeprefix("torch.")
    name = sizes.most_common(1)[0][0] if sizes else stated
    return cast(DType, name) if name in ITEMSIZE else None


def _quantization(packing: dict[str, Any]) -> Quantization | None:
    if not packing:
        return None
    method = str(getattr(packing.get("quant_method"), "value", packing.get("quant_method", "unknown")))
    if packing.get("load_in_8bit"):
        return INT8
    if packing.get("load_in_4bit"):
        double = bool(packing.get("bnb_4bit_use_double_quant"))
        return Quantization(packing.get("bnb_4bit_quant_type", "fp4"), 4, 64, double)
    if method == "fp8":
        return Quantization(method, 8, (packing.get("weight_block_size") or [0])[0])
    if method == "mxfp4":
        return Quantization(method, 4, 64)  # a byte for 32 weights is two bytes for 64
    schemes = [group.get("weights") or {} for group in (packing.get("config_groups") or {}).values()]
    scheme = schemes[0] if schemes else packing
    bits = scheme.get("bits") or scheme.get("num_bits") or scheme.get("w_bit") or 8
    return Quantization(method, bits, max(0, scheme.get("group_size") or scheme.get("q_group_size") or 0))
