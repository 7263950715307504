"""Paged attention for MLA, in which a prompt attends to keys and values that are expanded from the cached latents.

Absorbed into the query, the matrix makes every head as wide as the latent. That doubles the arithmetic of a pair of
tokens, and leaves room in a tile for one token only. So it suits decoding, and not a prompt.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams, Expansion
from gpuplan.launcher.engine.attention.paged import PagedBackend, PagedMetadata, cut_into_tiles, for_kernel
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Indices, StepInputs
from gpuplan.launcher.engine.kernels import attention as kernels
from gpuplan.launcher.engine.kv_cache import LayerCache
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.engine.transfers import upload

MIN_TOKENS = 64  # fewer do not repay expanding their whole context
MAX_PLANNED_KEYS = 16384  # beyond it, so few heads would fit in a call that the card would be idle


class Sizes(NamedTuple):
    """What is expanded at a time, so that it fits in the scratch."""

    heads: int
    keys: int
    value_dim: int

    @classmethod
    def within(cls, scratch_bytes: int, expansion: Expansion, rotary_dim: int, longest: int) -> "Sizes":
        """As many heads as leave room for the longest sequence."""
        _, heads, expanded_dim = expansion.matrix.shape
        key_dim = expansion.plain_dim + rotary_dim
        max_keys = scratch_bytes // ((expanded_dim + 2 * key_dim) * expansion.matrix.itemsize)  # for one head
        own_heads = kernels.largest_divisor(heads, max(1, max_keys // min(longest, MAX_PLANNED_KEYS)))
        return cls(own_heads, max_keys // own_heads, expanded_dim - expansion.plain_dim)


class Piece(NamedTuple):
    """Some prompts whose contexts are expanded together, one after another."""

    slots: Tensor
    tiles: Tensor
    inputs: StepInputs  # in which a token's row is where its context starts


class ExpandingMetadata(PagedMetadata):
    absorbed: PagedMetadata  # for the tokens that are in no piece
    pieces: list[Piece]


class ExpandingBackend(PagedBackend):
    def __init__(self, sizes: Sizes, device: torch.device, scratch_bytes: int) -> None:
        super().__init__(device, scratch_bytes)
        self.sizes = sizes
        self.blocks = kernels.prefill_blocks(sizes.value_dim)

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> PagedMetadata:
        whole = super().prepare(batch, inputs, table)
        if not whole.prefills:
            return whole
        contexts = [segment.slots for segment in table.segments(batch) if segment.num_tokens > 1]
        expanded = {
            tokens: slots
            for tokens, slots in zip(whole.prefills, contexts, strict=True)
            if len(tokens) >= MIN_TOKENS and len(slots) <= self.sizes.keys
        }
        metadata = ExpandingMetadata(inputs, table, whole.decode_tiles, whole.prefills)
        others = [tokens for tokens in whole.prefills if tokens not in expanded]
        metadata.absorbed = PagedMetadata(inputs, table, whole.decode_tiles, others)
        metadata.pieces = [self._piece(prompts, inputs) for prompts in self._grouped(expanded)]
        return metadata

    def _grouped(self, contexts: dict[range, Indices]) -> Iterator[dict[range, Indices]]:
        group: dict[range, Indices] = {}
        for tokens, slots in contexts.items():
            if sum(map(len, group.values())) + len(slots) > self.sizes.keys:
                yield group
                group = {}
            group[tokens] = slots
        if group:
            yield group

    def _piece(self, contexts: dict[range, Indices], inputs: StepInputs) -> Piece:
        starts = np.zeros(len(inputs.tokens), dtype=np.int64)
        start = 0
        for tokens, slots in contexts.items():
            starts[tokens.start : tokens.stop] = start
            start += len(slots)
        return Piece(
            slots=upload(np.concatenate(list(contexts.values())), self.device),
            tiles=cut_into_tiles(list(contexts), self.blocks.tile_tokens(1), self.device),
            inputs=inputs._replace(rows=upload(starts, self.device)),
        )

    def forward_latent(
        self, cache: LayerCache, query: Tensor, key: Tensor, params: AttentionParams, metadata: PagedMetadata
    ) -> Tensor:
        if not isinstance(metadata, ExpandingMetadata) or not metadata.pieces:
            return super().forward_latent(cache, query, key, params, metadata)
        assert params.expansion is not None
        output = super().forward_latent(cache, query, key, params, metadata.absorbed).contiguous()
        query = for_kernel(query, cache.spec.dtype)
        for piece in metadata.pieces:
            cached = cache.spec.from_cache(cache.tensor.flatten(1).index_select(0, piece.slots))
            table = torch.arange(len(cached), dtype=torch.int32, device=self.device)[:, None]
            for first in range(0, query.shape[1], self.sizes.heads):
                heads = slice(first, first + self.sizes.heads)
                expanded = _expanded(cached, params.expansion, heads)
                tensors = (query[:, heads], expanded, output[:, heads], table)
                kernels.attend(*tensors, piece.inputs, piece.tiles, params, self.blocks, is_decode=False)
                del expanded, tensors
        return output


def _expanded(cached: Tensor, expansion: Expansion, heads: slice) -> Tensor:
    """Turn [keys, latent and rotary part] into a plain cache of [keys, key or value, heads, key_dim]."""
    matrix, plain_dim = expansion
    own = matrix[:, heads]
    latents, rotary = cached[:, : len(own)], cached[:, len(own) :]
    both = (latents @ own.flatten(1)).unflatten(1, own.shape[1:])
    expanded = cached.new_empty((len(cached), 2, own.shape[1], plain_dim + rotary.shape[1]))
    expanded[:, 0, :, :plain_dim] = both[..., :plain_dim]
    expanded[:, 0, :, plain_dim:] = rotary[:, None]
    expanded[:, 1, :, : both.shape[2] - plain_dim] = both[..., plain_dim:]
    return expanded
