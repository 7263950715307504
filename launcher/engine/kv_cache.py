"""The KV cache: what each layer keeps, the tensors that hold it, and which of their slots are in use.

A slot holds one token's keys and values, at the same index in every layer. Many sequences may share it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import Indices
from gpuplan.planner.model.spec import ModelShape
from gpuplan.units import size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What one full or sliding-window attention layer caches, on one rank."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int | None = None  # None: full attention

    # Both kinds keep every token, even outside the window, so a sequence's cache can be cut anywhere.
    can_share_prefix: ClassVar[bool] = True
    can_rewind: ClassVar[bool] = True

    @cached_property
    def slot_bytes(self) -> int:
        return (
            2  # key and value
            * self.kv_heads
            * self.head_dim
            * self.dtype.itemsize
        )


def layer_specs(shape: ModelShape, dtype: torch.dtype, tensor_parallel: int) -> list[LayerSpec]:
    """A spec for each of the model's layers."""
    kv_heads = shape.kv_heads // tensor_parallel if shape.splits_heads else shape.kv_heads
    return [
        LayerSpec(kv_heads=kv_heads, head_dim=shape.head_dim, dtype=dtype, window=layer.window)
        for layer in shape.layers
    ]


@dataclass(frozen=True)
class LayerCache:
    spec: LayerSpec
    tensor: Tensor  # in the layout of the attention backend that allocated it


class KVCache:
    """One rank's KV cache. It owns a spec for every layer of the model, and a tensor for each layer of its stage.

    One scheduler assigns slots for all stages, so what the cache can do depends on the other stages' layers too.
    """

    def __init__(self, specs: Sequence[LayerSpec], own_layers: range) -> None:
        self.specs = specs
        self.own_layers = own_layers
        self.max_slot_bytes = max(specs[index].slot_bytes for index in own_layers)
        self.layers: dict[int, LayerCache] = {}  # by the layer's index in the model; empty until allocated

    @property
    def can_share_prefix(self) -> bool:
        """True if a sequence may start from the slots of another's first tokens."""
        return all(spec.can_share_prefix for spec in self.specs)

    @property
    def can_rewind(self) -> bool:
        """True if a sequence may drop its last tokens, and go on from the rest."""
        return all(spec.can_rewind for spec in self.specs)

    def allocate(self, num_slots: int, allocate_layer: Callable[[LayerSpec, int], Tensor]) -> None:
        """Replace the tensors with empty ones. The old ones go first, so that both are never held."""
        self.free()
        self.layers = {
            index: LayerCache(self.specs[index], allocate_layer(self.specs[index], num_slots))
            for index in self.own_layers
        }
        total_bytes = sum(layer.tensor.nbytes for layer in self.layers.values())
        logger.debug("KV cache: %d slots in %d layers, %s", num_slots, len(self.layers), size(total_bytes))

    def free(self) -> None:
        self.layers = {}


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

    def release(self, slots: Indices) -> None:
        self._ref_counts[slots] -= 1
        freed = slots[self._ref_counts[slots] == 0]
        self._free_stack[self.num_free : self.num_free + len(freed)] = freed[::-1]
        self.num_free += len(freed)
