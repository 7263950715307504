"""How long a layout takes: enough to rank layouts, and a rough guide to the real time.

A layer's step takes the longest of reading its weights, its arithmetic and, on a GPU, Python's
launching of its kernels. The constants are round figures; none has been measured on a GPU.
"""

from collections.abc import Sequence

from gpuplan.planner.cost.memory import MemoryModel
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.plan import BatchLimits, Placement

EFFICIENCY = 0.7  # the share of a data sheet's rate that real kernels reach
LAUNCH_SECONDS = 0.5e-3  # Python's time for a layer's few dozen kernels
PIPELINE_BUSY = 0.8  # stages wait for each other when their steps are uneven
HOST_BYTES_PER_SECOND = 10e9  # host to card over PCIe, from pageable memory
DISK_BYTES_PER_SECOND = 1e9
START_SECONDS = 8.0  # a worker's imports and its CUDA context
# Seconds for a message, and bytes a second.
LINKS = {"nvlink": (40e-6, 100e9), "pcie": (100e-6, 6e9), "host": (300e-6, 1e9)}
# How many times slower bitsandbytes is: reports run from 1x to 5x for int8, and about 1.3x for nf4.
SLOWDOWN = {"int8": 2.5, "nf4": 1.3, "fp4": 1.3}


class TimeModel:
    def __init__(self, memory: MemoryModel, hardware: Hardware, links_through_host: bool) -> None:
        self.links_through_host = links_through_host
        self.memory, self.hardware = memory, hardware
        shape, workload, precision = memory.shape, memory.workload, memory.precision
        n_layers = len(shape.layers)
        self._layer_active = sum(layer.active_parameters for layer in shape.layers) / n_layers
        self._layer_all = sum(w.numel for layer in shape.layers for w in layer.weights) / n_layers
        self._layer_bytes = memory.layer_sums[-1] / n_layers
        split = sum(w.numel for layer in shape.layers for w in layer.weights if w.split) / n_layers
        self._rank_share = 1 - min(1.0, split / self._layer_active) * (1 - 1 / memory.tensor)
        self._kv_bytes = shape.kv_bytes_per_token(precision.dtype) / n_layers / memory.tensor
        self._slowdown = SLOWDOWN.get(precision.quantization.method, 1.0) if precision.quantization else 1.0
        shared = workload.shared_tokens if memory.backend.prefix_caching else 0
        self._prefill_tokens = max(1, workload.prompt_tokens - shared)

    def row_seconds(self, stage: Sequence[Device], batch: BatchLimits, stages: int) -> tuple[float, float]:
        """What a row costs on these devices: in each layer, and in the head."""
        shape, workload = self.memory.shape, self.memory.workload
        bandwidth = min(device.speed.bytes_per_second for device in stage) * EFFICIENCY
        flops = min(map(self._flops, stage)) * EFFICIENCY
        decoding = max(1.0, batch.sequences / stages) if self.memory.backend.overlaps_stages else batch.sequences
        chunk = min(batch.step_tokens, self._prefill_tokens * batch.sequences)
        latency, link_rate = self._link(stage)

        def step(tokens: float) -> float:
            touched = min(1.0, tokens * self._layer_active / self._layer_all)  # of a layer's experts
            reading = self._layer_bytes * touched / bandwidth
            computing = 2 * self._layer_active * self._rank_share * tokens / flops
            work = reading + computing if stage[0].kind == "cpu" else max(reading, computing, LAUNCH_SECONDS)
            sums = 2 * (latency + 2 * tokens * shape.hidden_size * self.memory.precision.itemsize / link_rate)
            return work * self._slowdown + (sums if len(stage) > 1 else 0)

        context = workload.prompt_tokens + workload.new_tokens / 2
        attending = 2 * context * self._kv_bytes / bandwidth  # gathered, then read
        layer = self._prefill_tokens * step(chunk) / chunk + workload.new_tokens * (
            step(decoding) / decoding + attending
        )
        head_numbers = shape.vocab_size * shape.hidden_size / len(stage)
        head = head_numbers * (self.memory.precision.itemsize / bandwidth / decoding + 2 / flops)
        return layer, workload.new_tokens * head

    def rows_per_second(self, placements: Sequence[Placement], batch: BatchLimits) -> float:
        tensor, workload = self.memory.tensor, self.memory.workload
        stages = [placements[at : at + tensor] for at in range(0, len(placements), tensor)]
        steps = self._prefill_tokens / batch.step_tokens + workload.new_tokens * len(stages) / batch.sequences
        seconds = []
        for stage in stages:
            layer, head = self.row_seconds([p.device for p in stage], batch, len(stages))
            streaming = stage[0].offloaded * self._layer_bytes / HOST_BYTES_PER_SECOND * steps
            seconds.append(len(stage[0].layers) * layer + head * (stage is stages[-1]) + streaming)
        if len(stages) == 1 or not self.memory.backend.overlaps_stages:
            return 1 / sum(seconds)
        return PIPELINE_BUSY / max(seconds) * min(1.0, batch.sequences / len(stages))

    def load_seconds(self) -> float:
        """The disk is read once, whatever the layout."""
        shape = self.memory.shape
        packed = shape.stored_quantization is not None
        file_bytes = (
            self.memory.weights.total if packed else shape.parameters * (4 if shape.stored_dtype == "float32" else 2)
        )
        return START_SECONDS + file_bytes / DISK_BYTES_PER_SECOND

    def _flops(self, device: Device) -> float:
        wide = self.memory.precision.dtype == "float32"
        if device.kind == "cpu":
            native = self.memory.precision.dtype == "bfloat16" and device.bfloat16
            return device.speed.flops * (1 if wide else 2 if native else 0.1)
        return device.speed.flops / (8 if wide else 1)  # no tensor cores for float32

    def _link(self, stage: Sequence[Device]) -> tuple[float, float]:
        if stage[0].kind == "cpu" or self.links_through_host:
            return LINKS["host"]
        return LINKS["nvlink" if self.hardware.nvlinked(stage) else "pcie"]
