"""All of a step's rows in one call of the flash kernel, which needs CUDA, Ampere or later, and 16 bits."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.sdpa import AttentionParams, StepAttention
from gpuplan.launcher.engine.forward_batch import Segment

# The queries' places in the step; the rows' slots end to end; where each row's queries and keys begin; their most.
_Call = tuple[slice, Tensor, Tensor, Tensor, int, int]


@functools.cache
def _takes_enable_gqa(varlen_attn: Callable[..., Any]) -> bool:
    """torch 2.11 has no such keyword, and takes grouped heads unasked."""
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


class VarlenAttention(StepAttention):
    _calls: list[_Call] | None = None

    def _attend(self, pool: Tensor, query: Tensor, scores: AttentionParams) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if not scores.is_plain(self.step.longest):
            return super()._attend(pool, query, scores)
        if self._calls is None:
            self._calls = list(self._packed(self.max_keys(pool)))
        # The kernel aligns its causal mask with each row's last key, as a cache needs.
        options: dict[str, Any] = {"scale": scores.scale, "window_size": (-1, 0)}
        if _takes_enable_gqa(varlen_attn):
            options["enable_gqa"] = query.shape[1] != pool.shape[2]
        pieces = []
        for queries, slots, *bounds in self._calls:
            keys, values = self._gather(pool, slots).unbind(1)
            pieces.append(varlen_attn(query[queries].contiguous(), keys, values, *bounds, **options))  # type: ignore[arg-type]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)  # type: ignore[arg-type,return-value]

    def _packed(self, max_keys: int) -> Iterator[_Call]:
        """As many rows a call as the scratch has room for the keys of."""
        rows: list[Segment] = []
        start = n_keys = 0
        for segment in self.step.segments:
            if rows and n_keys + len(segment.slots) > max_keys:
                yield (call := self._call(start, rows))
                rows, start, n_keys = [], call[0].stop, 0
            rows.append(segment)
            n_keys += len(segment.slots)
        yield self._call(start, rows)

    def _call(self, start: int, rows: list[Segment]) -> _Call:
        queries, keys = [row.n_tokens for row in rows], [len(row.slots) for row in rows]
        query_starts, key_starts = (self._tensor(np.cumsum([0, *n], dtype=np.int32)) for n in (queries, keys))
        slots = self._tensor(np.concatenate([row.slots for row in rows]))
        return slice(start, start + sum(queries)), slots, query_starts, key_starts, max(queries), max(keys)
