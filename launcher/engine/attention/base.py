"""What the model runner and CUDA graphs need of an attention backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import ForwardBatch, StepInputs
from gpuplan.launcher.engine.kv_cache import KVCache, LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable


class Expansion(NamedTuple):
    """MLA's matrix, which turns a cached latent into each head's key, but for its rotary part, and value."""

    matrix: Tensor  # [latent_dim, heads, plain_dim + value_dim]
    plain_dim: int


@dataclass(frozen=True)
class AttentionParams:
    """How a layer turns queries and keys into scores."""

    scale: float
    window: int | None = None
    chunked: bool = False  # the window starts again at each multiple of its size
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi, one a head. This and `sinks` are contiguous
    sinks: Tensor | None = None  # for each head, the score of a key that is in every softmax and has no value
    expansion: Expansion | None = None

    @property
    def fusable(self) -> bool:
        return self.softcap is None and self.slopes is None and self.sinks is None

    def is_plain(self, num_keys: int) -> bool:
        """True if, over this many keys, it is causal attention and nothing more."""
        return self.fusable and (self.window or num_keys) >= num_keys


Metadata = TypeVar("Metadata")


class AttentionBackend(ABC, Generic[Metadata]):
    """Owns the layout of the KV cache's tensors, and the metadata with which a step reads and writes them.

    Nothing else looks inside either. A backend keeps no state between steps: the runner calls `prepare` once a
    step, passes the result to `forward` in every layer, and then drops it.
    """

    def __init__(self, device: torch.device, scratch_bytes: int) -> None:
        self.device = device
        self.scratch_bytes = scratch_bytes  # what the plan allows for one call's temporary tensors

    @abstractmethod
    def allocate(self, spec: LayerSpec, num_slots: int) -> Tensor:
        """One layer's cache. It is zeroed, so that the memory is really held from now on."""

    @abstractmethod
    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> Metadata:
        """The metadata that all layers of this step share. The table holds the batch's slots already."""

    @abstractmethod
    def forward(
        self, cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, metadata: Metadata
    ) -> Tensor:
        """Write the step's keys and values, then attend. Inputs and result are [tokens, heads, head_dim].

        For MLA `value` is `key` again, and only the first `latent_dim` elements of a head's result mean anything.
        All writes must come before any read: a sequence may share a prefix that this very step computes.
        """

    def gather(self, cache: LayerCache, slots: Tensor) -> Tensor:
        """Copy these slots out, as [slots, key or value, KV heads, head_dim]. Most backends lay their cache out so."""
        return cache.spec.from_cache(cache.tensor.index_select(0, slots))

    def forward_latent(
        self, cache: LayerCache, query: Tensor, key: Tensor, params: AttentionParams, metadata: Metadata
    ) -> Tensor:
        """MLA, for the model's own queries and a `key` that is the latent and the rotary part.

        The matrix that would expand a latent into each head's key is applied to the query instead, and the one for the
        value to the result. What is left is multi-query attention.
        """
        assert params.expansion is not None
        matrix, plain_dim = params.expansion
        by_head = matrix.transpose(0, 1)
        absorbed = query[..., :plain_dim].transpose(0, 1) @ by_head[..., :plain_dim].mT
        query = torch.cat((absorbed.transpose(0, 1), query[..., plain_dim:]), dim=-1)
        mixed = self.forward(cache, query, key, key, params, metadata)[..., : len(matrix)]
        return (mixed.transpose(0, 1).to(matrix.dtype) @ by_head[..., plain_dim:]).transpose(0, 1)

    @abstractmethod
    def graph_keys(self, batch: ForwardBatch, padded_rows: int, kv_cache: KVCache) -> int | None:
        """The keys a row for which this decode batch's CUDA graph is captured. None if it should run eagerly.

        A graph is captured for each such number, so there should be few.
        """

    @abstractmethod
    def prepare_graph(self, inputs: StepInputs, table: SlotTable, num_keys: int) -> Metadata:
        """`prepare` for a decode step within a capture.

        A replay sees new values in `inputs` and in the table, so neither this nor `forward` may read them on the host.
        """


NewBackend = Callable[[torch.device, int], AttentionBackend[Any]]


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
