"""Decode steps as CUDA graphs: a small model's step is otherwise bound by Python launching its kernels.

A graph's shapes and addresses are fixed. So a step is padded to the next powers of two in rows and keys, and all
that varies is copied into one tensor that the graph reads.
"""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.sdpa import Group, StepAttention, causal_mask, slot_table
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.model_runner import ModelRunner

MIN_KEYS = 128
MAX_GRAPHS = 24  # each holds a few MiB of the driver's; the one least lately used makes way
# Records a function's work on the device, without doing it, and returns what replays that.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class _FixedAttention(StepAttention):
    """One query a row. Nothing in it depends on a value that the host has seen."""

    def __init__(self, positions: Tensor, table: Tensor, scratch_bytes: int) -> None:
        self.positions, self.table = positions, table
        self.device, self.scratch_bytes = table.device, scratch_bytes
        self.new_slots = table.gather(1, positions)[:, 0]
        self._groups = {}

    def _group(self, window: int | None, max_keys: int, dtype: torch.dtype) -> Iterator[Group]:
        mask = causal_mask(self.positions, self.table.shape[1], window, dtype)
        yield Group(slice(None), self.table.flatten(), self.positions, mask)


class DecodeGraphs:
    def __init__(self, stage: ModelRunner, sequences: int, new_capture: Callable[[], Capture]) -> None:
        self.stage, self.new_capture = stage, new_capture
        self.reset(sequences)

    def reset(self, sequences: int) -> None:
        """For a new KV pool, which lies elsewhere."""
        self.sequences = sequences
        self._graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], None]]] = {}
        self._logits: Tensor | None = None
        self._capture = self.new_capture()

    @torch.inference_mode()
    def run(self, step: ForwardBatch) -> Tensor | None:
        """The logits, good until the next call. None for a step that no graph takes."""
        n_rows = len(step.segments)
        if not len(step.tokens) == len(step.logits_at) == n_rows <= self.sequences:
            return None
        rows, keys = min(_round_up(n_rows), self.sequences), _round_up(max(step.longest, MIN_KEYS))
        if rows * keys * self.stage.pool[0][0].nbytes > self.stage.scratch_bytes:
            return None  # reading that much takes longer than Python does, and the padding would add to it
        given = np.column_stack((step.tokens, step.positions, slot_table([s.slots for s in step.segments], keys)))
        # A spare row repeats the last, and writes the same keys to the same slot.
        padded = torch.from_numpy(given[np.minimum(np.arange(rows), n_rows - 1)])
        inputs, replay = self._graphs.pop((rows, keys)) if (rows, keys) in self._graphs else self._record(padded)
        self._graphs[rows, keys] = inputs, replay
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        inputs.copy_(padded)
        replay()
        assert self._logits is not None
        return self._logits[:n_rows]

    def _record(self, padded: Tensor) -> tuple[Tensor, Callable[[], None]]:
        stage, inputs = self.stage, padded.to(self.stage.device, copy=True)
        if self._logits is None:
            size = self.sequences, stage.shape.vocab_size
            self._logits = torch.empty(size, dtype=stage.dtype, device=stage.device)
        logits = self._logits[: len(inputs)]

        def forward() -> None:
            tokens, positions = (inputs[None, :, column].contiguous() for column in (0, 1))
            attention = _FixedAttention(inputs[:, 1:2], inputs[:, 2:], stage.scratch_bytes)
            logits.copy_(stage.through(tokens, positions, torch.arange(len(inputs), device=stage.device), attention))

        return inputs, self._capture(forward)


def cuda_capture() -> Capture:
    """Its graphs share their working memory, since only one runs at a time and none keeps a result there."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(forward: Callable[[], None]) -> Callable[[], None]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward()  # libraries set themselves up on first use, which cannot be recorded
            # A wait for the device is found now: a failed capture is costlier.
            with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            try:
                forward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream, which `torch.cuda.graph` does not do if a capture fails at either end.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool=pool, stream=stream):
            forward()
        return graph.replay

    return capture


def _round_up(n: int) -> int:
    return 1 << (n - 1).bit_length()
