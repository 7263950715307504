"""How long one forward pass takes on one pipeline stage. Every layer is taken to be the mean layer."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuplan.planner import fast_paths
from gpuplan.planner.cost import rates as constants
from gpuplan.planner.cost.memory import FLOAT32_BYTES, WIDEN_BYTES_PER_ELEMENT, MemoryModel
from gpuplan.planner.cost.rates import Rates
from gpuplan.planner.hardware.gpu_specs import find_card
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.weights import BITSANDBYTES, is_packed


class LinkSpeed(NamedTuple):
    latency_seconds: float
    bytes_per_second: float


class Step(NamedTuple):
    """The work in a forward pass."""

    tokens: float
    rows: float  # that get logits
    context: float  # the mean position of its tokens
    is_decode: bool  # each sequence has one token


class StepSeconds(NamedTuple):
    layer: float  # in each layer
    rest: float  # in the head, the sampler and the scheduler


PCIE_LINK = LinkSpeed(30e-6, 8e9)
HOST_LINK = LinkSpeed(300e-6, 1e9)


class MeanLayer:
    """The sizes of a model's mean layer, on one tensor-parallel rank."""

    def __init__(self, memory: MemoryModel) -> None:
        shape = memory.shape
        count = len(shape.layers)
        weights = [weight for layer in shape.layers for weight in layer.weights]
        total = sum(weight.numel for weight in weights)
        experts = sum(weight.numel for weight in weights if weight.kind == "experts")
        active = sum(layer.active_parameters for layer in shape.layers)
        split = sum(weight.numel for weight in weights if memory.is_split(weight))
        rank_share = 1 - split / total * (1 - 1 / memory.tensor)
        active_experts = max(0, active - (total - experts)) if experts else 0

        self.dense_parameters = (active - active_experts) * rank_share / count
        self.expert_parameters = active_experts * rank_share / count  # that one token passes through
        self.routed_share = active_experts / experts if experts else 0.0  # of the experts
        self.expert_bytes = sum(memory.rank_bytes(weight) for weight in weights if weight.kind == "experts") / count
        self.dense_bytes = max(0.0, memory.layer_sums[-1] / count - self.expert_bytes)
        is_quantized = memory.precision.quantization is not None
        packed = sum(
            weight.numel for weight in weights if is_quantized and weight.kind == "linear" and is_packed(weight)
        )
        self.packed_parameters = packed * rank_share / count
        self.state_bytes = (
            sum(layer.state_width for layer in shape.layers) * FLOAT32_BYTES / memory.state_shards / count
        )
        self._caches: dict[int | None, tuple[float, float]] = {}  # by window: the bytes and the FLOPs of a key
        for layer in shape.layers:
            if layer.kv_width or layer.attention:
                query_width = (
                    layer.attention.heads * layer.attention.head_dim
                    if layer.attention
                    else shape.heads * shape.head_dim
                )
                n_bytes, flops = self._caches.get(layer.window, (0.0, 0.0))
                n_bytes += layer.kv_width * memory.precision.itemsize / memory.kv_shards / count
                self._caches[layer.window] = n_bytes, flops + 4 * query_width / memory.tensor / count

    def attention(self, context: float) -> tuple[float, float]:
        """The bytes that a token at this position attends to, and the FLOPs that it takes."""
        n_bytes = flops = 0.0
        for window, (key_bytes, key_flops) in self._caches.items():
            keys = min(context, window or context)
            n_bytes += keys * key_bytes
            flops += keys * key_flops
        return n_bytes, flops


