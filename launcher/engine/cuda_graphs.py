"""Decode steps as CUDA graphs: a small model's step is otherwise bound by Python launching its kernels.

A graph's shapes and addresses are fixed. So a batch is padded to one of a few sizes, and its inputs are copied into
tensors that the graph reads. The rest of what varies is in the slot table, which is on the device already.
"""

import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import next_power_of_two
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.planner.cost.sizing import MAX_GRAPH_ROWS

logger = logging.getLogger(__name__)

MAX_GRAPHS = 24  # each holds a few MiB of the driver's. Further shapes run eagerly
MAX_MISSES = 256  # such eager steps, after which all graphs make way for the shapes that are now in use
# Captures a function's work on the device, without doing it, and returns what replays that.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class _Graph(NamedTuple):
    packed: Tensor  # as `ModelRunner.upload` gives it
    replay: Callable[[], None]


class DecodeGraphs:
    """Owns one runner's graphs, captured on first use for each shape, and the buffers that they all share.

    Graphs are only ever dropped all together. Destroying one frees its stream's cuBLAS workspace, whose address every
    other graph from that stream has recorded.
    """

    def __init__(self, runner: ModelRunner, max_num_seqs: int, new_capture: Callable[[], Capture]) -> None:
        self.runner = runner
        self.new_capture = new_capture
        self.reset(max_num_seqs)

    def reset(self, max_num_seqs: int) -> None:
        """Drop every graph. They hold the KV cache's addresses, so this must come with each new allocation."""
        self.max_num_seqs = min(max_num_seqs, MAX_GRAPH_ROWS)
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by rows and keys
        self._num_misses = 0
        self._table: Tensor | None = None  # the slot table that they read
        self._hidden = self._output = torch.empty(0)  # a stage's input and result, [rows, size]
        self._padding = torch.empty(0)
        self._capture = self.new_capture()

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, packed: Tensor, hidden: Tensor | None = None) -> Tensor | None:
        """As `ModelRunner.forward`, but the result holds only until the next call. None if no graph takes the batch."""
        runner = self.runner
        num_seqs = len(batch.rows)
        if not batch.is_decode or batch.images or num_seqs > self.max_num_seqs:
            return None
        padded_rows = min(_graph_size(num_seqs), self.max_num_seqs)
        num_keys = runner.attention.graph_keys(batch, padded_rows, runner.kv_cache)
        if num_keys is None:
            return None
        if self._table is not runner.slot_table.tensor or self._num_misses >= MAX_MISSES:
            self._start_over()

        graph = self._graphs.get((padded_rows, num_keys))
        if graph is None and len(self._graphs) >= MAX_GRAPHS:
            self._num_misses += 1
            return None
        padded = graph.packed if graph else packed.new_empty((len(packed), padded_rows))
        padded[:, :num_seqs] = packed
        if num_seqs < padded_rows:
            padded[:, num_seqs:] = self._padding[:, None]
        if hidden is not None:
            self._hidden[:num_seqs] = hidden[0]
        if graph is None:
            graph = self._graphs[padded_rows, num_keys] = self._capture_graph(padded, num_keys)
        graph.replay()
        return self._output[:num_seqs] if runner.is_last_stage else self._output[None, :num_seqs]

    def _start_over(self) -> None:
        """Get ready to capture: at first use, after the slot table has moved, or when other shapes are in use."""
        self.reset(self.max_num_seqs)
        runner = self.runner
        shape = runner.shape
        output_size = shape.vocab_size if runner.is_last_stage else shape.hidden_size
        self._output = torch.empty((self.max_num_seqs, output_size), dtype=runner.dtype, device=runner.device)
        if not runner.is_first_stage:
            self._hidden = self._output.new_zeros((self.max_num_seqs, shape.hidden_size))
        self._table = runner.slot_table.tensor
        self._padding = runner.padding()

    def _capture_graph(self, packed: Tensor, num_keys: int) -> _Graph:
        runner = self.runner
        num_rows = packed.shape[1]
        logger.debug("capturing a CUDA graph for %d rows", num_rows)
        hidden = None if runner.is_first_stage else self._hidden[None, :num_rows]
        output = self._output[:num_rows]

        def forward() -> None:
            output.copy_(runner.forward_in_graph(packed, num_keys, hidden).view(output.shape))

        # A capture first runs the step for real, which must not advance any sequence's recurrent state.
        inputs = packed.clone()
        packed[:] = self._padding[:, None]
        try:
            replay = self._capture(forward)
        except BaseException:
            self.reset(self.max_num_seqs)  # the failed graph's end frees the workspace too
            raise
        packed.copy_(inputs)
        return _Graph(packed, replay)


def _graph_size(num_seqs: int) -> int:
    """The next of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    size = next_power_of_two(num_seqs)
    three_quarters = size * 3 // 4
    return three_quarters if size > 16 and num_seqs <= three_quarters else size


def cuda_capture() -> Capture:
    """A `Capture` whose graphs share one memory pool: only one runs at a time, and none keeps a result there."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def capture(forward: Callable[[], None]) -> Callable[[], None]:
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                forward()  # libraries set themselves up on first use, which cannot be captured
                _without_host_syncs(forward)  # find any now, since a failed capture costs more
        finally:  # or else the caller could free inputs that this stream still reads
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream, which `torch.cuda.graph` does not do if a capture fails at either end.
        # Only this thread's calls may spoil the capture: in a pipeline, NCCL's watchdog polls its events meanwhile.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            forward()
        return graph.replay

    return capture


def _without_host_syncs(forward: Callable[[], None]) -> None:
    """Call `forward`, and have torch raise if it waits for the device."""
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        forward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
