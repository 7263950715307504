"""Read a model's own tensor-parallel plan."""

import math
import re
from typing import Any

import torch

from gpuplan.planner.model.architectures import head_counts, text_config

# transformers' styles. The first kind divides a matrix's outputs, the second its inputs.
BY_OUTPUT = ("colwise", "colwise_gather_output", "colwise_rep", "embedding_rowwise")
BY_INPUT = ("rowwise", "rowwise_split_input", "rowwise_rep")


def read_splits(
    model: Any, layer_names: list[str], head: str, embedding: str, tied: bool
) -> tuple[dict[str, str], int, bool]:
    """Each split module's style, the number that the ranks must divide, and whether heads are split.

    Only linear layers are split. Fused experts stay whole on every rank, as Mixtral's plan has them.
    """
    text = text_config(model.config)
    plan = getattr(text, "base_model_tp_plan", None) or {}
    splits: dict[str, str] = {}
    sizes = []
    for layer in layer_names:
        for name, module in model.get_submodule(layer).named_modules():
            style = plan.get("layers.*." + re.sub(r"\b\d+\b", "*", name))
            if style and type(module) is torch.nn.Linear:
                if style not in (*BY_OUTPUT, *BY_INPUT):
                    return {}, 1, False
                splits[f"{layer}.{name}"] = style
                sizes.append(module.out_features if style in BY_OUTPUT else module.in_features)
    if not splits:
        return {}, 1, False
    splits_heads = any(style == "colwise" and re.search("attn|attention", n) for n, style in splits.items())
    divisor = math.gcd(*sizes, *(head_counts(text)[:2] if splits_heads else ()))
    # An awkward vocabulary keeps the head whole rather than ruling out a layout.
    if model.get_submodule(head).out_features % divisor == 0:
        splits[head] = "colwise_gather_output"
        if tied:
            splits[embedding] = "embedding_rowwise"
    return splits, divisor, splits_heads


def split_dimension(style: str | None, parameter: str) -> int | None:
    """Along which dimension a module's `weight` or `bias` is divided."""
    if style in BY_OUTPUT:
        return 0
    return 1 if style in BY_INPUT and parameter == "weight" else None
