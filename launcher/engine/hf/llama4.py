"""Llama 4 numbers its tokens by its cache, and runs every expert on every token. Both are replaced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def scale_queries_by_position(model: Any, blocks: Sequence[Any]) -> None:
    """Apply the attention temperature by each token's own position. Only layers with no RoPE have one."""
    config = model.config.get_text_config()
    if not config.attn_temperature_tuning:
        return
    scales = torch.empty(0)  # of the current forward pass

    def compute_scales(_model: Any, _args: object, kwargs: dict[str, Any]) -> None:
        nonlocal scales
        tokens, positions = kwargs["input_ids"], kwargs.get("position_ids")
        if positions is None:  # a plain forward
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        periods = torch.floor((positions.float() + 1) / config.floor_scale)
        scales = 1 + config.attn_scale * periods.log1p()[..., None]

    model.register_forward_pre_hook(compute_scales, with_kwargs=True)
    for attention in (block.self_attn for block in blocks if not block.self_attn.use_rope):
        attention.attn_temperature_tuning = False
        attention.q_proj.register_forward_hook(lambda _, __, query: (query * scales).to(query.dtype))


def routed_forward(moe: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """`Llama4TextMoe.forward`, for experts that take a routing. Its scores weigh an expert's input, not its output."""
    hidden = hidden.reshape(-1, moe.hidden_dim)
    scores, logits = moe.router(hidden)
    chosen = logits.topk(moe.top_k, dim=1).indices
    inputs = (hidden[:, None] * scores.gather(1, chosen)[..., None]).flatten(0, 1)
    outputs = moe.experts(inputs, chosen.view(-1, 1), inputs.new_ones((len(inputs), 1)))
    return moe.shared_expert(hidden) + outputs.view(len(hidden), moe.top_k, -1).sum(1), logits
