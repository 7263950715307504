"""Attention for a CPU in float32. Gathering the cache costs more than attending to it, so decode reads it in place."""

import sys
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.attention.sdpa import EagerMetadata, SdpaBackend, SdpaMetadata, causal_mask, decode_buckets
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Indices, Segment, StepInputs
from gpuplan.launcher.engine.kv_cache import KVCache, LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable

QUERY_TILE = 64
MIN_FILL = 0.9  # a bucket costs only a softmax here, so less padding pays


class _SparseDecode:
    """Decode as sparse products. The score matrix has a row for each query and head, and an entry for each key."""

    def __init__(self, decodes: list[tuple[int, Indices]], cache: LayerCache, heads: int) -> None:
        _, kv_heads, num_slots, _ = cache.tensor.shape
        buckets = list(decode_buckets(decodes, max_keys=sys.maxsize, min_fill=MIN_FILL))
        tables = [bucket.table for bucket in buckets]
        widths = [table.shape[1] for table in tables]
        self.query_indices = torch.from_numpy(np.concatenate([bucket.query_indices for bucket in buckets]))
        self.step_order = self.query_indices.argsort()

        head_offsets = np.arange(heads)[:, None] // (heads // kv_heads) * num_slots
        self.columns = torch.from_numpy(np.concatenate([(table[:, None] + head_offsets).ravel() for table in tables]))
        row_lengths = np.repeat(widths, [heads * len(table) for table in tables])
        self.row_starts = torch.from_numpy(np.concatenate(([0], np.cumsum(row_lengths))))
        masks = (
            causal_mask(torch.from_numpy(bucket.last_positions[:, None]), width, None, cache.spec.dtype)
            for bucket, width in zip(buckets, widths, strict=True)
        )
        self.mask = torch.cat([mask.expand(-1, heads, -1, -1).flatten() for mask in masks])
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            size = (len(row_lengths), kv_heads * num_slots)
            self.scores = torch.sparse_csr_tensor(
                self.row_starts, self.columns, self.mask.clone(), size, check_invariants=False
            )
        self.weights = self.scores.values()
        pieces = self.weights.split([heads * table.size for table in tables])
        self.bucket_weights = [piece.view(-1, width) for piece, width in zip(pieces, widths, strict=True)]

    def attend(self, cache: LayerCache, query: Tensor, scale: float) -> Tensor:
        """Take all of the step's queries, and return a result for each of `query_indices`."""
        keys, values = cache.tensor.view(2, -1, cache.spec.head_dim)
        query = query.index_select(0, self.query_indices)
        self.weights.copy_(self.mask)
        torch.sparse.sampled_addmm(self.scores, query.flatten(0, 1), keys.T, alpha=scale, out=self.scores)
        for weights in self.bucket_weights:
            torch.softmax(weights, -1, out=weights)
        output = F.embedding_bag(
            self.columns, values, self.row_starts, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )
        return output.view(query.shape)


