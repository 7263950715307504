"""Attention by Triton kernels that read the cache in place: at most four launches a layer, whatever the step holds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.forward_batch import ForwardBatch, StepInputs
from gpuplan.launcher.engine.kernels import attention as kernels
from gpuplan.launcher.engine.kv_cache import KVCache, LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.engine.transfers import upload


class PagedMetadata:
    """A step's tokens, cut into the kernel's tiles: [tiles, 2], of a first token and a number of tokens."""

    def __init__(
        self, inputs: StepInputs, table: SlotTable, decode_tiles: Tensor | None, prefills: list[range]
    ) -> None:
        self.inputs = inputs
        self.table = table.tensor
        self.decode_tiles = decode_tiles
        self.prefills = prefills  # the tokens of each sequence that has more than one
        self._prefill_tiles: dict[int, Tensor] = {}

    def prefill_tiles(self, tile_tokens: int) -> Tensor:
        if tile_tokens not in self._prefill_tiles:
            self._prefill_tiles[tile_tokens] = cut_into_tiles(self.prefills, tile_tokens, self.table.device)
        return self._prefill_tiles[tile_tokens]


def cut_into_tiles(prefills: Sequence[range], tile_tokens: int, device: torch.device) -> Tensor:
    tiles = [
        (first, min(tile_tokens, tokens.stop - first))
        for tokens in prefills
        for first in reversed(tokens[::tile_tokens])  # those with the most keys start first
    ]
    return upload(np.array(tiles, dtype=np.int32), device)


class PagedBackend(AttentionBackend[PagedMetadata]):
    """Takes any `AttentionParams`. A layer's cache is [slots, key or value, KV heads, head_dim]."""

    def allocate(self, spec: LayerSpec, num_slots: int) -> Tensor:
        size = (num_slots, spec.planes, spec.kv_heads, spec.head_dim)
        return torch.zeros(size, dtype=spec.cache_dtype, device=self.device)

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> PagedMetadata:
        tiles = np.column_stack((np.cumsum(batch.query_lens) - batch.query_lens, batch.query_lens)).astype(np.int32)
        is_decode = batch.query_lens == 1
        decode_tiles = upload(tiles[is_decode], self.device) if is_decode.any() else None
        prefills = [range(first, first + num_tokens) for first, num_tokens in tiles[~is_decode].tolist()]
        return PagedMetadata(inputs, table, decode_tiles, prefills)

    def forward(
        self,
        cache: LayerCache,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: PagedMetadata,
    ) -> Tensor:
        query, key, value = (for_kernel(tensor, cache.spec.dtype) for tensor in (query, key, value))
        spec = cache.spec
        kernels.store(cache.tensor, spec.to_cache(key), spec.to_cache(value), metadata.inputs.new_slots)
        output = query.new_empty((*query.shape[:2], spec.latent_dim or spec.head_dim))
        shared = (query, cache.tensor, output, metadata.table, metadata.inputs)
        heads_per_kv = query.shape[1] // spec.kv_heads
        if metadata.prefills:
            blocks = kernels.prefill_blocks(output.shape[-1])
            tiles = metadata.prefill_tiles(blocks.tile_tokens(heads_per_kv))
            kernels.attend(*shared, tiles, params, blocks, is_decode=False)
        if metadata.decode_tiles is not None:
            blocks = kernels.decode_blocks(heads_per_kv, output.shape[-1])
            kernels.attend(*shared, metadata.decode_tiles, params, blocks, is_decode=True)
        return output

    def graph_keys(self, batch: ForwardBatch, padded_rows: int, kv_cache: KVCache) -> int:
        """Always 0: the kernel reads the lengths on the device, so one graph serves them all."""
        return 0

    def prepare_graph(self, inputs: StepInputs, table: SlotTable, num_keys: int) -> PagedMetadata:
        tokens = torch.arange(len(inputs.tokens), dtype=torch.int32, device=self.device)
        return PagedMetadata(inputs, table, torch.stack((tokens, torch.ones_like(tokens)), dim=1), prefills=[])


def for_kernel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype and tensor.stride(-1) == 1:
        return tensor
    return tensor.to(dtype).contiguous()
