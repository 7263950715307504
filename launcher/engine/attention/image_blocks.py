"""Attention for a model whose image tokens also see the later tokens of their own image, as Gemma 3's do.

Every backend is causal. So it runs first, and then the results of those tokens are computed again from its cache.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.attention.sdpa import first_key
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.kv_cache import LayerCache
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention


class ImageBlock(NamedTuple):
    """An unbroken run of image tokens. The scheduler never divides one between steps."""

    tokens: slice  # of the step
    table_row: int
    positions: range


def image_blocks(batch: ForwardBatch) -> Iterator[ImageBlock]:
    query_ends = np.cumsum(batch.query_lens)
    for span in batch.images:
        for run in np.split(span.indices, np.flatnonzero(np.diff(span.indices) > 1) + 1):
            first, stop = int(run[0]), int(run[-1]) + 1
            sequence = np.searchsorted(query_ends, first, side="right")
            offset = int(batch.seq_lens[sequence] - query_ends[sequence])
            yield ImageBlock(slice(first, stop), int(batch.rows[sequence]), range(first + offset, stop + offset))


def attend_in_block(
    backend: AttentionBackend[Any],
    cache: LayerCache,
    table: SlotTable,
    block: ImageBlock,
    query: Tensor,
    params: AttentionParams,
) -> Tensor:
    """The block's results, [tokens, heads, head_dim]. `query` is the whole step's, whose keys are in the cache."""
    if not params.fusable:
        raise UnknownAttention("its images need a mask of their own, and its scores more than a mask")
    start, stop = block.positions.start, block.positions.stop
    first = first_key(start, params.window, params.chunked)
    cached = backend.gather(cache, table.tensor[block.table_row, first:stop].long())
    queries = query[block.tokens].to(cached.dtype).unflatten(1, (cache.spec.kv_heads, -1)).permute(1, 2, 0, 3)
    keys, values = cached.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, queries.shape[1], -1, -1)
    mask = None
    if params.window:
        positions = torch.arange(first, stop, device=query.device)
        mask = positions >= first_key(positions[start - first :, None], params.window, params.chunked)
    output = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=params.scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)