class GpuSteps:
    """A roofline for the card, beside Python's time to launch its kernels."""

    def __init__(
        self, memory: MemoryModel, layer: MeanLayer, stage: Sequence[Device], link: LinkSpeed | None, rates: Rates
    ) -> None:
        """`link` is None for NVLink."""
        self.memory = memory
        self.layer = layer
        self.rates = rates
        self.link = link or LinkSpeed(rates.reduce_seconds, rates.reduce_bytes_per_second)
        precision, backend = memory.precision, memory.backend
        self.bandwidth = min(device.speed.bytes_per_second for device in stage)
        self.flops = min(device.speed.flops for device in stage) / (8 if precision.dtype == "float32" else 1)
        self.host = _host_slowness(stage[0], rates)
        self.paths = frozenset.intersection(*map(memory.fast_paths, stage))
        is_native = backend.continuous_batching and not backend.has_own_kernels
        self.is_paged = backend.has_own_kernels or (is_native and fast_paths.PAGED in self.paths)
        self.is_fused = backend.has_own_kernels or (is_native and fast_paths.FUSED_LAYERS in self.paths)
        if is_native:
            groups_experts = fast_paths.FUSED_EXPERTS in self.paths
        else:
            groups_experts = backend.has_own_kernels or all(fast_paths.has_tensor_cores(d, precision) for d in stage)
        self.loops_experts = bool(layer.routed_share) and not groups_experts
        can_capture = memory.tensor == 1 and fast_paths.suits_graphs(precision) and not self.loops_experts
        self.has_graphs = is_native and can_capture and fast_paths.GRAPHS in self.paths
        has_fp8_cores = all((device.capability or (0, 0)) >= (8, 9) for device in stage)
        is_fp8 = precision.quantization is not None and precision.quantization.bits == 8
        self.gain = rates.fp8_gain if backend.has_own_kernels and is_fp8 and has_fp8_cores else 1.0

    def seconds(self, step: Step) -> StepSeconds:
        rates, backend = self.rates, self.memory.backend
        kernels = constants.VLLM_KERNELS_PER_LAYER if backend.has_own_kernels else constants.NATIVE_KERNELS_PER_LAYER
        kernels_seconds = rates.kernel_seconds * (kernels + (rates.expert_kernels if self.layer.routed_share else 0))
        card = (
            kernels_seconds + self._matmuls(step) + self._pointwise(step) + self._attention(step) + self._reduces(step)
        )
        head = self._head(step)
        if backend.has_own_kernels:  # with graphs, it replays every step, whole or in pieces
            if fast_paths.GRAPHS in self.memory.constraints.without:
                card = self._overlapped(card, self._launching(step) * self.host)
            return StepSeconds(card, head + rates.vllm_step_seconds + rates.vllm_sequence_seconds * step.rows)

        launching = 0.0 if self.has_graphs and step.is_decode else self._launching(step) * self.host
        stalls = rates.int8_layer_seconds * self.host if self.memory.precision.method == "int8" else 0.0
        layer = self._overlapped(card, launching + stalls)
        if not backend.continuous_batching:
            return StepSeconds(layer, head + rates.generate_layer_seconds * self.host)
        scheduling = (constants.NATIVE_STEP_SECONDS + constants.NATIVE_SEQUENCE_SECONDS * step.rows) * self.host
        if fast_paths.OVERLAP not in self.paths:
            return StepSeconds(layer, head + scheduling)
        # The native engine schedules a step while the card runs the one before.
        return StepSeconds(layer, max(head, scheduling - card * len(self.memory.shape.layers)))

    def _launching(self, step: Step) -> float:
        is_native = self.memory.backend.continuous_batching
        seconds = constants.NATIVE_LAYER_SECONDS if is_native else self.rates.generate_layer_seconds
        if self.memory.precision.method in ("nf4", "fp4") and step.tokens > 1:
            seconds += self.rates.nf4_layer_seconds
        if self.loops_experts:
            experts = self.memory.shape.experts / self.memory.tensor
            seconds += constants.LOOPED_EXPERT_SECONDS * experts * self._experts_touched(step)
        return seconds

    def _matmuls(self, step: Step) -> float:
        layer, rates = self.layer, self.rates
        flops = self.flops * self.gain
        dense = self._overlapped(
            self._dense_reading(step), 2 * layer.dense_parameters * step.tokens / (flops * rates.matmul_flops)
        )
        if not layer.routed_share:
            return dense
        reading = layer.expert_bytes * self._experts_touched(step) / (self.bandwidth * rates.weight_bandwidth)
        return dense + self._overlapped(
            reading, 2 * layer.expert_parameters * step.tokens / (flops * rates.expert_flops)
        )

    def _dense_reading(self, step: Step) -> float:
        layer, rates, precision = self.layer, self.rates, self.memory.precision
        packed = layer.dense_bytes / self.bandwidth
        if not layer.packed_parameters or self.memory.backend.has_own_kernels:
            return packed / rates.weight_bandwidth
        if precision.method == "int8":
            return packed / rates.int8_bandwidth
        if precision.method in BITSANDBYTES and step.tokens <= 1:
            return packed / rates.nf4_bandwidth
        # The matrix is written out wide, and read again.
        wide = layer.packed_parameters * precision.itemsize / self.bandwidth
        widening = rates.nf4_bandwidth if precision.method in BITSANDBYTES else rates.weight_bandwidth
        if precision.method not in BITSANDBYTES and fast_paths.FUSED_WIDENING not in self.paths:
            packed += 2 * WIDEN_BYTES_PER_ELEMENT * layer.packed_parameters / self.bandwidth  # its temporaries
        return (packed + wide) / widening + wide / rates.weight_bandwidth

    def _experts_touched(self, step: Step) -> float:
        """The share of a layer's experts that some token is routed to."""
        draws = 1 + (step.tokens - 1) * self.rates.routing_spread
        return 1 - (1 - self.layer.routed_share) ** draws

    def _pointwise(self, step: Step) -> float:
        passes = self.rates.activation_passes * (1 if self.is_fused else 2)  # unfused, there are twice the kernels
        return passes * step.tokens * self.memory.activation_bytes_per_token / self.bandwidth

    def _attention(self, step: Step) -> float:
        rates = self.rates
        n_bytes, flops = self.layer.attention(step.context)
        if not step.is_decode:
            return step.tokens * flops / (self.flops * rates.attention_flops)
        if not self.memory.backend.continuous_batching:
            n_bytes *= rates.generate_cache_passes
        elif not self.is_paged:
            n_bytes *= 3  # gathered, written and read
        return step.tokens * (n_bytes + 2 * self.layer.state_bytes) / (self.bandwidth * rates.cache_bandwidth)

    def _reduces(self, step: Step) -> float:
        ranks = self.memory.tensor
        n_bytes = step.tokens * self.memory.shape.hidden_size * self.memory.precision.itemsize
        one = self.link.latency_seconds + 2 * (ranks - 1) / ranks * n_bytes / self.link.bytes_per_second
        return 2 * one if ranks > 1 else 0.0  # after attention, and after the MLP

    def _head(self, step: Step) -> float:
        shape = self.memory.shape
        parameters = shape.vocab_size * shape.hidden_size / self.memory.tensor
        reading = parameters * self.memory.precision.itemsize / (self.bandwidth * self.rates.weight_bandwidth)
        return self._overlapped(reading, 2 * parameters * step.rows / (self.flops * self.rates.matmul_flops))

    def _overlapped(self, one: float, other: float) -> float:
        power = self.rates.overlap
        return float((one**power + other**power) ** (1 / power))


