"""The warm-up trial of CUDA graphs: replayed steps against eager ones, in their results and in what they cache."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.cuda_graphs import Capture, DecodeGraphs
from gpuplan.launcher.engine.fast_paths.compare import MODEL_TOLERANCE, Pairs, compare
from gpuplan.launcher.engine.forward_batch import DISCARDED_STATE, ZERO_STATE, ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.planner.fast_paths import GRAPHS

GRAPH_ROWS = 4
CACHE = CacheSize(num_slots=128, max_num_seqs=GRAPH_ROWS, max_seq_len=128)
# The sequences' lengths in each round. The graph is captured on a full batch, and then replayed with a padded row, on
# other slots and on more keys than one block.
ROUNDS = ((3, 12, 7, 5), (70, 4, 9))


class _Round(NamedTuple):
    prefill: ForwardBatch
    decode: ForwardBatch
    hidden: Tensor  # [1, tokens, size] on the host, for a stage that is not the first


class GraphTrial:
    """Holds the eager results. They come before the trial, so that another kernel's fault is not put down to graphs."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.graphs: DecodeGraphs | None = None  # once they have passed
        self._rounds = list(_rounds(runner))
        runner.allocate_kv_cache(CACHE)
        # On the host: a hybrid's states are too large to hold twice.
        self._expected = [[tensor.to("cpu", copy=True) for tensor in self._eager(one)] for one in self._rounds]
        runner.kv_cache.free()

    def run(self, new_capture: Callable[[], Capture]) -> FastPathStatus:
        runner = self.runner
        graphs = DecodeGraphs(runner, GRAPH_ROWS, new_capture)

        def run_both() -> Pairs:
            runner.allocate_kv_cache(CACHE)
            for one, expected in zip(self._rounds, self._expected, strict=True):
                for replayed, eager in zip(self._replayed(one, graphs), expected, strict=True):
                    yield replayed, eager.to(runner.device)

        try:
            status = compare(GRAPHS, MODEL_TOLERANCE[runner.dtype], run_both)
        finally:
            graphs.reset(0)
            runner.kv_cache.free()
        if status.used:
            self.graphs = graphs
        return status

    def _eager(self, one: _Round) -> Iterator[Tensor]:
        """Decode with as many rows as the graph has. Another shape rounds otherwise, and may pick other experts."""
        self._prefill(one)
        batch = _padded(one.decode)
        output = self.runner.forward(batch, self.runner.upload(batch), self._hidden(one, batch))
        yield output.reshape(GRAPH_ROWS, -1)[: len(one.decode.rows)]
        yield from self._cached()

    def _replayed(self, one: _Round, graphs: DecodeGraphs) -> Iterator[Tensor]:
        self._prefill(one)
        output = graphs.run(one.decode, self.runner.upload(one.decode), self._hidden(one, one.decode))
        if output is None:
            raise ValueError("the model's cache is too wide for them")
        yield output.reshape(len(one.decode.rows), -1)
        yield from self._cached()

    def _prefill(self, one: _Round) -> None:
        """Start from an empty cache, in which any stray write shows."""
        cache = self.runner.kv_cache
        for tensor in (*(layer.tensor for layer in cache.layers.values()), *cache.states):
            tensor.zero_()
        self.runner.forward(one.prefill, self.runner.upload(one.prefill), self._hidden(one, one.prefill))

    def _hidden(self, one: _Round, batch: ForwardBatch) -> Tensor | None:
        runner = self.runner
        if runner.is_first_stage:
            return None
        return one.hidden[:, : len(batch.tokens)].to(runner.device, runner.dtype, copy=True)

    def _cached(self) -> Iterator[Tensor]:
        """Give a row for each slot and state, but for those that padding may write. CUDA's backends put slots first."""
        cache = self.runner.kv_cache
        for layer in cache.layers.values():
            yield layer.tensor[: CACHE.num_slots].flatten(1)
        for states in cache.states:
            yield states[:DISCARDED_STATE].flatten(1)
            yield states[DISCARDED_STATE + 1 :].flatten(1)


def _rounds(runner: ModelRunner) -> Iterator[_Round]:
    rng = random.Random(0)
    generator = torch.Generator().manual_seed(0)

    def batch_of(segments: list[Segment]) -> ForwardBatch:
        num_tokens = sum(segment.num_tokens for segment in segments)
        return ForwardBatch.of(segments, np.array(rng.choices(range(runner.shape.vocab_size), k=num_tokens)))

    unused = np.random.default_rng(0).permutation(CACHE.num_slots)
    for lengths in ROUNDS:
        *rows, unused = np.split(unused, np.cumsum(lengths))
        yield _Round(
            prefill=batch_of([Segment(len(slots) - 1, slots[:-1]) for slots in rows]),
            decode=batch_of([Segment(1, slots) for slots in rows]),
            hidden=torch.randn((1, sum(lengths), runner.shape.hidden_size), generator=generator),
        )


def _padded(decode: ForwardBatch) -> ForwardBatch:
    """Fill a decode batch up to the graph's size, with sequences that write only the spare slot and state."""
    num_rows = len(decode.rows)
    contexts = (prefix.slots for prefix in decode.cached_prefixes)
    segments = [Segment(1, np.append(context, slot)) for context, slot in zip(contexts, decode.new_slots, strict=True)]
    segments += [Segment(1, np.array([CACHE.num_slots]))] * (GRAPH_ROWS - num_rows)
    batch = ForwardBatch.of(segments, np.pad(decode.tokens, (0, GRAPH_ROWS - num_rows)))
    assert batch.state_indices is not None
    state_indices = batch.state_indices.copy()
    state_indices[num_rows:] = ZERO_STATE, DISCARDED_STATE
    return replace(batch, state_indices=state_indices)
