"""The portable attention backend: gather each sequence's keys from the KV cache, and call torch's SDPA.

Every call is one that CUDA's memory-efficient kernel takes. So `enable_gqa` is never passed (with a
mask, in float32 or before Ampere it means the quadratic kernel), and `is_causal` only where keys and
queries are equally many (it is aligned top-left).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams, next_power_of_two
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Indices, StepInputs
from gpuplan.launcher.engine.kv_cache import KVCache, LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.engine.transfers import upload

MIN_FILL = 0.8  # decoding sequences share a call while the shortest is this share of the longest
MIN_GRAPH_KEYS = 128
_BYTES_PER_SCORE = 3 * 4  # unfused attention holds three float32 tensors of scores

Position = TypeVar("Position", int, Tensor)


@dataclass(frozen=True)
class Group:
    """Sequences that attend in one call: many that decode, or one that prefills."""

    query_indices: Tensor | slice  # into the step's tokens
    slots: Tensor  # [rows * keys]
    query_positions: Tensor  # [rows, queries]: each query's own index among its row's keys
    mask: Tensor | None  # [rows, 1, queries, keys]; None where `is_causal` says it all, or nothing is hidden


class SdpaMetadata(ABC):
    """Where a step's keys go, and its groups. Those are built by the first layer of each window and size."""

    def __init__(self, new_slots: Tensor) -> None:
        self.new_slots = new_slots
        self._groups: dict[tuple[int | None, bool, int], list[Group]] = {}

    def groups(self, spec: LayerSpec, max_keys: int) -> list[Group]:
        kind = (spec.window, spec.chunked, max_keys)
        if kind not in self._groups:
            self._groups[kind] = list(self._build_groups(spec, max_keys))
        return self._groups[kind]

    @abstractmethod
    def _build_groups(self, spec: LayerSpec, max_keys: int) -> Iterator[Group]: ...


class EagerMetadata(SdpaMetadata):
    """Built on the host, to fit one batch."""

    def __init__(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable, decodes: bool = True) -> None:
        """Without `decodes`, the sequences that have one token are left for another kernel."""
        super().__init__(inputs.new_slots)
        self.batch = batch
        self.decodes = decodes
        self.segments = table.segments(batch)

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.new_slots.device)

    def _build_groups(self, spec: LayerSpec, max_keys: int) -> Iterator[Group]:
        decodes = []
        start = 0
        for segment in self.segments:
            n = segment.num_tokens
            slots = segment.slots[first_key(len(segment.slots) - n, spec.window, spec.chunked) :]
            if n == 1:
                decodes.append((start, slots))
            else:
                positions = self.upload(np.arange(len(slots) - n, len(slots))[None])
                is_causal = n == len(slots) and n <= (spec.window or n)
                mask = None if is_causal else causal_mask(positions, len(slots), spec.window, spec.dtype, spec.chunked)
                yield Group(slice(start, start + n), self.upload(slots), positions, mask)
            start += n
        for query_indices, table, last_positions in decode_buckets(decodes if self.decodes else [], max_keys):
            positions = self.upload(last_positions[:, None])
            is_padded = last_positions[0] != last_positions[-1]
            mask = causal_mask(positions, table.shape[1], None, spec.dtype) if is_padded else None
            yield Group(self.upload(query_indices), self.upload(table.ravel()), positions, mask)


class GraphMetadata(SdpaMetadata):
    """Built on the device, for a CUDA graph: one group of a fixed shape, with one query a row."""

    def __init__(self, inputs: StepInputs, table: SlotTable, num_keys: int) -> None:
        super().__init__(inputs.new_slots)
        self.positions = inputs.positions[:, None]
        self.rows = inputs.rows[:, None]
        self.table = table.tensor
        self.num_keys = num_keys

    def _build_groups(self, spec: LayerSpec, max_keys: int) -> Iterator[Group]:
        # Hidden keys are replaced with the row's own: a masked NaN from another sequence would still spread.
        key_positions = torch.arange(self.num_keys, device=self.table.device).minimum(self.positions)
        key_positions = key_positions.maximum(first_key(self.positions, spec.window, spec.chunked))
        mask = causal_mask(self.positions, self.num_keys, spec.window, spec.dtype, spec.chunked)
        yield Group(slice(None), self.table[self.rows, key_positions].flatten(), self.positions, mask)


