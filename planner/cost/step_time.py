"""How long one forward pass takes on one pipeline stage. Every layer is taken to be the mean layer."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuplan.planner import fast_paths
from gpuplan.planner.cost import rates as constants
from gpuplan.planner.cost.backends.base import CostModel, Host, StepSeconds
from gpuplan.planner.cost.rates import Rates
from gpuplan.planner.cost.sizing import FLOAT32_BYTES, WIDEN_BYTES_PER_ELEMENT
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.hardware.gpu_specs import find_card
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import BITSANDBYTES_INT8
from gpuplan.planner.model.weights import is_packed, loaded_bytes, splits


class LinkSpeed(NamedTuple):
    latency_seconds: float
    bytes_per_second: float


PCIE_LINK = LinkSpeed(30e-6, 8e9)
HOST_LINK = LinkSpeed(300e-6, 1e9)


class MeanLayer:
    """The sizes of a model's mean layer, on one tensor-parallel rank."""

    def __init__(self, costs: CostModel) -> None:
        shape = costs.shape
        count = len(shape.layers)
        weights = [weight for layer in shape.layers for weight in layer.weights]
        total = sum(weight.numel for weight in weights)
        experts = sum(weight.numel for weight in weights if weight.kind == "experts")
        active = sum(layer.active_parameters for layer in shape.layers)
        splits_all = costs.backend.splits_every_matrix
        split = sum(weight.numel for weight in weights if splits(weight, splits_all))
        rank_share = 1 - split / total * (1 - 1 / costs.tensor)
        active_experts = max(0, active - (total - experts)) if experts else 0

        self.dense_parameters = (active - active_experts) * rank_share / count
        self.expert_parameters = active_experts * rank_share / count  # that one token passes through
        self.routed_share = active_experts / experts if experts else 0.0  # of the experts
        self.expert_bytes = 0.0
        for weight in weights:
            if weight.kind == "experts":
                shards = costs.tensor if splits(weight, splits_all) else 1
                self.expert_bytes += loaded_bytes(weight, costs.precision) // shards / count
        self.dense_bytes = max(0.0, sum(costs.weights.layers) / count - self.expert_bytes)
        is_quantized = costs.precision.quantization is not None
        packed = sum(
            weight.numel for weight in weights if is_quantized and weight.kind == "linear" and is_packed(weight)
        )
        self.packed_parameters = packed * rank_share / count
        self.state_bytes = sum(layer.state_width for layer in shape.layers) * FLOAT32_BYTES / costs.state_shards / count
        self._caches: dict[int | None, tuple[float, float]] = {}  # by window: the bytes and the FLOPs of a key
        for layer in shape.layers:
            if layer.kv_width or layer.attention:
                query_width = (
                    layer.attention.heads * layer.attention.head_dim
                    if layer.attention
                    else shape.heads * shape.head_dim
                )
                n_bytes, flops = self._caches.get(layer.window, (0.0, 0.0))
                n_bytes += layer.kv_width * costs.precision.cache_itemsize / costs.kv_shards / count
                self._caches[layer.window] = n_bytes, flops + 4 * query_width / costs.tensor / count

    def attention(self, context: float) -> tuple[float, float]:
        """The bytes that a token at this position attends to, and the FLOPs that it takes."""
        n_bytes = flops = 0.0
        for window, (key_bytes, key_flops) in self._caches.items():
            keys = min(context, window or context)
            n_bytes += keys * key_bytes
            flops += keys * key_flops
        return n_bytes, flops

    def experts_touched(self, step: StepShape, rates: Rates) -> float:
        """The share of a layer's experts that some token is routed to."""
        draws = 1 + (step.tokens - 1) * rates.routing_spread
        return float(1 - (1 - self.routed_share) ** draws)


