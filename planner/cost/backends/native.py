"""The costs of the native engine: continuous batching over a cache that is allocated at the start."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from gpuplan.planner.cost import rates as constants
from gpuplan.planner.cost.backends.base import CostModel, Host, Kernels, Phase, StageRole, StepSeconds
from gpuplan.planner.cost.rates import Rates
from gpuplan.planner.cost.sizing import FLOAT32_BYTES, MAX_GRAPH_ROWS, MAX_UNWIDENED_TOKENS, SIZING
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.fast_paths import (
    CHUNKED_SCAN,
    EXPANDED_MLA,
    FUSED_EXPERTS,
    FUSED_LAYERS,
    GRAPHS,
    OVERLAP,
    PAGED,
    PAGED_DECODE,
    suits_graphs,
)
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import Layer
from gpuplan.planner.plan import BatchLimits


class NativeCosts(CostModel):
    def cache_bytes(self, layer: Layer, kv_tokens: int, batch: BatchLimits) -> int:
        if layer.window:  # all windowed layers have the same slots
            kv_tokens = batch.window_tokens(self._max_window or layer.window)
        kv_bytes = layer.kv_width * kv_tokens // self.kv_shards * self.precision.cache_itemsize
        state_bytes = layer.state_width * batch.num_states * FLOAT32_BYTES
        return kv_bytes + layer.absorbed_numel * self.precision.itemsize + state_bytes

    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        paths = self.fast_paths(device)
        loops_experts = self.has_experts and FUSED_EXPERTS not in paths
        step_bytes = self._step_bytes(device, batch, role.last, is_fused=PAGED in paths and not loops_experts)
        activations = max(step_bytes, self._tower_bytes(device, role)) + self._feature_bytes(batch, role)
        if self._has_graphs(paths, loops_experts) and not role.offloads:
            activations += self._graph_bytes(batch, role, paths)
        return [Phase(batch.kv_tokens, activations)]

    def _feature_bytes(self, batch: BatchLimits, role: StageRole) -> int:
        """The images' features: those that are kept for later rows, and a step's."""
        tower = self.shape.spliced_tower
        if tower is None or not role.first:
            return 0
        tokens = self.workload.cached_image_tokens + batch.step_tokens
        return tokens * (1 + tower.deep_layers) * self.shape.hidden_size * self.precision.itemsize

    def kernels(self, stage: Sequence[Device], paths: frozenset[str], rates: Rates) -> Kernels:
        packed_gain = constants.PACKED_GAIN if self.precision.quantization else 1.0
        products_gain = constants.FP8_GAIN if self.precision.fp8_activations else packed_gain
        is_absorbed = EXPANDED_MLA not in paths and any(layer.absorbed_numel for layer in self.shape.layers)
        return Kernels(
            per_layer=constants.NATIVE_KERNELS_PER_LAYER,
            is_fused=FUSED_LAYERS in paths,
            groups_experts=FUSED_EXPERTS in paths,
            cache_passes=1 if paths & {PAGED, PAGED_DECODE} else 3,  # gathered, written and read
            multiplies_packed=self.multiplies_packed(paths),
            matmul_gain=products_gain if self.multiplies_packed(paths) else 1.0,
            experts_gain=constants.EXPERTS_GAIN * packed_gain,
            prefill_attention_gain=constants.ABSORBED_MLA_GAIN if is_absorbed else constants.PREFILL_ATTENTION_GAIN,
            reduce_latency=constants.NCCL_LATENCY,
            packed_experts_bandwidth=constants.PACKED_BANDWIDTH.get(self.precision.weight_bits),
            scan_flops=constants.CHUNKED_SCAN_FLOPS if CHUNKED_SCAN in paths else constants.SCAN_FLOPS,
        )

    def with_host_seconds(self, card: StepSeconds, step: StepShape, host: Host) -> StepSeconds:
        is_replayed = (
            step.is_decode and step.rows <= MAX_GRAPH_ROWS and self._has_graphs(host.paths, host.loops_experts)
        )
        launching = 0.0 if is_replayed else constants.NATIVE_LAYER_SECONDS + host.launch_seconds
        layer = host.rates.overlapped(card.layer, (launching + host.stall_seconds) * host.slowness)
        scheduling = (constants.NATIVE_STEP_SECONDS + constants.NATIVE_SEQUENCE_SECONDS * step.rows) * host.slowness
        if OVERLAP not in host.paths:
            return StepSeconds(layer, card.rest + scheduling)
        # It schedules a step while the card runs the one before.
        return StepSeconds(layer, max(card.rest, scheduling - card.layer * len(self.shape.layers)))

    def _step_bytes(self, device: Device, batch: BatchLimits, last: bool, *, is_fused: bool) -> int:
        """A usual step has room for the portable path, as a node may lack its compiler. A longer one counts on ours."""
        usual_tokens = SIZING[device.kind].step_tokens
        if batch.step_tokens <= usual_tokens or not is_fused:
            return self._portable_step_bytes(device, batch, last)
        fused = batch.step_tokens * self._fused_bytes_per_token + self._dequant_bytes(batch)
        usual = self._portable_step_bytes(device, replace(batch, step_tokens=usual_tokens), last)
        return max(usual, fused + SIZING[device.kind].scratch_bytes + self._slot_table_bytes(batch))

    @cached_property
    def _fused_bytes_per_token(self) -> int:
        layers = self.shape.layers
        saved = max(layer.mlp_width for layer in layers) - max(layer.fused_width for layer in layers)
        return self.activation_bytes_per_token - saved * self.precision.itemsize

    def _has_graphs(self, paths: frozenset[str], loops_experts: bool) -> bool:
        """Whether decode steps are replayed. Looped experts wait for the host, which no graph can record."""
        return GRAPHS in paths and self.tensor == 1 and suits_graphs(self.precision) and not loops_experts

    def _graph_bytes(self, batch: BatchLimits, role: StageRole, paths: frozenset[str]) -> int:
        """What the decode graphs keep for themselves: a pool for their activations, and their logits twice."""
        sizing = SIZING["cuda"]
        micro_batches = 1 if role.first and role.last else 2  # at the least
        rows = min(math.ceil(batch.max_sequences / micro_batches), MAX_GRAPH_ROWS)
        pool = rows * self.activation_bytes_per_token
        if rows > MAX_UNWIDENED_TOKENS or not self.multiplies_packed(paths):
            pool += self._dequant_bytes(batch)
        logits = 2 * rows * self.shape.vocab_size * self.precision.itemsize if role.last else 0
        if self.has_experts and PAGED in paths:  # paged attention leaves the step's scratch free
            return max(0, pool + logits - sizing.scratch_bytes)
        # The portable attention gathers keys within the graph, and works on a few copies of them.
        all_keys = rows * self.workload.max_sequence_tokens * self._max_kv_width * self.precision.itemsize
        return max(pool, min(sizing.scratch_bytes, 4 * all_keys)) + logits
