"""The KV cache and the recurrent states: what each layer keeps, the tensors that hold it, and which slots are in use.

A slot holds one token's keys and values, at the same index in every layer. Many sequences may share it. Windowed layers
may have slots of their own, which are fewer.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import FIRST_STATE, Indices
from gpuplan.launcher.engine.packed.linear import FP8_MAX
from gpuplan.planner.model.spec import ModelShape
from gpuplan.units import size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One attention layer on one rank. `AttentionShape` explains the fields."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int | None = None  # None: full attention
    chunked: bool = False
    latent_dim: int = 0
    is_fp8: bool = False  # the cache holds e4m3 with no scale, as bytes: before Ada, Triton has no such type

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_fp8 else self.dtype

    def to_cache(self, new: Tensor) -> Tensor:
        return new.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8) if self.is_fp8 else new

    def from_cache(self, cached: Tensor) -> Tensor:
        return cached.view(torch.float8_e4m3fn).to(self.dtype) if self.is_fp8 else cached

    @property
    def planes(self) -> int:
        """2 for a key and a value, or 1 if the key is the value too."""
        return 1 if self.latent_dim else 2

    @cached_property
    def slot_bytes(self) -> int:
        """Of a slot that has been gathered."""
        return self.planes * self.kv_heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class CacheSize:
    """The size of a cache. As a command to a rank, it means: replace yours with an empty one."""

    num_slots: int
    max_num_seqs: int
    max_seq_len: int  # as planned; the slot table grows for a longer sequence
    num_window_slots: int | None = None  # None: windowed layers have the same slots as the others
    num_snapshots: int = 0


@dataclass(frozen=True)
class LayerCache:
    spec: LayerSpec
    tensor: Tensor  # in the layout of the attention backend that allocated it


class KVCache:
    """Owns the tensors of one stage's attention layers and recurrent layers, on one rank."""

    def __init__(self, shape: ModelShape, own_layers: range, dtype: torch.dtype, tensor_parallel: int) -> None:
        shards = tensor_parallel if shape.splits_heads else 1
        self.specs: dict[int, LayerSpec] = {}  # by the layer's index in the model
        self._sources: dict[int, int] = {}  # of the layers that read another's cache
        for index in own_layers:
            attention = shape.layers[index].attention
            if attention is None:
                continue
            self.specs[index] = LayerSpec(
                heads=attention.heads // shards,
                kv_heads=attention.kv_heads // shards,
                head_dim=attention.head_dim,
                dtype=dtype,
                window=shape.layers[index].window,
                chunked=attention.chunked,
                latent_dim=attention.latent_dim,
            )
            if attention.shares_kv_of is not None:
                self._sources[index] = attention.shares_kv_of
        self.max_slot_bytes = max((spec.slot_bytes for spec in self.specs.values()), default=0)
        self.state_shapes = [state for index in own_layers for state in shape.layers[index].states]
        # Both are in order of use, and empty until allocated.
        self.layers: dict[int, LayerCache] = {}
        self.states: list[Tensor] = []  # each is float32, with a row for each state

    def use_fp8(self, is_fp8: bool) -> None:
        """Say what the next allocation holds."""
        self.specs = {index: replace(spec, is_fp8=is_fp8) for index, spec in self.specs.items()}

    def allocate(
        self, cache: CacheSize, allocate_layer: Callable[[LayerSpec, int], Tensor], device: torch.device
    ) -> None:
        """Replace the tensors with empty ones. The old ones go first, so that both are never held."""
        self.free()
        for index, spec in self.specs.items():
            if index in self._sources:
                self.layers[index] = LayerCache(spec, self.layers[self._sources[index]].tensor)
                continue
            num_slots = cache.num_window_slots if spec.window and cache.num_window_slots else cache.num_slots
            self.layers[index] = LayerCache(spec, allocate_layer(spec, num_slots + 1))  # and the slot table's spare
        num_states = FIRST_STATE + cache.max_num_seqs + cache.num_snapshots
        self.states = [torch.zeros((num_states, *shape), device=device) for shape in self.state_shapes]
        logger.debug("KV cache: %s, %s", cache, size(self.total_bytes))

    @property
    def total_bytes(self) -> int:
        own = [layer.tensor for index, layer in self.layers.items() if index not in self._sources]
        return sum(tensor.nbytes for tensor in (*own, *self.states))

    def free(self) -> None:
        self.layers = {}
        self.states = []


class SlotAllocator:
    """Hands out slots, and counts each one's references. It lives with the scheduler, on the driver rank."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_free = capacity
        self._free_stack = np.arange(capacity, dtype=np.int64)[::-1].copy()
        self._ref_counts = np.zeros(capacity, dtype=np.int32)

    def allocate(self, count: int) -> Indices:
        self.num_free -= count
        slots = self._free_stack[self.num_free : self.num_free + count][::-1].copy()
        self._ref_counts[slots] = 1
        return slots

    def peek(self, max_count: int) -> Indices:
        """Some of the free slots, which stay free."""
        return self._free_stack[max(0, self.num_free - max_count) : self.num_free].copy()

    def share(self, slots: Indices) -> None:
        self._ref_counts[slots] += 1

    def is_shared(self, slot: int) -> bool:
        return bool(self._ref_counts[slot] > 1)

    def release(self, slots: Indices) -> None:
        self._ref_counts[slots] -= 1
        freed = slots[self._ref_counts[slots] == 0]
        self._free_stack[self.num_free : self.num_free + len(freed)] = freed[::-1]
        self.num_free += len(freed)