class GpuSteps:
    """A roofline for the card, beside Python's time to launch its kernels."""

    def __init__(
        self, costs: CostModel, layer: MeanLayer, stage: Sequence[Device], link: LinkSpeed | None, rates: Rates
    ) -> None:
        """`link` is None for NVLink."""
        self.costs = costs
        self.layer = layer
        self.rates = rates
        self.bandwidth = min(device.speed.bytes_per_second for device in stage)
        self.flops = min(device.speed.flops for device in stage) / (8 if costs.precision.dtype == "float32" else 1)
        self.slowness = _host_slowness(stage[0], rates)
        self.paths = frozenset.intersection(*map(costs.fast_paths, stage))
        self.kernels = costs.kernels(stage, self.paths, rates)
        self.link = link or LinkSpeed(rates.reduce_seconds * self.kernels.reduce_latency, rates.reduce_bytes_per_second)

    def seconds(self, step: StepShape) -> StepSeconds:
        num_kernels = self.kernels.per_layer + (self.rates.expert_kernels if self.layer.routed_share else 0)
        layer = (
            self.rates.kernel_seconds * num_kernels
            + self._matmuls(step)
            + self._pointwise(step)
            + self._attention(step)
            + self._reduces(step)
        )
        return self.costs.with_host_seconds(StepSeconds(layer, self._head(step)), step, self._host(step))

    def _host(self, step: StepShape) -> Host:
        method = self.costs.precision.method
        loops_experts = bool(self.layer.routed_share) and not self.kernels.groups_experts
        launch_seconds = 0.0
        if method in ("nf4", "fp4") and step.tokens > 1:
            launch_seconds += self.rates.nf4_layer_seconds
        if loops_experts:
            experts = self.costs.shape.experts / self.costs.tensor
            launch_seconds += constants.LOOPED_EXPERT_SECONDS * experts * self.layer.experts_touched(step, self.rates)
        stall_seconds = self.rates.int8_layer_seconds if self.costs.precision.quantization == BITSANDBYTES_INT8 else 0.0
        return Host(self.rates, self.slowness, self.paths, loops_experts, launch_seconds, stall_seconds)

    def _matmuls(self, step: StepShape) -> float:
        layer, rates = self.layer, self.rates
        flops = self.flops * self.kernels.matmul_gain
        dense = self.rates.overlapped(
            self._dense_reading(step), 2 * layer.dense_parameters * step.tokens / (flops * rates.matmul_flops)
        )
        if not layer.routed_share:
            return dense
        bandwidth = self.bandwidth * (self.kernels.packed_experts_bandwidth or rates.weight_bandwidth)
        reading = layer.expert_bytes * layer.experts_touched(step, rates) / bandwidth
        flops = self.flops * self.kernels.experts_gain * rates.expert_flops
        return dense + self.rates.overlapped(reading, 2 * layer.expert_parameters * step.tokens / flops)

    def _dense_reading(self, step: StepShape) -> float:
        layer, rates, precision = self.layer, self.rates, self.costs.precision
        packed = layer.dense_bytes / self.bandwidth
        if not layer.packed_parameters or self.costs.backend.multiplies_packed:
            return packed / rates.weight_bandwidth
        if self.kernels.multiplies_packed:
            return packed / constants.PACKED_BANDWIDTH[precision.weight_bits]
        if precision.quantization == BITSANDBYTES_INT8:
            return packed / rates.int8_bandwidth
        if precision.uses_bitsandbytes and step.tokens <= 1:
            return packed / rates.nf4_bandwidth
        # The matrix is written out wide, and read again.
        wide = layer.packed_parameters * precision.itemsize / self.bandwidth
        widening = rates.nf4_bandwidth if precision.uses_bitsandbytes else rates.weight_bandwidth
        if not precision.uses_bitsandbytes and fast_paths.FUSED_WIDENING not in self.paths:
            packed += 2 * WIDEN_BYTES_PER_ELEMENT * layer.packed_parameters / self.bandwidth  # its temporaries
        return (packed + wide) / widening + wide / rates.weight_bandwidth

    def _pointwise(self, step: StepShape) -> float:
        passes = self.rates.activation_passes * (1 if self.kernels.is_fused else 2)  # twice the kernels
        return passes * step.tokens * self.costs.activation_bytes_per_token / self.bandwidth

    def _attention(self, step: StepShape) -> float:
        rates = self.rates
        n_bytes, flops = self.layer.attention(step.context)
        if not step.is_decode:
            flops /= rates.attention_flops * self.kernels.prefill_attention_gain
            return step.tokens * (flops + self.layer.state_bytes / FLOAT32_BYTES * self.kernels.scan_flops) / self.flops
        n_bytes *= self.kernels.cache_passes
        return step.tokens * (n_bytes + 2 * self.layer.state_bytes) / (self.bandwidth * rates.cache_bandwidth)

    def _reduces(self, step: StepShape) -> float:
        ranks = self.costs.tensor
        n_bytes = step.tokens * self.costs.shape.hidden_size * self.costs.precision.itemsize
        one = self.link.latency_seconds + 2 * (ranks - 1) / ranks * n_bytes / self.link.bytes_per_second
        return 2 * one if ranks > 1 else 0.0  # after attention, and after the MLP

    def _head(self, step: StepShape) -> float:
        shape = self.costs.shape
        parameters = shape.vocab_size * shape.hidden_size / self.costs.tensor
        reading = parameters * self.costs.precision.itemsize / (self.bandwidth * self.rates.weight_bandwidth)
        return self.rates.overlapped(reading, 2 * parameters * step.rows / (self.flops * self.rates.matmul_flops))