class CpuSteps:
    """The same cores read the weights, do the arithmetic and run Python, so the times add up."""

    def __init__(self, memory: MemoryModel, layer: MeanLayer, stage: Sequence[Device]) -> None:
        self.memory = memory
        self.layer = layer
        self.bandwidth = min(device.speed.bytes_per_second for device in stage) * constants.CPU_EFFICIENCY
        self.float32_flops = min(device.speed.flops for device in stage) * constants.CPU_EFFICIENCY
        dtype = memory.precision.dtype
        is_native = all(device.bfloat16 if dtype == "bfloat16" else device.float16 for device in stage)
        self.flops = self.float32_flops * (1 if dtype == "float32" else 2 if is_native else 0.1)
        turned_off = memory.constraints.without.union(*(device.failed_paths for device in stage))
        self.gathers_keys = (
            not memory.backend.continuous_batching or {fast_paths.COMPILED, fast_paths.IN_PLACE} <= turned_off
        )

    def seconds(self, step: Step) -> StepSeconds:
        layer, memory = self.layer, self.memory
        shape, itemsize = memory.shape, memory.precision.itemsize
        n_bytes = layer.dense_bytes + layer.expert_bytes * (1 - (1 - layer.routed_share) ** step.tokens)
        n_bytes += 2 * layer.packed_parameters * itemsize
        cache_bytes, attention_flops = layer.attention(step.context)
        if step.is_decode:
            passes = 3 if self.gathers_keys else 1
            n_bytes += step.tokens * (passes * cache_bytes + 2 * layer.state_bytes)
        seconds = constants.CPU_LAYER_SECONDS + n_bytes / self.bandwidth
        seconds += 2 * (layer.dense_parameters + layer.expert_parameters) * step.tokens / self.flops
        seconds += step.tokens * attention_flops / self.float32_flops
        if memory.tensor > 1:
            reduced_bytes = 2 * step.tokens * shape.hidden_size * itemsize
            seconds += 2 * (HOST_LINK.latency_seconds + reduced_bytes / HOST_LINK.bytes_per_second)
        head_parameters = shape.vocab_size * shape.hidden_size / memory.tensor
        head = head_parameters * (itemsize / self.bandwidth + 2 * step.rows / self.flops)
        return StepSeconds(seconds, head + constants.CPU_LAYER_SECONDS + constants.CPU_SEQUENCE_SECONDS * step.rows)


def _host_slowness(device: Device, rates: Rates) -> float:
    """A guess at the host's speed from the card that it has, until a run has measured it."""
    card = find_card(device.name)
    if (device.capability or (8, 0)) < (8, 0):
        return rates.older_host
    return rates.desktop_host if card and card.desktop else 1.0
