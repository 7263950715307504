"""BLOOM computes attention inline, not through `AttentionInterface`, so its forward is replaced."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.hf import attention_interface
from gpuplan.launcher.engine.hf.patches import replace_forward
from gpuplan.planner.model.hf import internals


def use_engine_attention(model: Any, layers: range, device: torch.device) -> None:
    # The bias of position 1 is the slope.
    biases = internals.build_alibi_tensor(torch.ones(1, 2), model.config.n_head, torch.float32)
    slopes = biases[:, 0, 1].contiguous().to(device)
    for block in model.transformer.h[layers.start : layers.stop]:
        attention = block.self_attention
        params = AttentionParams(attention.inv_norm_factor, slopes=slopes)
        own = getattr(attention, "_old_forward", attention.forward)
        replace_forward(attention, partial(_forward, attention, own, params))


def _forward(
    attention: Any, own: Callable[..., Any], params: AttentionParams, hidden: Tensor, residual: Tensor, **others: Any
) -> tuple[Tensor, Tensor | None]:
    """BLOOM's attention, less the mask and bias that the model passes: those take the batch for one sequence."""
    if not attention_interface.is_engine_step():
        return own(hidden, residual, **others)
    fused = attention.query_key_value(hidden).unflatten(-1, (attention.num_heads, 3, attention.head_dim))
    query, key, value = fused.transpose(1, 2).unbind(3)
    context = attention_interface.attend(query, key, value, params)
    return attention.dense(context.flatten(2)) + residual, None