class NoQuickerSteps(NamedTuple):
    """The native engine's steps, taken to be no quicker than vLLM's, whose rates have been measured on cards."""

    own: GpuSteps
    vllm: GpuSteps

    def seconds(self, step: StepShape) -> StepSeconds:
        return StepSeconds(*map(max, self.own.seconds(step), self.vllm.seconds(step)))


class CpuSteps:
    """The same cores read the weights, do the arithmetic and run Python, so the times add up."""

    def __init__(self, costs: CostModel, layer: MeanLayer, stage: Sequence[Device]) -> None:
        self.costs = costs
        self.layer = layer
        self.bandwidth = min(device.speed.bytes_per_second for device in stage) * constants.CPU_EFFICIENCY
        self.float32_flops = min(device.speed.flops for device in stage) * constants.CPU_EFFICIENCY
        dtype = costs.precision.dtype
        is_native = all(device.bfloat16 if dtype == "bfloat16" else device.float16 for device in stage)
        self.flops = self.float32_flops * (1 if dtype == "float32" else 2 if is_native else 0.1)
        turned_off = costs.constraints.without.union(*(device.failed_paths for device in stage))
        self.gathers_keys = (
            not costs.backend.continuous_batching
            or costs.precision.fp8_cache
            or {fast_paths.COMPILED, fast_paths.IN_PLACE} <= turned_off
        )

    def seconds(self, step: StepShape) -> StepSeconds:
        layer, costs = self.layer, self.costs
        shape, itemsize = costs.shape, costs.precision.itemsize
        n_bytes = layer.dense_bytes + layer.expert_bytes * (1 - (1 - layer.routed_share) ** step.tokens)
        n_bytes += 2 * layer.packed_parameters * itemsize
        cache_bytes, attention_flops = layer.attention(step.context)
        if step.is_decode:
            passes = 3 if self.gathers_keys else 1
            n_bytes += step.tokens * (passes * cache_bytes + 2 * layer.state_bytes)
        seconds = constants.CPU_LAYER_SECONDS + n_bytes / self.bandwidth
        seconds += 2 * (layer.dense_parameters + layer.expert_parameters) * step.tokens / self.flops
        seconds += step.tokens * attention_flops / self.float32_flops
        if costs.tensor > 1:
            reduced_bytes = 2 * step.tokens * shape.hidden_size * itemsize
            seconds += 2 * (HOST_LINK.latency_seconds + reduced_bytes / HOST_LINK.bytes_per_second)
        head_parameters = shape.vocab_size * shape.hidden_size / costs.tensor
        head = head_parameters * (itemsize / self.bandwidth + 2 * step.rows / self.flops)
        return StepSeconds(seconds, head + constants.CPU_LAYER_SECONDS + constants.CPU_SEQUENCE_SECONDS * step.rows)


def _host_slowness(device: Device, rates: Rates) -> float:
    """A guess at the host's speed from the card that it has, until a run has measured it."""
    card = find_card(device.name)
    if (device.capability or (8, 0)) < (8, 0):
        return rates.older_host
    return rates.desktop_host if card and card.desktop else 1.0
