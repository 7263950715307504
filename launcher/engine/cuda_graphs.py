"""Decode steps as CUDA graphs: a small model's step is otherwise bound by Python launching its kernels.

A graph's shapes and addresses are fixed. So a batch is padded to a power of two in rows, the attention backend pads
its table, and all that varies is copied into one tensor that the graph reads.
"""

import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import next_power_of_two
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.model_runner import ModelRunner

logger = logging.getLogger(__name__)

MAX_GRAPHS = 24  # each holds a few MiB of the driver's; the least recently used is evicted
# Captures a function's work on the device, without doing it, and returns what replays that.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class _Graph(NamedTuple):
    inputs: Tensor  # a row for each sequence: its token, its position, then the backend's table
    replay: Callable[[], None]


class DecodeGraphs:
    """Owns one runner's graphs, captured on first use for each shape, and the logits buffer that they all write."""

    def __init__(self, runner: ModelRunner, max_num_seqs: int, new_capture: Callable[[], Capture]) -> None:
        self.runner = runner
        self.new_capture = new_capture
        self.reset(max_num_seqs)

    def reset(self, max_num_seqs: int) -> None:
        """Drop every graph. They hold the KV cache's addresses, so this must come with each new allocation."""
        self.max_num_seqs = max_num_seqs
        self._graphs: dict[torch.Size, _Graph] = {}  # the most recently used last
        self._logits: Tensor | None = None
        self._capture = self.new_capture()

    @torch.inference_mode()
    def run(self, batch: ForwardBatch) -> Tensor | None:
        """The batch's logits, valid until the next call. None for a batch that no graph takes."""
        num_seqs = len(batch.segments)
        if not batch.is_decode or num_seqs > self.max_num_seqs:
            return None
        padded_rows = min(next_power_of_two(num_seqs), self.max_num_seqs)
        table = self.runner.attention.graph_table(batch, padded_rows, self.runner.kv_cache)
        if table is None:
            return None
        inputs = np.column_stack((batch.tokens, batch.positions, table))
        # A padding row repeats the last, and writes the same keys to the same slot.
        padded = torch.from_numpy(inputs[np.minimum(np.arange(padded_rows), num_seqs - 1)])
        graph = self._graphs.pop(padded.shape, None) or self._capture_graph(padded)
        self._graphs[padded.shape] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        graph.inputs.copy_(padded)
        graph.replay()
        assert self._logits is not None
        return self._logits[:num_seqs]

    def _capture_graph(self, padded: Tensor) -> _Graph:
        logger.debug("capturing a CUDA graph for inputs of %s", tuple(padded.shape))
        runner = self.runner
        inputs = padded.to(runner.device, copy=True)
        if self._logits is None:
            size = (self.max_num_seqs, runner.shape.vocab_size)
            self._logits = torch.empty(size, dtype=runner.dtype, device=runner.device)
        logits = self._logits[: len(inputs)]

        def forward() -> None:
            tokens = inputs[None, :, 0].contiguous()
            positions = inputs[None, :, 1].contiguous()
            metadata = runner.attention.prepare_graph(inputs[:, 1:2], inputs[:, 2:])
            logits.copy_(runner.run_model(tokens, positions, torch.arange(len(inputs), device=runner.device), metadata))

        return _Graph(inputs, self._capture(forward))


def cuda_capture() -> Capture:
    """A `Capture` whose graphs share one memory pool: only one runs at a time, and none keeps a result there."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def capture(forward: Callable[[], None]) -> Callable[[], None]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward()  # libraries set themselves up on first use, which cannot be captured
            # Find any host sync now, since a failed capture costs more.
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
