"""Attention for a CPU, by a C kernel that reads the cache in place: one call a layer."""

from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.cpu_kernels.attention import paged_attention, query_tiles
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Indices, StepInputs
from gpuplan.launcher.engine.kv_cache import KVCache, LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable


@dataclass
class CompiledMetadata:
    inputs: StepInputs
    table: Tensor
    query_lens: Indices
    tiles: dict[int, Tensor] = field(default_factory=dict)  # by the number of heads that share a KV head


class CompiledBackend(AttentionBackend[CompiledMetadata]):
    """Takes any `AttentionParams`. A layer's cache is [KV heads, slots, key or value, head_dim]."""

    def allocate(self, spec: LayerSpec, num_slots: int) -> Tensor:
        if spec.head_dim * spec.dtype.itemsize % 4:
            raise ValueError("the kernel reads bfloat16 in pairs, and a head's size is odd")
        return torch.zeros((spec.kv_heads, num_slots, spec.planes, spec.head_dim), dtype=spec.dtype, device=self.device)

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> CompiledMetadata:
        return CompiledMetadata(inputs, table.tensor, batch.query_lens)

    def forward(
        self,
        cache: LayerCache,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: CompiledMetadata,
    ) -> Tensor:
        group = query.shape[1] // cache.spec.kv_heads
        if group not in metadata.tiles:
            metadata.tiles[group] = query_tiles(metadata.query_lens, group, cache.spec.dtype)
        tiles = metadata.tiles[group]
        return paged_attention(cache.tensor, query, key, value, params, metadata.inputs, metadata.table, tiles)

    def gather(self, cache: LayerCache, slots: Tensor) -> Tensor:
        return cache.tensor.index_select(1, slots).permute(1, 2, 0, 3)

    def graph_keys(self, batch: ForwardBatch, padded_rows: int, kv_cache: KVCache) -> None:
        """Always None: a CPU has no graphs."""

    def prepare_graph(self, inputs: StepInputs, table: SlotTable, num_keys: int) -> NoReturn:
        raise NotImplementedError("a CPU has no graphs")
