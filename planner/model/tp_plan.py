"""Read a model's own tensor-parallel plan."""

import math
import re
from typing import Any, NamedTuple

import torch

from gpuplan.planner.model.architectures import head_counts, text_config

# transformers' styles. The first kind divides a matrix's outputs, the second its inputs.
BY_OUTPUT = ("colwise", "colwise_gather_output", "colwise_rep", "embedding_rowwise")
BY_INPUT = ("rowwise", "rowwise_split_input", "rowwise_rep")


class TensorParallelPlan(NamedTuple):
    styles: dict[str, str]  # of each split module, by name
    divisor: int  # a tensor-parallel size must divide this
    splits_heads: bool


UNSPLIT = TensorParallelPlan({}, divisor=1, splits_heads=False)


def read_tp_plan(model: Any, layer_names: list[str], head: str, embedding: str, tied: bool) -> TensorParallelPlan:
    """How the model's modules are split over ranks, or `UNSPLIT` if it has no plan that we can follow.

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
                    return UNSPLIT
                splits[f"{layer}.{name}"] = style
                sizes.append(module.out_features if style in BY_OUTPUT else module.in_features)
    if not splits:
        return UNSPLIT
    splits_heads = any(style == "colwise" and re.search("attn|attention", n) for n, style in splits.items())
    divisor = math.gcd(*sizes, *(head_counts(text)[:2] if splits_heads else ()))
    # An awkward vocabulary keeps the head whole rather than ruling out a layout.
    if model.get_submodule(head).out_features % divisor == 0:
        splits[head] = "colwise_gather_output"
        if tied:
            splits[embedding] = "embedding_rowwise"
    return TensorParallelPlan(splits, divisor, splits_heads)


def split_dimension(style: str | None, parameter: str) -> int | None:
    """The dimension along which a module's `weight` or `bias` is sharded, or None if it is replicated."""
    if style in BY_OUTPUT:
        return 0
    return 1 if style in BY_INPUT and parameter == "weight" else None
