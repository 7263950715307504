"""The costs of vLLM: a pool of blocks, and fused kernels for every card and packing."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from gpuplan.planner.cost import rates as constants
from gpuplan.planner.cost.backends.base import CostModel, Host, Kernels, Phase, StageRole, StepSeconds
from gpuplan.planner.cost.rates import Rates
from gpuplan.planner.cost.sizing import FLOAT32_BYTES
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.fast_paths import GRAPHS
from gpuplan.planner.hardware.types import Device, DeviceKind
from gpuplan.planner.model.spec import CacheKind, Layer
from gpuplan.planner.plan import BatchLimits
from gpuplan.units import MIB


class VllmCosts(CostModel):
    runtime_bytes: ClassVar[Mapping[DeviceKind, int]] = {"cuda": 1536 * MIB, "cpu": 1024 * MIB}  # round figures
    block_tokens: ClassVar[Mapping[DeviceKind, int]] = {"cuda": 16, "cpu": 128}
    step_tokens: ClassVar[Mapping[DeviceKind, int]] = {"cuda": 8192}
    start_seconds = 90.0
    uncertainty = 1.3

    def cache_bytes(self, layer: Layer, kv_tokens: int, batch: BatchLimits) -> int:
        sequences = batch.max_sequences
        if layer.window:  # two steps may be in flight, and a window's ends each lie in a block
            blocks = 2 * max(self.block_tokens.values())
            kv_tokens = min(kv_tokens, sequences * (layer.window + blocks) + 2 * batch.step_tokens)
        n_bytes = layer.kv_width * kv_tokens * self.precision.cache_itemsize // self.kv_shards
        # A block is made as large as a state. A sequence has two states, and leaves part of its last block empty.
        state_width = 2 * layer.state_width or (self._max_state_width if layer.kv_width else 0)
        n_bytes += (sequences + 1) * state_width * FLOAT32_BYTES // self.state_shards
        return int(n_bytes * self._group_padding.get(layer.cache_kind, 1.0))

    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        if device.kind == "cpu":
            return [Phase(batch.kv_tokens, self._portable_step_bytes(device, batch, role.last))]
        sorting = 3 * batch.logits_rows(self.workload) * self.shape.vocab_size * FLOAT32_BYTES  # for top-p
        logits = self._logits_bytes(batch) + sorting if role.last else 0
        return [Phase(batch.kv_tokens, max(batch.step_tokens * self.activation_bytes_per_token, logits))]

    def kernels(self, stage: Sequence[Device], paths: frozenset[str], rates: Rates) -> Kernels:
        has_fp8_cores = all((device.capability or (0, 0)) >= (8, 9) for device in stage)
        gain = rates.fp8_gain if self.precision.weight_bits == 8 and has_fp8_cores else 1.0
        return Kernels(
            per_layer=constants.VLLM_KERNELS_PER_LAYER,
            is_fused=True,
            groups_experts=True,
            cache_passes=1,
            matmul_gain=gain,
            experts_gain=gain,
        )

    def with_host_seconds(self, card: StepSeconds, step: StepShape, host: Host) -> StepSeconds:
        layer, rates = card.layer, host.rates
        if GRAPHS in self.constraints.without:  # with graphs, it replays every step, whole or in pieces
            layer = rates.overlapped(layer, (constants.NATIVE_LAYER_SECONDS + host.launch_seconds) * host.slowness)
        return StepSeconds(layer, card.rest + rates.vllm_step_seconds + rates.vllm_sequence_seconds * step.rows)

    def _shards(self) -> tuple[int, int, int]:
        """KV heads that are fewer than the ranks are copied, and so is MLA's latent."""
        is_latent = any(layer.attention and layer.attention.latent_dim for layer in self.shape.layers)
        kv_shards = 1 if is_latent else min(self.tensor, self.shape.kv_heads)
        return kv_shards, self.tensor, 1 if self.shape.has_experts else self.tensor

    @cached_property
    def _max_state_width(self) -> int:
        return max(layer.state_width for layer in self.shape.layers)

    @cached_property
    def _group_padding(self) -> dict[CacheKind, float]:
        """By how much each kind of cache is enlarged. vLLM puts layers into groups of one size, and pads the last."""
        counts = Counter(layer.cache_kind for layer in self.shape.layers if layer.kv_width or layer.state_width)
        fewest, most = min(counts.values(), default=1), max(counts.values(), default=1)
        group = most if most < 1.5 * fewest else fewest
        return {kind: math.ceil(layers / group) * group / layers for kind, layers in counts.items()}
