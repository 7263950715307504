"""The costs of transformers' `generate`: padded batches, whose cache grows."""

import math
from collections.abc import Sequence

from gpuplan.planner.cost import rates as constants
from gpuplan.planner.cost.backends.base import CostModel, Host, Kernels, Phase, StageRole, StepSeconds
from gpuplan.planner.cost.rates import Rates
from gpuplan.planner.cost.sizing import FLOAT32_BYTES, SIZING
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.fast_paths import has_tensor_cores
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import Layer
from gpuplan.planner.plan import BatchLimits


class GenerateCosts(CostModel):
    keeps_tied_head_first = True  # accelerate keeps tied weights together

    def cache_bytes(self, layer: Layer, kv_tokens: int, batch: BatchLimits) -> int:
        if layer.window:
            kv_tokens = min(kv_tokens, layer.window * batch.max_sequences)
        kv_numel = layer.kv_width * kv_tokens // self.kv_shards
        return kv_numel * self.precision.itemsize + layer.state_width * batch.max_sequences * FLOAT32_BYTES

    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        rows = math.ceil(batch.step_tokens / self.workload.longest_prompt_tokens)
        return [
            Phase(0, rows * self._tower_bytes(device, role)),
            Phase(batch.step_tokens, self._prefill_bytes(batch)),  # it meets only the prompts' share of the cache
            Phase(batch.kv_tokens, self._decode_bytes(device, batch, role)),
        ]

    def kernels(self, stage: Sequence[Device], paths: frozenset[str], rates: Rates) -> Kernels:
        return Kernels(
            per_layer=constants.NATIVE_KERNELS_PER_LAYER,
            is_fused=False,
            groups_experts=all(has_tensor_cores(device, self.precision) for device in stage),
            cache_passes=rates.generate_cache_passes,
            multiplies_packed=self.multiplies_packed(paths),
        )

    def with_host_seconds(self, card: StepSeconds, step: StepShape, host: Host) -> StepSeconds:
        python_seconds = host.rates.generate_layer_seconds
        launching = (python_seconds + host.launch_seconds + host.stall_seconds) * host.slowness
        return StepSeconds(host.rates.overlapped(card.layer, launching), card.rest + python_seconds * host.slowness)

    def _prefill_bytes(self, batch: BatchLimits) -> int:
        """The activations of a batch's prefill, which takes all of its prompts at once."""
        shape = self.shape
        itemsize = self.precision.itemsize
        pairs = batch.step_tokens * self.workload.longest_prompt_tokens  # of a query and a key
        masks = pairs * (1 + itemsize)
        widest = batch.step_tokens * self.activation_bytes_per_token
        if shape.explicit_scores:  # a layer's attention is over before its MLP begins
            score_bytes = itemsize + 2 * FLOAT32_BYTES  # the score, and a float32 softmax's input and output
            if shape.encoder_decoder:
                score_bytes += itemsize  # a position bias
            scores = pairs * shape.heads * score_bytes
            heads = batch.step_tokens * 4 * (shape.hidden_size + shape.heads * shape.head_dim) * itemsize
            widest = max(widest, scores + heads)
        return widest + masks + self._dequant_bytes(batch)

    def _decode_bytes(self, device: Device, batch: BatchLimits, role: StageRole) -> int:
        """The activations of a batch's last decode step, when its cache is at its fullest."""
        shape = self.shape
        # A layer's cache is copied to grow it, and its KV heads may be repeated for their query heads.
        attention = batch.kv_tokens * 2 * (shape.kv_heads + shape.heads) * shape.head_dim * self.precision.itemsize
        body = batch.max_sequences * self.activation_bytes_per_token + attention + self._dequant_bytes(batch)
        if role.first:  # logits come back to the first device, where a float32 copy is processed
            float32_logits = batch.max_sequences * shape.vocab_size * FLOAT32_BYTES
            return max(body, self._logits_bytes(batch) + 2 * float32_logits + SIZING[device.kind].scratch_bytes)
        if role.last and not self.head_is_on_first:
            return max(body, self._logits_bytes(batch))
        return body
