"""Scale RoPE by each sequence's own length.

transformers takes the scale from a step's largest position, and under `dynamic` keeps it for later steps. So one long
row would change the answers of the others.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.hf.patches import replace_forward
from gpuplan.planner.model.spec import ScaledRope


class RowWiseRope:
    """Stands in for a rotary embedding's forward, and calls it once for each scale that a step has."""

    def __init__(self, module: nn.Module, rope: ScaledRope) -> None:
        self._forward = getattr(module, "_old_forward", module.forward)
        self._rope = rope
        # In a packed batch: for each token, or for all, the least length to scale it by. None: the batch has one scale.
        self.min_lengths: Tensor | int | None = None

    def __call__(self, hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        def angles(positions: Tensor) -> Any:
            result = self._forward(hidden, positions, *args, **kwargs)
            if self._rope.kind == "dynamic":  # a short sequence makes it forget a long one's scale
                self._forward(hidden, positions.new_zeros((*positions.shape[:-1], 1)), *args, **kwargs)
            return result

        if self.min_lengths is None:
            return angles(position_ids)
        original = self._rope.original_tokens
        lengths = (position_ids.reshape(-1, position_ids.shape[-1]).amax(0) + 1).clamp(min=self.min_lengths)
        result = angles(position_ids.clamp(max=original - 1))
        is_dynamic = self._rope.kind == "dynamic"
        for length in lengths[lengths > original].unique().tolist() if is_dynamic else [original + 1]:
            last = position_ids.new_full((*position_ids.shape[:-1], 1), length - 1)  # it sets the scale
            own = position_ids.clamp(max=length - 1) if is_dynamic else position_ids
            has_scale = lengths == length if is_dynamic else lengths >= length
            result = _where(has_scale[:, None], angles(torch.cat((own, last), dim=-1)), result)
        return result


def use_row_wise_rope(model: nn.Module, rope: ScaledRope) -> None:
    """Give each of the model's rotary embeddings a `RowWiseRope`, which is then its `row_wise`."""
    for module in model.modules():
        if hasattr(module, "rope_type"):
            vars(module)["row_wise"] = row_wise = RowWiseRope(module, rope)
            replace_forward(module, row_wise)


def row_wise_ropes(model: nn.Module) -> list[RowWiseRope]:
    return [vars(module)["row_wise"] for module in model.modules() if "row_wise" in vars(module)]


def _where(has_scale: Tensor, scaled: Any, others: Any) -> Any:
    """`scaled` has one token too many. Each is the cosines and the sines, or one complex tensor."""
    if isinstance(scaled, Tensor):
        return torch.where(has_scale, scaled[..., :-1, :], others)
    return tuple(_where(has_scale, *pair) for pair in zip(scaled, others, strict=True))
