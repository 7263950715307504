"""Find a model's layers, and measure each one's weights and activations."""

from dataclasses import replace
from typing import Any

import torch

from gpuplan.errors import BadInput
from gpuplan.planner.model import architectures
from gpuplan.planner.model.architectures import setting
from gpuplan.planner.model.spec import Layer
from gpuplan.planner.model.weight_inventory import WeightInventory


def language_model(model: Any) -> torch.nn.Module | None:
    """The text part of a model that has towers beside it."""
    return getattr(model.base_model, "language_model", None) or getattr(model.base_model, "text_model", None)


def layer_names(model: Any, root: torch.nn.Module) -> list[str]:
    """The module names of the largest list of layers under `root`."""
    lists = [module for module in root.modules() if isinstance(module, torch.nn.ModuleList) and len(module)]
    if not lists:
        raise BadInput(f"{type(model).__name__} has no list of layers to plan with.")
    largest = max(lists, key=lambda module: sum(p.numel() for p in module.parameters()))
    path = next(name for name, module in model.named_modules() if module is largest)
    return [f"{path}.{i}" for i in range(len(largest))]


def with_weights(layer: Layer, model: Any, text: Any, inventory: WeightInventory) -> Layer:
    """Add a layer's weights, its active parameters, and the width of its activations."""
    module = model.get_submodule(layer.name)
    weights = inventory.take(layer.name)
    matrices = [p.shape for p in module.parameters() if p.ndim == 2]
    experts = [p.shape for key, p in module.named_parameters() if p.ndim == 3 and "expert" in key]
    active = sum(p.numel() for p in module.parameters())
    # A gated MLP holds its gate, its up-projection and their product. A fused one is twice as wide,
    # and holds the activation and the product beside it.
    sides = {side for matrix in matrices for side in matrix} or {text.hidden_size}
    fused = max(sides) // 2 in sides - {text.hidden_size}
    mlp_width = fused_width = max((2 if fused else 3) * max(sides), _mixer_width(layer))
    if experts:
        top_k = architectures.max_over_layers(setting(text, "num_experts_per_tok", "moe_topk", "top_k_experts") or 1)
        active -= sum(shape.numel() // shape[0] * (shape[0] - top_k) for shape in experts)
        inner = min(shape.numel() // shape[0] for shape in experts) // text.hidden_size
        mlp_width = max(mlp_width, top_k * (4 * inner + 4 * text.hidden_size))
        fused_width = max(fused_width, top_k * (3 * inner + text.hidden_size))
    return replace(layer, weights=weights, active_parameters=active, mlp_width=mlp_width, fused_width=fused_width)


def _mixer_width(layer: Layer) -> int:
    """The 16-bit elements that a token takes in MLA or a recurrent layer, which may be wider than the MLP."""
    width = 0
    if layer.attention and layer.attention.latent_dim:  # the query, absorbed and then joined, and the result
        width += 4 * layer.attention.heads * layer.attention.head_dim
    for shape in layer.states:
        if len(shape) == 2:  # a convolution's inputs, and two float32 buffers
            width += 6 * shape[1]
        else:  # a scan's gate and result, and their float32 norm
            width += 6 * shape[0] * shape[2]
    return width
