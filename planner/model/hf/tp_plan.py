"""Read a model's own tensor-parallel plan."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpuplan.planner.model.architectures import text_config
from gpuplan.planner.model.experts import is_routed_experts
from gpuplan.planner.model.spec import Layer

# transformers' styles. The first kind divides a matrix's outputs, the second its inputs.
BY_OUTPUT = ("colwise", "colwise_gather_output", "colwise_rep", "embedding_rowwise")
BY_INPUT = ("rowwise", "rowwise_split_input", "rowwise_rep")
BY_EXPERT = "experts"  # ours


class TensorParallelPlan(NamedTuple):
    styles: dict[str, str]  # of each split module, by name
    divisor: int  # a tensor-parallel size must divide this
    splits_heads: bool


UNSPLIT = TensorParallelPlan({}, divisor=1, splits_heads=False)


def read_tp_plan(model: Any, layers: Sequence[Layer], head: str, embedding: str, tied: bool) -> TensorParallelPlan:
    """How the model's modules are split over ranks, or `UNSPLIT` if none can be.

    Each rank takes an equal share of a layer's experts. Linear layers follow the model's own plan, if we can follow all
    of that; otherwise they stay whole on every rank.
    """
    splits = _linear_styles(model, layers)
    sizes = []
    for name, style in splits.items():
        linear = model.get_submodule(name)
        sizes.append(linear.out_features if style in BY_OUTPUT else linear.in_features)
    splits_heads = any(style == "colwise" and re.search("attn|attention|mixer", n) for n, style in splits.items())
    for layer in layers:
        if splits_heads and layer.attention:
            sizes += [layer.attention.heads, layer.attention.kv_heads]
        for name, module in model.get_submodule(layer.name).named_modules(prefix=layer.name):
            if is_routed_experts(module):
                splits[name] = BY_EXPERT
                sizes.append(len(module.down_proj))
    if not splits:
        return UNSPLIT
    divisor = math.gcd(*sizes)
    # An awkward vocabulary keeps the head whole rather than ruling out a layout.
    if model.get_submodule(head).out_features % divisor == 0:
        splits[head] = "colwise_gather_output"
        if tied:
            splits[embedding] = "embedding_rowwise"
    return TensorParallelPlan(splits, divisor, splits_heads)


def _linear_styles(model: Any, layers: Sequence[Layer]) -> dict[str, str]:
    """The style of each linear layer that the model's plan splits. Empty if we cannot follow all of that plan."""
    plan = getattr(text_config(model.config), "base_model_tp_plan", None) or {}
    styles = {}
    for layer in layers:
        if layer.attention and layer.attention.latent_dim:  # its one cached key cannot be divided
            return {}
        block = model.get_submodule(layer.name)
        for name, member in (*block.named_modules(), *block.named_parameters()):
            style = plan.get("layers.*." + re.sub(r"\b\d+\b", "*", name))
            if not style or style.startswith("replicated") or "experts" in name.split("."):
                continue
            if type(member) is not torch.nn.Linear or style not in (*BY_OUTPUT, *BY_INPUT):
                return {}
            styles[f"{layer.name}.{name}"] = style
    return styles


def split_dimension(style: str | None, parameter: str) -> int | None:
    """The dimension along which a module's parameter is sharded, or None if it is replicated."""
    if style in BY_OUTPUT or style == BY_EXPERT:
        return 0
    return 1 if style in BY_INPUT and parameter == "weight" else None
