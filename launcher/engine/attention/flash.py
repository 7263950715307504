"""All of a step's sequences in one call of the flash kernel, which needs CUDA, Ampere or later, and 16 bits."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.attention.sdpa import EagerMetadata, SdpaBackend, SdpaMetadata
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment, StepInputs
from gpuplan.launcher.engine.kv_cache import LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable

MAX_HEAD_DIM = 256  # of the flash kernel


class _VarlenCall(NamedTuple):
    query_indices: slice  # into the step's tokens
    slots: Tensor  # of its sequences, end to end
    # The rest are `varlen_attn`'s arguments, in its order.
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class FlashMetadata(EagerMetadata):
    def __init__(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> None:
        super().__init__(batch, inputs, table)
        self._calls: dict[int, list[_VarlenCall]] = {}

    def calls(self, max_keys: int) -> list[_VarlenCall]:
        """The step's sequences in order, in as few calls as keep each within `max_keys`."""
        if max_keys not in self._calls:
            self._calls[max_keys] = list(self._build_calls(max_keys))
        return self._calls[max_keys]

    def _build_calls(self, max_keys: int) -> Iterator[_VarlenCall]:
        segments: list[Segment] = []
        start = num_keys = 0
        for segment in self.segments:
            if segments and num_keys + len(segment.slots) > max_keys:
                call = self._build_call(start, segments)
                yield call
                start = call.query_indices.stop
                segments = []
                num_keys = 0
            segments.append(segment)
            num_keys += len(segment.slots)
        yield self._build_call(start, segments)

    def _build_call(self, start: int, segments: list[Segment]) -> _VarlenCall:
        query_lengths = [segment.num_tokens for segment in segments]
        key_lengths = [len(segment.slots) for segment in segments]
        return _VarlenCall(
            query_indices=slice(start, start + sum(query_lengths)),
            cu_seqlens_q=self.upload(np.cumsum([0, *query_lengths], dtype=np.int32)),
            cu_seqlens_k=self.upload(np.cumsum([0, *key_lengths], dtype=np.int32)),
            slots=self.upload(np.concatenate([segment.slots for segment in segments])),
            max_seqlen_q=max(query_lengths),
            max_seqlen_k=max(key_lengths),
        )


class FlashBackend(SdpaBackend):
    """Has SDPA's layout, and leaves to SDPA the CUDA graphs and the layers that are more than plainly causal."""

    @staticmethod
    def takes(spec: LayerSpec) -> bool:
        """False for MLA, and for heads that are too wide for the kernel."""
        return spec.head_dim <= MAX_HEAD_DIM and not spec.latent_dim

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> FlashMetadata:
        return FlashMetadata(batch, inputs, table)

    def _attend(self, cache: LayerCache, query: Tensor, params: AttentionParams, metadata: SdpaMetadata) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if not isinstance(metadata, FlashMetadata) or not self.takes(cache.spec):
            return super()._attend(cache, query, params, metadata)
        if not params.is_plain(metadata.batch.max_seq_len):
            return super()._attend(cache, query, params, metadata)
        # The kernel aligns its causal mask with each sequence's last key, as a cache needs.
        options: dict[str, Any] = {"scale": params.scale, "window_size": (-1, 0)}
        if _takes_enable_gqa(varlen_attn):
            options["enable_gqa"] = query.shape[1] != cache.spec.kv_heads
        pieces: list[Any] = []
        for call in metadata.calls(self._max_keys(cache.spec)):
            keys, values = self.gather(cache, call.slots).unbind(1)
            pieces.append(varlen_attn(query[call.query_indices].contiguous(), keys, values, *call[2:], **options))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


@functools.cache
def _takes_enable_gqa(varlen_attn: Callable[..., Any]) -> bool:
    """False for torch 2.11, which has no such keyword and takes grouped heads unasked."""
    return "enable_gqa" in inspect.signature(varlen_attn).parameters