class SdpaBackend(AttentionBackend[SdpaMetadata]):
    """Takes any device, dtype and `AttentionParams`. A layer's cache is [slots, key or value, KV heads, head_dim]."""

    def allocate(self, spec: LayerSpec, num_slots: int) -> Tensor:
        size = (num_slots, spec.planes, spec.kv_heads, spec.head_dim)
        return torch.zeros(size, dtype=spec.cache_dtype, device=self.device)

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> SdpaMetadata:
        return EagerMetadata(batch, inputs, table)

    def forward(
        self,
        cache: LayerCache,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: SdpaMetadata,
    ) -> Tensor:
        dtype = cache.spec.dtype
        self._store(cache, torch.stack((key, value)[: cache.spec.planes], dim=1).to(dtype), metadata)
        return self._attend(cache, query.to(dtype), params, metadata)

    def graph_keys(self, batch: ForwardBatch, padded_rows: int, kv_cache: KVCache) -> int | None:
        num_keys = next_power_of_two(max(batch.max_seq_len, MIN_GRAPH_KEYS))
        if padded_rows * num_keys * kv_cache.max_slot_bytes > self.scratch_bytes:
            return None  # reading that much takes longer than Python does, and the padding would add to it
        return num_keys

    def prepare_graph(self, inputs: StepInputs, table: SlotTable, num_keys: int) -> SdpaMetadata:
        return GraphMetadata(inputs, table, num_keys)

    def _max_keys(self, spec: LayerSpec) -> int:
        """How many slots one call may gather."""
        return self.scratch_bytes // spec.slot_bytes

    def _store(self, cache: LayerCache, new: Tensor, metadata: SdpaMetadata) -> None:
        """Write `new`, which is [tokens, key or value, KV heads, head_dim]."""
        cache.tensor.index_copy_(0, metadata.new_slots, cache.spec.to_cache(new))

    def _attend(self, cache: LayerCache, query: Tensor, params: AttentionParams, metadata: SdpaMetadata) -> Tensor:
        spec = cache.spec
        groups = metadata.groups(spec, self._max_keys(spec))
        attend = _fused if params.fusable else self._unfused
        output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
        for group in groups:
            rows, num_queries = group.query_positions.shape
            cached = self.gather(cache, group.slots).unflatten(0, (rows, -1))
            planes = cached.permute(2, 0, 3, 1, 4)  # each [rows, KV heads, keys, head_dim]
            queries = query[group.query_indices].view(rows, num_queries, spec.kv_heads, -1, spec.head_dim)
            queries = queries.permute(0, 2, 3, 1, 4)  # [rows, KV heads, heads in each, queries, head_dim]
            result = attend(queries, planes[0], planes[-1], group, params)
            output[group.query_indices] = result.permute(0, 3, 1, 2, 4).reshape(-1, *query.shape[1:])
        return output

    def _unfused(self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, params: AttentionParams) -> Tensor:
        """Attention with a soft cap, ALiBi or sinks. It takes few queries at a time, so that their scores fit."""
        rows, kv_heads, heads_per_kv, num_queries, head_dim = queries.shape
        num_keys = keys.shape[2]
        tile = max(1, self.scratch_bytes // (_BYTES_PER_SCORE * rows * kv_heads * heads_per_kv * num_keys))
        pieces = []
        for start in range(0, num_queries, tile):
            folded = queries[:, :, :, start : start + tile].reshape(rows, kv_heads, -1, head_dim)
            scores = ((folded * params.scale) @ keys.mT).float().view(rows, kv_heads, heads_per_kv, -1, num_keys)
            if params.softcap is not None:
                scores = scores.div_(params.softcap).tanh_().mul_(params.softcap)
            positions = group.query_positions[:, start : start + tile]
            if params.slopes is not None:
                distance = positions[:, None, None, :, None] - torch.arange(num_keys, device=self.device)
                scores -= params.slopes.view(kv_heads, heads_per_kv, 1, 1) * distance
            scores += causal_mask(positions, num_keys, params.window, scores.dtype, params.chunked)[:, None]
            weights = scores.softmax(-1)
            if params.sinks is not None:  # the keys keep only their share of a softmax that has the sink too
                sinks = params.sinks.view(kv_heads, heads_per_kv, 1, 1)
                weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
            weights = weights.to(values.dtype).view(rows, kv_heads, -1, num_keys)
            pieces.append((weights @ values).view(rows, kv_heads, heads_per_kv, -1, head_dim))
        return torch.cat(pieces, dim=3)


def _fused(queries: Tensor, keys: Tensor, values: Tensor, group: Group, params: AttentionParams) -> Tensor:
    _, kv_heads, heads_per_kv, num_queries, head_dim = queries.shape
    if num_queries == 1:  # decode: the heads that share a KV head stand in for queries
        return F.scaled_dot_product_attention(
            queries[:, :, :, 0], keys, values, attn_mask=group.mask, scale=params.scale
        )[:, :, :, None]
    # Prefill of one sequence: its KV heads stand in for the batch, and are expanded to their heads without a copy.
    keys = keys[0, :, None].expand(kv_heads, heads_per_kv, -1, head_dim)
    values = values[0, :, None].expand(kv_heads, heads_per_kv, -1, head_dim)
    return F.scaled_dot_product_attention(
        queries[0], keys, values, attn_mask=group.mask, is_causal=group.mask is None, scale=params.scale
    )[None]


class DecodeBucket(NamedTuple):
    """Decoding sequences of like length, the longest first."""

    query_indices: Indices  # into the step's tokens
    table: Indices  # [rows, keys] of slots
    last_positions: Indices  # where each row's keys end


def decode_buckets(
    decodes: list[tuple[int, Indices]], max_keys: int, min_fill: float = MIN_FILL
) -> Iterator[DecodeBucket]:
    """Bucket (query index, slots) pairs by length. A bucket has at most `max_keys` keys, or one sequence."""
    decodes = sorted(decodes, key=lambda decode: -len(decode[1]))
    while decodes:
        longest = len(decodes[0][1])
        max_rows = max(1, max_keys // longest)
        alike = [decode for decode in decodes[:max_rows] if len(decode[1]) >= min_fill * longest]
        decodes = decodes[len(alike) :]
        query_indices, rows = zip(*alike, strict=True)
        last_positions = np.array([len(slots) - 1 for slots in rows])
        yield DecodeBucket(np.array(query_indices), _padded(rows, longest), last_positions)


def _padded(rows: Sequence[Indices], width: int) -> Indices:
    """Pad each row of slots to `width` with its own last slot: a masked NaN from another row would still spread."""
    table = np.empty((len(rows), width), dtype=np.int64)
    for row, slots in zip(table, rows, strict=True):
        row[: len(slots)] = slots
        row[len(slots) :] = slots[-1]
    return table


def first_key(position: Position, window: int | None, chunked: bool) -> Position:
    """The position of the first key that a query at this position attends to."""
    if not window:
        return position * 0
    if chunked:
        return position - position % window
    return (position - window + 1) * (position >= window)


def causal_mask(
    query_positions: Tensor, num_keys: int, window: int | None, dtype: torch.dtype, chunked: bool = False
) -> Tensor:
    """An additive mask [rows, 1, queries, keys], for positions [rows, queries]."""
    key_positions = torch.arange(num_keys, device=query_positions.device)
    query_positions = query_positions[:, None, :, None]
    hidden = key_positions > query_positions
    if window:
        hidden |= key_positions < first_key(query_positions, window, chunked)
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, -torch.inf)
