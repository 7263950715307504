"""RoPE for the query and the key in one kernel, where transformers' takes ten."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.fusion.replacement import TRIAL_TOKENS, Replacement, is_same, random
from gpuplan.launcher.engine.kernels.pointwise import rope

# A function of each family's file. Replacing it holds for the whole process, which runs only this model.
FUNCTION = "apply_rotary_pos_emb"
Rope = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def rope_replacements(blocks: Sequence[nn.Module], heads: int, kv_heads: int, head: Tensor) -> Iterator[Replacement]:
    """`head` is any tensor of one head's size, on the device and in the dtype of the activations."""
    for file in {sys.modules[type(block).__module__] for block in blocks}:
        theirs = getattr(file, FUNCTION, None)
        if theirs is not None and _rotates_halves(theirs):
            yield Replacement(file, FUNCTION, rope, partial(_trial, theirs, heads, kv_heads, head))


def _rotates_halves(theirs: Rope) -> bool:
    """False for families that rotate neighbouring dimensions, or that pass half as many angles."""
    query, key, cos, sin = _inputs(2, 1, torch.empty(8))
    try:
        results = theirs(query, key, cos, sin)
    except (RuntimeError, TypeError):
        return False
    return all(
        is_same(x * cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin, result)
        for x, result in zip((query, key), results, strict=True)
    )


def _trial(theirs: Rope, heads: int, kv_heads: int, head: Tensor) -> tuple[Tensor, Tensor]:
    inputs = _inputs(heads, kv_heads, head)
    return torch.cat(rope(*inputs), dim=1), torch.cat(theirs(*inputs), dim=1)


def _inputs(heads: int, kv_heads: int, head: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    both = random(1, TRIAL_TOKENS, heads + kv_heads, len(head), like=head).transpose(1, 2)
    cos = random(1, TRIAL_TOKENS, len(head), like=head, seed=1)
    sin = random(1, TRIAL_TOKENS, len(head), like=head, seed=2)
    return both[:, :heads], both[:, heads:], cos, sin
