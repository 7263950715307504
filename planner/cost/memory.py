"""How much memory a range of layers takes on a device, with a given batch."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from gpuplan.planner.backends import VLLM, Backend
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import Layer, ModelShape, Precision
from gpuplan.planner.model.weights import BITSANDBYTES, weight_bytes
from gpuplan.planner.plan import BatchLimits, Constraints, Footprint, Workload
from gpuplan.units import MIB


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What differs between a GPU and a CPU. The engine reads the same figures."""

    sequences: int  # more at once gains little
    step_tokens: int  # enough to keep the matrix units busy
    scratch_bytes: int  # attention and sampling work in pieces of this size
    slack_bytes: int  # what the allocator holds but cannot reuse, and cuBLAS's workspaces
    slack_share: float  # more of that, as a share of the activations
    link_bytes: int  # communication buffers
    margin_bytes: int
    margin_share: float  # of the peak
    vllm_block_tokens: int

    def with_slack(self, activation_bytes: int) -> int:
        return activation_bytes + self.slack_bytes + int(activation_bytes * self.slack_share)


SIZING = {
    # The slack is that of torch's allocator with expandable segments. tests/cuda/test_peaks.py holds it to that.
    "cuda": Sizing(
        sequences=256,
        step_tokens=2048,
        scratch_bytes=128 * MIB,
        slack_bytes=128 * MIB,
        slack_share=0.1,
        link_bytes=640 * MIB,
        margin_bytes=256 * MIB,
        margin_share=0.02,
        vllm_block_tokens=VLLM.kv_block_tokens["cuda"],
    ),
    "cpu": Sizing(
        sequences=64,
        step_tokens=512,
        scratch_bytes=4 * MIB,  # it stays in the processor's cache
        slack_bytes=0,
        slack_share=1.0,
        link_bytes=8 * MIB,
        margin_bytes=32 * MIB,
        margin_share=0.05,
        vllm_block_tokens=VLLM.kv_block_tokens["cpu"],
    ),
}
LOAD_CHUNK_BYTES = 8 * MIB  # the loader converts weights in pieces of this size


def activation_bytes(shape: ModelShape, precision: Precision, tokens: int, tensor: int = 1) -> int:
    """Alive at the widest point of a forward pass over `tokens` tokens."""
    mlp_width = max(layer.mlp_width for layer in shape.layers)
    has_experts = any(weight.kind == "experts" for weight in shape.layers[-1].weights)
    return (
        tokens
        * precision.itemsize
        * (
            mlp_width // (tensor if shape.splits_heads and not has_experts else 1)
            + 4 * shape.hidden_size  # embeddings, the layer's input, the residual and its norm
        )
    )


def suits_graphs(shape: ModelShape, precision: Precision) -> bool:
    """Experts and quantized products make the host wait for values, which a CUDA graph cannot record."""
    return not precision.quantization and all(weight.kind != "experts" for weight in shape.layers[-1].weights)


def kv_bytes(layer: Layer, precision: Precision, tokens: int, sequences: int, windowed: bool) -> int:
    """`generate` drops what a sliding window has passed; the engine's pool keeps it for other rows."""
    if windowed and layer.window:
        tokens = min(tokens, layer.window * sequences)
    return layer.kv_width * tokens * precision.itemsize + layer.state_width * sequences * 4


class Phase(NamedTuple):
    """A moment at which a running worker's memory may peak."""

    kv_tokens: int
    activation_bytes: int


