"""All the tuning that only a CPU gains from, in float32: packed matrix products, and attention in place."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.attention.sdpa import AttentionParams, StepAttention, causal_mask, tables
from gpuplan.planner.cost.memory import SIZING

QUERY_TILE = 64
USUAL_ROWS = 64
MANY_ROWS = 256  # from here on, the default is as quick
MIN_FILL = 0.9  # a group of rows costs only a softmax here, so less padding pays
HALVED_BLOCK = 512  # FBGEMM pads a matrix's inputs to a multiple of this
SPARE_BYTES = SIZING["cpu"].margin_bytes // 2


def can_quicken() -> bool:
    """True on x86 with oneDNN. torch has no public way to prepack weights, so `quicken` must be checked too."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def quicken(model: Any, layers: list[nn.Module], may_repack: bool, mostly_decoding: bool) -> None:
    """torch's default packs the weights again for every product, which for a few rows is most of its time.

    `may_repack`: the layers' weights are this process's own, not a file's pages that replicas share.
    """
    own = {module for layer in layers for module in layer.modules()} if may_repack else set()
    room_bytes = SPARE_BYTES if own and mostly_decoding else None
    for module in model.modules():
        if type(module) is not nn.Linear or "forward" in vars(module):  # accelerate has put its own there
            continue
        if (module.weight.dtype, module.weight.device.type) != (torch.float32, "cpu"):
            continue
        # A layer's matrix is replaced. The head may be the embedding too, so it is copied, into what that has freed.
        halved_bytes = 2 * module.out_features * -(-module.in_features // HALVED_BLOCK) * HALVED_BLOCK
        added_bytes = halved_bytes - module.weight.nbytes * (module in own)
        if room_bytes is not None and added_bytes <= room_bytes and (product := _halved(module)):
            room_bytes -= added_bytes
            vars(module).update(forward=product)
            if module in own:
                module.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        elif module in own:
            weight = torch.ops.mkldnn._reorder_linear_weight(module.weight, USUAL_ROWS)
            del module.weight
            vars(module).update(weight=weight, forward=partial(_product, weight=weight, bias=module.bias))
        else:
            vars(module).update(forward=partial(_turned_round, weight=module.weight, bias=module.bias))


def _halved(module: nn.Linear) -> Callable[[Tensor], Tensor] | None:
    """FBGEMM's float32 product, which reads 16-bit weights: twice as quick for 8 rows, and 7% slower for 512.

    None where 16 bits would change the weights by more than float32's own rounding.
    """
    lost = torch.stack([(piece.half() - piece).norm() for piece in module.weight.split(1024)]).norm()
    if not lost <= module.weight.norm() * 2**-24:
        return None
    try:
        packed = torch.ops.quantized.linear_prepack_fp16(module.weight, module.bias)
    except (AttributeError, RuntimeError):  # a torch without FBGEMM
        return None
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _turned_round(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With the two in each other's places, it is the few rows that get packed, and the weights stay as they lie."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not 0 < len(rows) < MANY_ROWS:
        return F.linear(inputs, weight, bias)
    outputs = _product(weight, rows).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)


class CpuAttention(StepAttention):
    """Copying the cache out costs a CPU more than attending to it, so single queries read it where it lies.

    The pool's memory is taken as [keys or values, KV heads, slots, size], in which one head's slots lie together.
    """

    _singles: "_Singles | None" = None
    _new_places: Tensor | None = None

    def _store(self, pool: Tensor, new: Tensor) -> None:
        if self._new_places is None:
            self._new_places = self._places(pool, self.new_slots).T.flatten()
        pool.view(-1, pool.shape[3]).index_copy_(0, self._new_places, new.view(-1, pool.shape[3]))

    def _gather(self, pool: Tensor, slots: Tensor) -> Tensor:
        cached = pool.view(-1, pool.shape[3]).index_select(0, self._places(pool, slots).flatten())
        return cached.view(2, pool.shape[2], len(slots), -1).permute(2, 0, 1, 3)

    @staticmethod
    def _places(pool: Tensor, slots: Tensor) -> Tensor:
        return torch.arange(0, 2 * pool.shape[2] * len(pool), len(pool))[:, None] + slots

    def _attend(self, pool: Tensor, query: Tensor, scores: AttentionParams) -> Tensor:
        if not scores.is_plain(self.step.longest):
            return super()._attend(pool, query, scores)
        heads, kv_heads = query.shape[1], pool.shape[2]
        if self._singles is None:
            self._prepare(pool, heads)
        if self._singles and not self._prompts:
            return self._singles.attend(pool, query, scores.scale).index_select(0, self._singles.ranks)
        output = torch.empty(query.shape, dtype=query.dtype)
        if self._singles and len(places := self._singles.places):
            output[places] = self._singles.attend(pool, query, scores.scale)
        for start, n, slots in self._prompts:
            keys, values = self._gather(pool, slots).permute(1, 2, 0, 3)[:, None]
            # The heads that share a KV head stand in for more queries, and a tile sees no key beyond its last.
            folded = (
                query[start : start + n]
                .unflatten(1, (kv_heads, -1))
                .transpose(0, 1)
                .reshape(1, kv_heads, -1, query.shape[2])
            )
            for at in range(0, n, QUERY_TILE):
                stop, fold = min(n, at + QUERY_TILE), heads // kv_heads
                seen = len(slots) - n + stop
                tile = F.scaled_dot_product_attention(
                    folded[:, :, at * fold : stop * fold],
                    keys[:, :, :seen],
                    values[:, :, :seen],
                    attn_mask=self._stairs[(at - stop) * fold :, -seen:],
                    scale=scores.scale,
                )
                target = output[start + at : start + stop].unflatten(1, (kv_heads, fold))
                target.copy_(tile[0].unflatten(1, (-1, fold)).transpose(0, 1))
        return output

    def _prepare(self, pool: Tensor, heads: int) -> None:
        segments = self.step.segments
        starts = np.cumsum([0, *(segment.n_tokens for segment in segments)]).tolist()
        placed = list(zip(starts, segments, strict=False))
        self._singles = _Singles([(at, s.slots) for at, s in placed if s.n_tokens == 1], pool, heads)
        self._prompts = [(at, s.n_tokens, torch.from_numpy(s.slots)) for at, s in placed if s.n_tokens > 1]
        width = max((len(slots) for _, _, slots in self._prompts), default=0)
        query_at = torch.arange(width - QUERY_TILE, width).repeat_interleave(heads // pool.shape[2])
        self._stairs = causal_mask(query_at[None], width, None, pool.dtype)[0, 0]  # its corner is any tile's mask


class _Singles:
    """A sparse matrix with a row for each query and head, and an entry for each key that it sees."""

    def __init__(self, singles: list[tuple[int, Any]], pool: Tensor, heads: int) -> None:
        groups = list(tables(singles, 2**62, MIN_FILL))
        self.places = torch.tensor([place for places, _, _ in groups for place in places], dtype=torch.int64)
        self.ranks = self.places.argsort()
        if not groups:
            return
        first = np.arange(heads)[:, None] // (heads // pool.shape[2]) * len(pool)
        widths = [table.shape[1] for _, table, _ in groups]
        self.columns = torch.from_numpy(np.concatenate([(table[:, None] + first).ravel() for _, table, _ in groups]))
        lengths = np.repeat(widths, [heads * len(table) for _, table, _ in groups])
        self.starts = torch.from_numpy(np.concatenate(([0], np.cumsum(lengths))))
        masks = (causal_mask(torch.from_numpy(last[:, None]), t.shape[1], None, pool.dtype) for _, t, last in groups)
        self.mask = torch.cat([mask.expand(-1, heads, -1, -1).flatten() for mask in masks])
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            size = len(lengths), pool.shape[2] * len(pool)
            self.scores = torch.sparse_csr_tensor(
                self.starts, self.columns, self.mask.clone(), size, check_invariants=False
            )
        self.weights = self.scores.values()
        pieces = self.weights.split([heads * table.size for _, table, _ in groups])
        self.pieces = [piece.view(-1, width) for piece, width in zip(pieces, widths, strict=True)]

    def attend(self, pool: Tensor, query: Tensor, scale: float) -> Tensor:
        """Takes all of the step's queries, and gives a result for each of `places`."""
        keys, values = pool.view(2, -1, pool.shape[3])
        query = query.index_select(0, self.places)
        self.weights.copy_(self.mask)
        torch.sparse.sampled_addmm(self.scores, query.flatten(0, 1), keys.T, alpha=scale, out=self.scores)
        for piece in self.pieces:
            torch.softmax(piece, -1, out=piece)
        mixed = F.embedding_bag(
            self.columns, values, self.starts, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )
        return mixed.view(query.shape)
