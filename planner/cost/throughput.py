"""How long a layout takes: enough to rank layouts, and a rough guide to the real time.

It is a roofline. On a GPU, a layer's step takes the longest of reading its weights, its arithmetic, and Python's
launching of its kernels. The constants are round figures; none has been measured on a GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuplan.planner.cost.memory import FLOAT32_BYTES, MemoryModel, has_triton_paths, suits_graphs
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.weights import is_packed
from gpuplan.planner.plan import BatchLimits, Placement, by_stage


class LinkSpeed(NamedTuple):
    latency_seconds: float
    bytes_per_second: float


class RowSeconds(NamedTuple):
    """What one row costs on a stage, over its prefill and all of its decode steps."""

    layer: float  # in each layer
    head: float


EFFICIENCY = 0.7  # the share of a data sheet's rate that real kernels reach
LAUNCH_SECONDS = 0.5e-3  # Python's time for a layer's few dozen kernels
GRAPH_SECONDS = 0.05e-3  # the card's least time for a layer's dozen kernels, when a graph launches them
PIPELINE_UTILIZATION = 0.8  # stages wait for each other when their steps are uneven
HOST_BYTES_PER_SECOND = 10e9  # host to card over PCIe, from pageable memory
DISK_BYTES_PER_SECOND = 1e9
START_SECONDS = 8.0  # a worker's imports and its CUDA context
LINKS = {"nvlink": LinkSpeed(40e-6, 100e9), "pcie": LinkSpeed(100e-6, 6e9), "host": LinkSpeed(300e-6, 1e9)}
# How many times slower bitsandbytes is: reports run from 1x to 5x for int8, and about 1.3x for nf4.
SLOWDOWN = {"int8": 2.5, "nf4": 1.3, "fp4": 1.3}


class TimeModel:
    """Predicted speeds for what a memory model describes. Every layer is taken to be the mean layer."""

    def __init__(self, memory: MemoryModel, hardware: Hardware, links_through_host: bool) -> None:
        self.memory = memory
        self.hardware = hardware
        self.links_through_host = links_through_host

        shape = memory.shape
        n_layers = len(shape.layers)
        weights = [weight for layer in shape.layers for weight in layer.weights]
        self._layer_active_parameters = sum(layer.active_parameters for layer in shape.layers) / n_layers
        self._layer_parameters = sum(weight.numel for weight in weights) / n_layers
        self._layer_bytes = memory.layer_sums[-1] / n_layers
        self._widening_bytes = 0.0  # a packed linear layer's matrix is written wide, and read again
        quantization = memory.precision.quantization
        if quantization and quantization.loader == "gpuplan" and not memory.backend.manages_memory:
            packed_numel = sum(weight.numel for weight in weights if weight.kind == "linear" and is_packed(weight))
            self._widening_bytes = 2 * packed_numel * memory.precision.itemsize / n_layers
        self._layer_context_bytes = _context_bytes(memory) / n_layers
        split_parameters = sum(weight.numel for weight in weights if weight.split) / n_layers
        split_share = min(1.0, split_parameters / self._layer_active_parameters)
        self._rank_share = 1 - split_share * (1 - 1 / memory.tensor)  # of a layer's arithmetic
        self._slowdown = SLOWDOWN.get(memory.precision.method or "", 1.0)
        workload = memory.workload
        self._prefill_tokens = workload.prefill_tokens if memory.backend.prefix_caching else workload.prompt_tokens

    def row_seconds(self, stage: Sequence[Device], batch: BatchLimits, n_stages: int) -> RowSeconds:
        """What a row costs on a stage with these tensor-parallel ranks."""
        shape = self.memory.shape
        workload = self.memory.workload
        itemsize = self.memory.precision.itemsize
        bandwidth = min(device.speed.bytes_per_second for device in stage) * EFFICIENCY
        flops = min(map(self._flops, stage)) * EFFICIENCY
        link = self._link(stage)

        is_paged = self._has_paged_attention(stage)

        def step_seconds(tokens: float, launching: float = LAUNCH_SECONDS) -> float:
            """One layer's forward pass over this many tokens."""
            share_read = min(1.0, tokens * self._layer_active_parameters / self._layer_parameters)  # of its experts
            reading = (self._layer_bytes * share_read + self._widening_bytes) / bandwidth
            computing = 2 * self._layer_active_parameters * self._rank_share * tokens / flops
            seconds = reading + computing if stage[0].kind == "cpu" else max(reading, computing, launching)
            seconds *= self._slowdown
            if len(stage) > 1:
                all_reduce = link.latency_seconds + 2 * tokens * shape.hidden_size * itemsize / link.bytes_per_second
                seconds += 2 * all_reduce  # after attention, and after the MLP
            return seconds

        prefill_chunk = min(batch.step_tokens, self._prefill_tokens * batch.sequences)
        prefill = self._prefill_tokens * step_seconds(prefill_chunk) / prefill_chunk

        decode_batch: float = batch.sequences
        if self.memory.backend.overlaps_stages:  # each stage works on a micro-batch
            decode_batch = max(1.0, batch.sequences / n_stages)
        kv_passes = 1 if is_paged else 2  # gathered, then read
        attention = kv_passes * self._layer_context_bytes / bandwidth
        replays_graphs = is_paged and len(stage) == 1 and suits_graphs(self.memory.precision)
        decode_step = step_seconds(decode_batch, GRAPH_SECONDS if replays_graphs else LAUNCH_SECONDS)
        decode = workload.new_tokens * (decode_step / decode_batch + attention)

        head_parameters = shape.vocab_size * shape.hidden_size / len(stage)
        head_per_token = head_parameters * (itemsize / bandwidth / decode_batch + 2 / flops)
        return RowSeconds(layer=prefill + decode, head=workload.new_tokens * head_per_token)

    def rows_per_second(self, placements: Sequence[Placement], batch: BatchLimits) -> float:
        """The throughput of one replica."""
        stages = by_stage(placements, self.memory.tensor)
        prefill_steps = self._prefill_tokens / batch.step_tokens  # a row's share of them
        decode_steps = self.memory.workload.new_tokens * len(stages) / batch.sequences
        stage_seconds = []
        for stage in stages:
            cost = self.row_seconds([placement.device for placement in stage], batch, len(stages))
            seconds = len(stage[0].layers) * cost.layer
            if stage is stages[-1]:
                seconds += cost.head
            streaming_per_step = stage[0].offloaded * self._layer_bytes / HOST_BYTES_PER_SECOND
            stage_seconds.append(seconds + streaming_per_step * (prefill_steps + decode_steps))
        if len(stages) == 1 or not self.memory.backend.overlaps_stages:
            return 1 / sum(stage_seconds)
        return PIPELINE_UTILIZATION / max(stage_seconds) * min(1.0, batch.sequences / len(stages))

    def load_seconds(self) -> float:
        """The time to start a replica. The disk is read once, whatever the layout."""
        shape = self.memory.shape
        if shape.stored_quantization:
            file_bytes = self.memory.weights.total
        else:
            file_bytes = shape.parameters * (4 if shape.stored_dtype == "float32" else 2)
        return START_SECONDS + file_bytes / DISK_BYTES_PER_SECOND

    def _has_paged_attention(self, stage: Sequence[Device]) -> bool:
        """True if attention reads the cache in place, as continuous batching does in 16 bits on Ampere or later."""
        has_kernels = all(has_triton_paths(device, self.memory.precision) for device in stage)
        return has_kernels and self.memory.backend.continuous_batching

    def _flops(self, device: Device) -> float:
        """The device's rate in our dtype. `Speed.flops` is for 16 bits on a GPU, and for float32 on a CPU."""
        dtype = self.memory.precision.dtype
        flops = device.speed.flops
        if device.kind == "cuda":
            return flops / 8 if dtype == "float32" else flops  # no tensor cores for float32
        if dtype == "float32":
            return flops
        if dtype == "bfloat16" and device.bfloat16:
            return flops * 2
        return flops * 0.1  # emulated

    def _link(self, stage: Sequence[Device]) -> LinkSpeed:
        if stage[0].kind == "cpu" or self.links_through_host:
            return LINKS["host"]
        return LINKS["nvlink" if self.hardware.nvlinked(stage) else "pcie"]


def _context_bytes(memory: MemoryModel) -> float:
    """What one rank reads and writes of a row's KV cache and recurrent states, in its mean decode step."""
    shape = memory.shape
    context = memory.workload.prompt_tokens + memory.workload.new_tokens / 2
    kv_numel = sum(layer.kv_width * min(context, layer.window or context) for layer in shape.layers)
    kv_bytes = kv_numel * memory.precision.itemsize / (memory.tensor if shape.splits_heads else 1)
    return kv_bytes + 2 * sum(layer.state_width for layer in shape.layers) * FLOAT32_BYTES
