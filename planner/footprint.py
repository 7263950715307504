"""How much memory a range of layers takes on a device, with a given batch."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from gpuplan.planner.hardware import Device
from gpuplan.planner.plan import Batch, Footprint, Limits, Path, Workload
from gpuplan.planner.shape import Layer, ModelShape, Precision
from gpuplan.planner.weights import BITSANDBYTES, weight_bytes
from gpuplan.units import MIB


@dataclass(frozen=True)
class Sizing:
    """What differs between a GPU and a CPU. The engine reads the same figures."""

    sequences: int  # more at once gains little
    step_tokens: int  # enough to keep the matrix units busy
    scratch_bytes: int  # attention and sampling work in pieces of this size
    slack: float  # of activations: blocks that the allocator holds but cannot reuse
    link_bytes: int  # communication buffers
    margin_bytes: int
    margin_share: float  # of the peak
    vllm_bytes: int  # its compiled code, graphs and buffers: a round figure
    vllm_block_tokens: int


SIZING = {
    "cuda": Sizing(256, 2048, 128 * MIB, 0.5, 640 * MIB, 256 * MIB, 0.02, 1536 * MIB, 16),
    "cpu": Sizing(64, 512, 4 * MIB, 1.0, 8 * MIB, 32 * MIB, 0.05, 1024 * MIB, 128),  # scratch stays in the cache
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


class MemoryModel:
    """Footprints for one model, precision, path and tensor-parallel size."""

    def __init__(
        self, shape: ModelShape, workload: Workload, limits: Limits, precision: Precision, path: Path, tensor: int
    ) -> None:
        self.shape, self.workload, self.limits = shape, workload, limits
        self.precision, self.path, self.tensor = precision, path, tensor
        self.weights = weight_bytes(shape, precision, tensor)
        self.layer_sums = [0, *accumulate(self.weights.layers)]
        self._head_share = tensor if shape.splits_heads else 1
        self._token_bytes = activation_bytes(shape, precision, 1, tensor)
        tensors = [weight for layer in shape.layers for weight in layer.weights]
        self._largest = {
            kind: max((w.numel for w in tensors if w.kind == kind), default=0) for kind in ("linear", "experts")
        }
        self._suits_graphs = suits_graphs(shape, precision)
        self._sums: dict[Batch, tuple[list[int], list[int]]] = {}

    def room_bytes(self, device: Device) -> int:
        """The largest peak that leaves its margin free."""
        sizing = SIZING[device.kind]
        return int((self.limits.offered_bytes(device) - sizing.margin_bytes) / (1 + sizing.margin_share))

    def footprint(self, device: Device, layers: range, batch: Batch, offloaded: int = 0) -> Footprint:
        first, last = layers.start == 0, layers.stop == len(self.shape.layers)
        held = self.layer_sums[layers.stop - offloaded] - self.layer_sums[layers.start]
        weights = held + self.weights.outside_layers(first, last)
        kv_sums = self._running_sums(batch)[0]
        kv = kv_sums[layers.stop] - kv_sums[layers.start]
        activations = self._activation_bytes(device, batch, first, last)
        if offloaded:
            activations += 2 * max(self.weights.layers)  # the layer passing through, and the one before
        fixed = self._fixed_bytes(device, first and last)
        overhead = fixed + int(activations * SIZING[device.kind].slack)
        load_peak = weights + fixed + self._load_scratch_bytes(device)
        peak = max(load_peak, weights + kv + activations + overhead)
        margin = SIZING[device.kind].margin_bytes + int(peak * SIZING[device.kind].margin_share)
        return Footprint(weights, kv, activations, overhead, fixed, load_peak, peak, margin)

    def reach(self, device: Device, batch: Batch, start: int, first: bool, last: bool) -> int:
        """Where the layers that fit on `device` end, if they begin at `start`. The inverse of `footprint`."""
        room = self.room_bytes(device) - self.weights.outside_layers(first, last)
        room -= self._fixed_bytes(device, first and last)
        activations = self._activation_bytes(device, batch, first, last)
        running = room - activations - int(activations * SIZING[device.kind].slack)
        loading = room - self._load_scratch_bytes(device)
        sums = self._running_sums(batch)[1]
        return -1 + min(
            bisect_right(sums, sums[start] + running), bisect_right(self.layer_sums, self.layer_sums[start] + loading)
        )

    def _running_sums(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Over the layers: of their caches, and of their caches and weights."""
        if batch not in self._sums:
            windowed = self.path == "generate"
            caches = (
                kv_bytes(layer, self.precision, batch.kv_tokens, batch.sequences, windowed) // self._head_share
                for layer in self.shape.layers
            )
            kv_sums = [0, *accumulate(caches)]
            self._sums[batch] = (kv_sums, [kv + held for kv, held in zip(kv_sums, self.layer_sums, strict=True)])
        return self._sums[batch]

    def _fixed_bytes(self, device: Device, whole: bool) -> int:
        linked, sizing = self.path != "generate" and (self.tensor > 1 or not whole), SIZING[device.kind]
        return device.context_bytes + linked * sizing.link_bytes + (self.path == "vllm") * sizing.vllm_bytes

    def _activation_bytes(self, device: Device, batch: Batch, first: bool, last: bool) -> int:
        shape, itemsize = self.shape, self.precision.itemsize
        scratch = SIZING[device.kind].scratch_bytes
        longest = self.workload.longest_prompt_tokens + self.workload.new_tokens
        logits = batch.sequences * shape.vocab_size
        if self.path == "generate":
            scores = 3 * 4 * shape.heads if shape.explicit_scores else 1 + itemsize  # or else the mask
            attention = batch.step_tokens * longest * scores
            head = logits * (itemsize + 2 * 4)  # a float32 copy, and the processed scores
        else:
            one_row = longest * 2 * shape.kv_heads * shape.head_dim * itemsize // self._head_share
            attention = max(scratch, one_row) + batch.step_tokens * longest * itemsize  # keys read, and masks
            head = logits * itemsize * (1 if self.tensor == 1 else 2) + scratch
        body = batch.step_tokens * self._token_bytes + attention + self._unpacked_bytes(batch)
        alone = device.kind == "cuda" and self.path == "tuned" and first and last and self.tensor == 1
        graphs = scratch + 2 * logits * itemsize if alone and self._suits_graphs else 0  # they keep their own
        return max(body, head * last) + graphs

    def _unpacked_bytes(self, batch: Batch) -> int:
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