class MemoryModel:
    """Footprints for one model, precision, path and tensor-parallel size."""

    def __init__(
        self,
        shape: ModelShape,
        workload: Workload,
        constraints: Constraints,
        precision: Precision,
        backend: Backend,
        tensor: int,
    ) -> None:
        self.shape, self.workload, self.constraints = shape, workload, constraints
        self.precision, self.backend, self.tensor = precision, backend, tensor
        self.weights = weight_bytes(shape, precision, tensor)
        self.layer_sums = [0, *accumulate(self.weights.layers)]
        self._head_share = tensor if shape.splits_heads else 1
        self._token_bytes = activation_bytes(shape, precision, 1, tensor)
        tensors = [weight for layer in shape.layers for weight in layer.weights]
        self._largest = {
            kind: max((w.numel for w in tensors if w.kind == kind), default=0) for kind in ("linear", "experts")
        }
        self._head_is_on_first = backend.keeps_tied_head_with_embedding and shape.tied
        self._suits_graphs = suits_graphs(shape, precision)
        self._sums: dict[tuple[int, int], tuple[list[int], list[int]]] = {}

    def room_bytes(self, device: Device) -> int:
        """The largest peak that leaves its margin free."""
        sizing = SIZING[device.kind]
        return int((self.constraints.offered_bytes(device) - sizing.margin_bytes) / (1 + sizing.margin_share))

    def footprint(self, device: Device, layers: range, batch: BatchLimits, offloaded: int = 0) -> Footprint:
        sizing = SIZING[device.kind]
        first, last = layers.start == 0, layers.stop == len(self.shape.layers)
        held = self.layer_sums[layers.stop - offloaded] - self.layer_sums[layers.start]
        weights = held + self._outside_bytes(first, last)

        def cache_bytes(kv_tokens: int) -> int:
            kv_sums, _ = self._running_sums(kv_tokens, batch.sequences)
            return kv_sums[layers.stop] - kv_sums[layers.start]

        phases = self._phases(device, batch, first, last, offloaded > 0)
        kv = cache_bytes(batch.kv_tokens)
        # What the fullest phase holds beyond a full cache, without the allocator's slack and with it.
        activations = max(cache_bytes(phase.kv_tokens) + phase.activation_bytes for phase in phases) - kv
        working = max(cache_bytes(phase.kv_tokens) + sizing.with_slack(phase.activation_bytes) for phase in phases) - kv
        fixed = self._fixed_bytes(device, first and last)
        load_peak = weights + fixed + self._load_scratch_bytes(device)
        peak = max(load_peak, weights + kv + working + fixed)
        return Footprint(
            weights_bytes=weights,
            kv_bytes=kv,
            activation_bytes=activations,
            overhead_bytes=fixed + working - activations,
            runtime_bytes=fixed,
            load_peak_bytes=load_peak,
            peak_bytes=peak,
            margin_bytes=sizing.margin_bytes + int(peak * sizing.margin_share),
        )

    def reach(self, device: Device, batch: BatchLimits, start: int, first: bool, last: bool) -> int:
        """Where the layers that fit on `device` end, if they begin at `start`. The inverse of `footprint`."""
        room = self.room_bytes(device) - self._outside_bytes(first, last) - self._fixed_bytes(device, first and last)
        ends = [bisect_right(self.layer_sums, self.layer_sums[start] + room - self._load_scratch_bytes(device))]
        for phase in self._phases(device, batch, first, last, offloads=False):
            _, sums = self._running_sums(phase.kv_tokens, batch.sequences)
            ends.append(bisect_right(sums, sums[start] + room - SIZING[device.kind].with_slack(phase.activation_bytes)))
        return min(ends) - 1

    def _outside_bytes(self, first: bool, last: bool) -> int:
        """Weights that are in no layer."""
        if self._head_is_on_first:
            return self.weights.outside_layers(first, first)
        return self.weights.outside_layers(first, last)

    def _running_sums(self, kv_tokens: int, sequences: int) -> tuple[list[int], list[int]]:
        """Over the layers: of their caches, and of their caches and weights."""
        key = kv_tokens, sequences
        if key not in self._sums:
            windowed = self.backend.evicts_outside_window
            caches = (
                kv_bytes(layer, self.precision, kv_tokens, sequences, windowed) // self._head_share
                for layer in self.shape.layers
            )
            kv_sums = [0, *accumulate(caches)]
            self._sums[key] = (kv_sums, [kv + held for kv, held in zip(kv_sums, self.layer_sums, strict=True)])
        return self._sums[key]

    def _fixed_bytes(self, device: Device, whole: bool) -> int:
        fixed = device.context_bytes + self.backend.runtime_bytes.get(device.kind, 0)
        if self.backend.multiprocess and (self.tensor > 1 or not whole):
            fixed += SIZING[device.kind].link_bytes
        return fixed

    def _phases(self, device: Device, batch: BatchLimits, first: bool, last: bool, offloads: bool) -> list[Phase]:
        streamed = self._streamed_bytes(device) if offloads else 0
        if not self.backend.continuous_batching:  # its cache grows, so the prefill meets only the prompts' share of it
            return [
                Phase(batch.step_tokens, self._generate_prefill_bytes(batch) + streamed),
                Phase(batch.kv_tokens, self._generate_decode_bytes(device, batch, first, last) + streamed),
            ]
        activations = self._step_bytes(device, batch, last) + streamed
        alone = device.kind == "cuda" and self.backend.separate_graph_buffers and first and last and self.tensor == 1
        if alone and self._suits_graphs and not offloads:  # graphs keep a scratch and logits of their own
            logits = batch.sequences * self.shape.vocab_size * self.precision.itemsize
            activations += SIZING[device.kind].scratch_bytes + 2 * logits
        return [Phase(batch.kv_tokens, activations)]

    def _step_bytes(self, device: Device, batch: BatchLimits, last: bool) -> int:
        """Activations of a step of continuous batching."""
        shape, itemsize = self.shape, self.precision.itemsize
        scratch = SIZING[device.kind].scratch_bytes
        longest = self.workload.longest_prompt_tokens + self.workload.new_tokens
        one_row = longest * 2 * shape.kv_heads * shape.head_dim * itemsize // self._head_share
        attention = max(scratch, one_row) + batch.step_tokens * longest * itemsize  # keys read, and masks
        body = batch.step_tokens * self._token_bytes + attention + self._unpacked_bytes(batch)
        if not last:
            return body
        copies = 1 if self.tensor == 1 else 2  # gathered, then joined
        return max(body, batch.sequences * shape.vocab_size * itemsize * copies + scratch)

    def _generate_prefill_bytes(self, batch: BatchLimits) -> int:
        """Activations of all of a batch's prompts at once."""
        shape, itemsize = self.shape, self.precision.itemsize
        pairs = batch.step_tokens * self.workload.longest_prompt_tokens  # of a query and a key
        masks = pairs * (1 + itemsize)
        widest = batch.step_tokens * self._token_bytes
        if shape.explicit_scores:  # a layer's attention is over before its MLP begins
            score_bytes = itemsize + 2 * 4  # the score, and a float32 softmax's input and output
            if shape.encoder_decoder:
                score_bytes += itemsize  # a position bias
            scores = pairs * shape.heads * score_bytes
            heads = batch.step_tokens * 4 * (shape.hidden_size + shape.heads * shape.head_dim) * itemsize
            widest = max(widest, scores + heads)
        return widest + masks + self._unpacked_bytes(batch)

    def _generate_decode_bytes(self, device: Device, batch: BatchLimits, first: bool, last: bool) -> int:
        """Activations of a token for each row, with the cache at its fullest."""
        shape, itemsize = self.shape, self.precision.itemsize
        # A layer's cache is copied to grow it, and its KV heads may be repeated for their query heads.
        attention = batch.kv_tokens * 2 * (shape.kv_heads + shape.heads) * shape.head_dim * itemsize
        body = batch.sequences * self._token_bytes + attention + self._unpacked_bytes(batch)
        logits = batch.sequences * shape.vocab_size
        if first:  # they come back to the first device, where a float32 copy is processed
            return max(body, logits * (itemsize + 2 * 4) + SIZING[device.kind].scratch_bytes)
        if last and not self._head_is_on_first:
            return max(body, logits * itemsize)
        return body

    def _streamed_bytes(self, device: Device) -> int:
        """Offloaded weights on their way through the device."""
        if device.kind == "cpu":
            return 2 * max(self.weights.layers)  # the pages of the layer in use, and of the one before
        # accelerate brings in one module at a time: a matrix, or all of a layer's experts.
        experts = max(sum(w.numel for w in layer.weights if w.kind == "experts") for layer in self.shape.layers)
        return max(self._largest["linear"], experts) * self.precision.itemsize

    def _unpacked_bytes(self, batch: BatchLimits) -> int:
        """A quantized matrix is widened for each product; int8 also keeps 32-bit sums."""
        if self.precision.quantization is None:
            return 0
        sums = batch.step_tokens * self._token_bytes if self.precision.quantization.bits == 8 else 0
        return self._largest["linear"] * self.precision.itemsize + sums

    def _load_scratch_bytes(self, device: Device) -> int:
        quantization = self.precision.quantization
        fusing = self._largest["experts"] * self.precision.itemsize * 2  # experts are stacked, then joined
        if quantization and quantization.method in BITSANDBYTES and not self.shape.stored_quantization:
            # One matrix as it was read, and the quantizer's working copies of it.
            return max(
                fusing, self._largest["linear"] * (self.precision.itemsize + (4 if device.kind == "cuda" else 16))
            )
        return max(fusing, LOAD_CHUNK_BYTES)
