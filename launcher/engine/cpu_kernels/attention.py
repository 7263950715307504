"""Call the paged attention of attention.c."""

import ctypes
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.cpu_kernels.build import load_library
from gpuplan.launcher.engine.forward_batch import Indices, StepInputs

_POINTERS = (
    *("query", "key", "value", "output", "cache", "table"),
    *("rows", "positions", "new_slots", "tiles", "slopes", "sinks"),
)
_SIZES = (
    "query_stride",
    "key_stride",
    "value_stride",
    "num_tokens",
    "num_tiles",
    "heads",
    "kv_heads",
    "head_dim",
    "planes",
    "num_slots",
    "table_width",
    "window",
    "chunked",
)


class Arguments(ctypes.Structure):
    """The struct of the same name in attention.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
        ("threads", ctypes.c_int),
    )


def query_tiles(query_lens: Indices, group: int, dtype: torch.dtype) -> Tensor:
    """Cut each sequence's query rows into tiles, as [first row, number of rows]. `group` heads share a KV head."""
    tile_rows = ctypes.c_int.in_dll(load_library("attention", dtype), "tile_rows").value
    bounds = group * np.concatenate(([0], np.cumsum(query_lens)))
    tiles = [
        (first, min(tile_rows, end - first))
        for start, end in pairwise(bounds.tolist())
        for first in range(start, end, tile_rows)
    ]
    return torch.tensor(tiles[::-1])  # a prompt's longest tiles start first, so that the threads end together


def paged_attention(
    cache: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    inputs: StepInputs,
    table: Tensor,
    tiles: Tensor,
) -> Tensor:
    """Write the keys and values to `cache`, which is [KV heads, slots, key or value, head_dim], and attend."""
    num_tokens, heads, head_dim = query.shape
    kv_heads, num_slots, planes, _ = cache.shape
    dtype = cache.dtype
    query, key, value = (_by_token(tensor, dtype) for tensor in (query, key, value))
    slopes, sinks = (None if tensor is None else tensor.float() for tensor in (params.slopes, params.sinks))
    output = query.new_empty(query.shape)
    tensors = (query, key, value, output, cache, table, inputs.rows, inputs.positions, inputs.new_slots, tiles)
    arguments = Arguments(
        *map(Tensor.data_ptr, tensors),
        slopes=None if slopes is None else slopes.data_ptr(),
        sinks=None if sinks is None else sinks.data_ptr(),
        query_stride=query.stride(0),
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        num_tokens=num_tokens,
        num_tiles=tiles.shape[0],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        planes=planes,
        num_slots=num_slots,
        table_width=table.shape[1],
        window=params.window or 0,
        chunked=params.chunked,
        scale=params.scale,
        softcap=params.softcap or 0,
        threads=torch.get_num_threads(),
    )
    load_library("attention", dtype).attend(ctypes.byref(arguments))
    return output


def _by_token(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """The same [tokens, heads, head_dim] in this dtype, with each token's heads contiguous."""
    is_readable = heads.dtype == dtype and heads.stride()[1:] == (heads.shape[2], 1)
    return heads if is_readable else heads.to(dtype).contiguous()
