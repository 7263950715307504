"""Attention for a packed step, over the KV pool.

Every call is one that CUDA's memory-efficient kernel takes. So `enable_gqa` is never passed (with a
mask, in float32 or before Ampere it means the quadratic kernel), and `is_causal` only where keys and
queries are equally many (it is aligned top-left).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.kv_cache import Indices

MIN_FILL = 0.8  # rows share a call while the shortest is this share of the longest


@dataclass(frozen=True)
class AttentionParams:
    """How a layer turns queries and keys into scores."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi, one a head

    @property
    def fusable(self) -> bool:
        return self.softcap is None and self.slopes is None

    def is_plain(self, n_keys: int) -> bool:
        """Causal attention and nothing more, over this many keys."""
        return self.fusable and (self.window or n_keys) >= n_keys


@dataclass(frozen=True)
class Group:
    """Rows that attend in one call: many with a single query each, or one with many."""

    queries: Tensor | slice  # places in the step
    slots: Tensor  # [rows * keys]
    query_at: Tensor  # [rows, queries]: each query's own place among its row's keys
    mask: Tensor | None  # [rows, 1, queries, keys]; None where `is_causal` says it all, or nothing is hidden


class StepAttention:
    """Lives for one step. What all layers have in common is worked out once."""

    def __init__(self, step: ForwardBatch, device: torch.device, scratch_bytes: int) -> None:
        self.step, self.device, self.scratch_bytes = step, device, scratch_bytes
        self.new_slots = self._tensor(step.new_slots)
        self._groups: dict[int | None, list[Group]] = {}

    def __call__(self, pool: Tensor, query: Tensor, key: Tensor, value: Tensor, scores: AttentionParams) -> Tensor:
        """`pool` is [slots, 2, KV heads, size]; the others and the result are [tokens, heads, size]."""
        self._store(pool, torch.stack((key, value), dim=1).to(pool.dtype))
        return self._attend(pool, query.to(pool.dtype), scores)

    def max_keys(self, pool: Tensor) -> int:
        return self.scratch_bytes // pool[0].nbytes

    def _store(self, pool: Tensor, new: Tensor) -> None:
        pool.index_copy_(0, self.new_slots, new)

    def _gather(self, pool: Tensor, slots: Tensor) -> Tensor:
        return pool.index_select(0, slots)

    def _attend(self, pool: Tensor, query: Tensor, scores: AttentionParams) -> Tensor:
        if scores.window not in self._groups:
            self._groups[scores.window] = list(self._group(scores.window, self.max_keys(pool), pool.dtype))
        output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
        for group in self._groups[scores.window]:
            rows, n_queries = group.query_at.shape
            cached = self._gather(pool, group.slots).unflatten(0, (rows, -1))
            keys, values = cached.permute(2, 0, 3, 1, 4)  # each [rows, KV heads, keys, size]
            queries = query[group.queries].view(rows, n_queries, pool.shape[2], -1, pool.shape[3])
            queries = queries.permute(0, 2, 3, 1, 4)  # [rows, KV heads, heads in each, queries, size]
            attend = _fused if scores.fusable else self._explicit
            result = attend(queries, keys, values, group, scores)
            output[group.queries] = result.permute(0, 3, 1, 2, 4).reshape(-1, *query.shape[1:])
        return output

    def _group(self, window: int | None, max_keys: int, dtype: torch.dtype) -> Iterator[Group]:
        singles = []
        start = 0
        for segment in self.step.segments:
            n = segment.n_tokens
            slots = segment.slots[-(window + n - 1) :] if window else segment.slots
            if n == 1:
                singles.append((start, slots))
            else:
                query_at = self._tensor(np.arange(len(slots) - n, len(slots))[None])
                plain = n == len(slots) and n <= (window or n)
                mask = None if plain else causal_mask(query_at, len(slots), window, dtype)
                yield Group(slice(start, start + n), self._tensor(slots), query_at, mask)
            start += n
        for places, table, last in tables(singles, max_keys):
            query_at = self._tensor(last[:, None])
            mask = None if last[0] == last[-1] else causal_mask(query_at, table.shape[1], None, dtype)
            yield Group(self._tensor(places), self._tensor(table.ravel()), query_at, mask)

    def _explicit(self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, scores: AttentionParams) -> Tensor:
        """For soft caps and ALiBi, a few queries at a time, so that the scores stay within the scratch."""
        rows, kv_heads, fold, n_queries, size = queries.shape
        n_keys = keys.shape[2]
        tile = max(1, self.scratch_bytes // (3 * 4 * rows * kv_heads * fold * n_keys))
        pieces = []
        for start in range(0, n_queries, tile):
            folded = queries[:, :, :, start : start + tile].reshape(rows, kv_heads, -1, size)
            logits = ((folded * scores.scale) @ keys.mT).float().view(rows, kv_heads, fold, -1, n_keys)
            if scores.softcap is not None:
                logits = logits.div_(scores.softcap).tanh_().mul_(scores.softcap)
            query_at = group.query_at[:, start : start + tile]
            if scores.slopes is not None:
                behind = query_at[:, None, None, :, None] - torch.arange(n_keys, device=self.device)
                logits -= scores.slopes.view(kv_heads, fold, 1, 1) * behind
            logits += causal_mask(query_at, n_keys, scores.window, logits.dtype)[:, None]
            weights = logits.softmax(-1).to(values.dtype).view(rows, kv_heads, -1, n_keys)
            pieces.append((weights @ values).view(rows, kv_heads, fold, -1, size))
        return torch.cat(pieces, dim=3)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


def tables(
    singles: list[tuple[int, Indices]], max_keys: int, min_fill: float = MIN_FILL
) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Rows of like length together: their places in the step, their slots, and where each one's keys end."""
    singles = sorted(singles, key=lambda single: -len(single[1]))
    while singles:
        longest = len(singles[0][1])
        alike = [s for s in singles[: max(1, max_keys // longest)] if len(s[1]) >= min_fill * longest]
        singles = singles[len(alike) :]
        places, rows = zip(*alike, strict=True)
        yield np.array(places), slot_table(rows, longest), np.array([len(slots) - 1 for slots in rows])


def slot_table(rows: Sequence[Indices], width: int) -> Indices:
    """Filled up with each row's own last slot: a masked NaN from another row would still spread."""
    table = np.empty((len(rows), width), dtype=np.int64)
    for row, slots in zip(table, rows, strict=True):
        row[: len(slots)], row[len(slots) :] = slots, slots[-1]
    return table


def _fused(queries: Tensor, keys: Tensor, values: Tensor, group: Group, scores: AttentionParams) -> Tensor:
    _, kv_heads, fold, n_queries, size = queries.shape
    if n_queries == 1:  # the heads that share a KV head stand in for queries
        return F.scaled_dot_product_attention(
            queries[:, :, :, 0], keys, values, attn_mask=group.mask, scale=scores.scale
        )[:, :, :, None]
    # One row: its KV heads stand in for the batch, and are shown to their heads without a copy.
    keys, values = (cached[0, :, None].expand(kv_heads, fold, -1, size) for cached in (keys, values))
    return F.scaled_dot_product_attention(
        queries[0], keys, values, attn_mask=group.mask, is_causal=group.mask is None, scale=scores.scale
    )[None]


def causal_mask(query_at: Tensor, n_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    key_at, query_at = torch.arange(n_keys, device=query_at.device), query_at[:, None, :, None]
    hidden = key_at > query_at
    if window:
        hidden |= key_at <= query_at - window
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, -torch.inf)