class _SplitBatch:
    """A batch divided into decode and prefill, for layers with one number of heads."""

    def __init__(self, segments: list[Segment], cache: LayerCache, heads: int) -> None:
        decodes = []
        self.prefills: list[tuple[slice, Tensor]] = []  # each one's query indices and slots
        start = 0
        for segment in segments:
            if segment.num_tokens == 1:
                decodes.append((start, segment.slots))
            else:
                self.prefills.append((slice(start, start + segment.num_tokens), torch.from_numpy(segment.slots)))
            start += segment.num_tokens
        self.decode = _SparseDecode(decodes, cache, heads) if decodes else None

        # Any prefill tile's causal mask is a bottom-right corner of this one.
        width = max((len(slots) for _, slots in self.prefills), default=0)
        positions = torch.arange(width - QUERY_TILE, width).repeat_interleave(heads // cache.spec.kv_heads)
        self.tile_mask = causal_mask(positions[None], width, None, cache.spec.dtype)[0, 0]


class CpuMetadata(EagerMetadata):
    def __init__(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> None:
        super().__init__(batch, inputs, table)
        self._new_rows: dict[torch.Size, Tensor] = {}
        self._splits: dict[tuple[int, int], _SplitBatch] = {}

    def new_rows(self, cache: LayerCache) -> Tensor:
        """The rows of the flattened cache that the step writes, token by token."""
        layout = cache.tensor.shape
        if layout not in self._new_rows:
            self._new_rows[layout] = _flat_rows(cache, self.new_slots).T.flatten()
        return self._new_rows[layout]

    def split(self, cache: LayerCache, heads: int) -> _SplitBatch:
        kind = (heads, cache.spec.kv_heads)
        if kind not in self._splits:
            self._splits[kind] = _SplitBatch(self.segments, cache, heads)
        return self._splits[kind]


class CpuBackend(SdpaBackend):
    """A layer's cache is [key or value, KV heads, slots, head_dim], so that one head's slots lie together.

    Layers that are more than plainly causal are gathered from that, and attend as in `SdpaBackend`.
    """

    def allocate(self, spec: LayerSpec, num_slots: int) -> Tensor:
        return torch.zeros((spec.planes, spec.kv_heads, num_slots, spec.head_dim), dtype=spec.dtype, device=self.device)

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> CpuMetadata:
        return CpuMetadata(batch, inputs, table)

    def graph_keys(self, batch: ForwardBatch, padded_rows: int, kv_cache: KVCache) -> None:
        """Always None: a CPU has no graphs."""

    def _store(self, cache: LayerCache, new: Tensor, metadata: SdpaMetadata) -> None:
        assert isinstance(metadata, CpuMetadata)
        head_dim = cache.spec.head_dim
        cache.tensor.view(-1, head_dim).index_copy_(0, metadata.new_rows(cache), new.view(-1, head_dim))

    def gather(self, cache: LayerCache, slots: Tensor) -> Tensor:
        gathered = cache.tensor.view(-1, cache.spec.head_dim).index_select(0, _flat_rows(cache, slots).flatten())
        return gathered.view(cache.spec.planes, cache.spec.kv_heads, len(slots), -1).permute(2, 0, 1, 3)

    def _attend(self, cache: LayerCache, query: Tensor, params: AttentionParams, metadata: SdpaMetadata) -> Tensor:
        assert isinstance(metadata, CpuMetadata)
        if cache.spec.latent_dim or not params.is_plain(metadata.batch.max_seq_len):
            return super()._attend(cache, query, params, metadata)
        split = metadata.split(cache, heads=query.shape[1])
        decode = split.decode
        if decode and not split.prefills:
            return decode.attend(cache, query, params.scale).index_select(0, decode.step_order)
        output = torch.empty(query.shape, dtype=query.dtype)
        if decode:
            output[decode.query_indices] = decode.attend(cache, query, params.scale)
        for indices, slots in split.prefills:
            self._prefill(cache, query[indices], slots, split.tile_mask, params.scale, out=output[indices])
        return output

    def _prefill(
        self, cache: LayerCache, query: Tensor, slots: Tensor, tile_mask: Tensor, scale: float, out: Tensor
    ) -> None:
        """Attend for one sequence, in tiles of queries, so that a tile reads no key beyond its last query."""
        num_queries, heads, head_dim = query.shape
        kv_heads = cache.spec.kv_heads
        heads_per_kv = heads // kv_heads
        num_computed_tokens = len(slots) - num_queries
        keys, values = self.gather(cache, slots).permute(1, 2, 0, 3)[:, None]
        # The heads that share a KV head stand in for more queries.
        folded = query.unflatten(1, (kv_heads, -1)).transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
        for start in range(0, num_queries, QUERY_TILE):
            stop = min(num_queries, start + QUERY_TILE)
            num_keys = num_computed_tokens + stop
            tile = F.scaled_dot_product_attention(
                folded[:, :, start * heads_per_kv : stop * heads_per_kv],
                keys[:, :, :num_keys],
                values[:, :, :num_keys],
                attn_mask=tile_mask[-(stop - start) * heads_per_kv :, -num_keys:],
                scale=scale,
            )
            target = out[start:stop].unflatten(1, (kv_heads, heads_per_kv))
            target.copy_(tile[0].unflatten(1, (-1, heads_per_kv)).transpose(0, 1))


def _flat_rows(cache: LayerCache, slots: Tensor) -> Tensor:
    """Where these slots lie in the cache flattened to rows of head_dim, as [planes * KV heads, slots]."""
    planes, kv_heads, num_slots, _ = cache.tensor.shape
    return torch.arange(0, planes * kv_heads * num_slots, num_slots)[:, None] + slots
