"""How much memory a range of layers takes on a device, with a given batch."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import add
from typing import NamedTuple

from gpuplan.planner.backends import Backend
from gpuplan.planner.fast_paths import FUSED_EXPERTS, FUSED_WIDENING, GRAPHS, PAGED, suits_graphs, usable_paths
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import Layer, ModelShape, Precision, Weight
from gpuplan.planner.model.weights import BITSANDBYTES, is_packed, loaded_bytes, splits, weight_bytes
from gpuplan.planner.plan import BatchLimits, Constraints, Footprint, Workload
from gpuplan.units import MIB


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What differs between a GPU and a CPU. The engine reads the same figures."""

    sequences: int  # for each stage: a larger batch gains little
    step_tokens: int  # enough to keep the matrix units busy
    scratch_bytes: int  # attention and sampling work in pieces of this size
    slack_bytes: int  # what the allocator holds but cannot reuse, and cuBLAS's workspaces
    slack_share: float  # more of that, as a share of the activations
    link_bytes: int  # communication buffers
    margin_bytes: int
    margin_share: float  # of the peak

    def with_slack(self, activation_bytes: int) -> int:
        """What the allocator reserves to hold these activations."""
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
    ),
}
# An encoder's passes differ in shape, which leaves holes in the heap. Fitted on `python -m benchmarks.kinds`.
ENCODER_SIZING = SIZING | {"cpu": replace(SIZING["cpu"], slack_share=2.7)}
LOAD_CHUNK_BYTES = 8 * MIB  # the loader converts weights in pieces of this size
WIDEN_ELEMENTS = {"cuda": 8 * 2**20, "cpu": 2**18}  # without a kernel, a packed matrix is widened in such pieces
WIDEN_BYTES_PER_ELEMENT = 12  # of a piece: its codes, their values and their scales
ENCODER_PASS_TOKENS = {"cuda": 16384, "cpu": 512}  # on a CPU, more would leave the cache
FLOAT32_BYTES = 4
INT32_BYTES = 4
CacheKind = tuple[int, int | None, int]  # a layer's KV width, window and state width


def activation_bytes(shape: ModelShape, precision: Precision, tokens: int, mlp_shards: int = 1) -> int:
    """The activations that are alive at the widest point of a forward pass over `tokens` tokens."""
    mlp_width = max(layer.mlp_width for layer in shape.layers) // mlp_shards
    hidden_width = 4 * shape.hidden_size  # embeddings, the layer's input, the residual and its norm
    return tokens * (mlp_width + hidden_width) * precision.itemsize


def encoder_pass_tokens(kind: str, step_tokens: int) -> int:
    """The most padded tokens in one forward pass of an encoder. A step's texts are divided into several such."""
    return min(step_tokens, ENCODER_PASS_TOKENS[kind])


def _group_padding(kinds: Sequence[CacheKind]) -> dict[CacheKind, float]:
    """By how much vLLM enlarges each kind of cache. It puts the layers into groups of one size, and pads the last."""
    counts = Counter(kind for kind in kinds if kind[0] or kind[2])
    fewest, most = min(counts.values(), default=1), max(counts.values(), default=1)
    group = most if most < 1.5 * fewest else fewest
    return {kind: math.ceil(layers / group) * group / layers for kind, layers in counts.items()}


class Phase(NamedTuple):
    """A moment at which a running worker's memory may peak."""

    kv_tokens: int
    activation_bytes: int


class PrefixSums(NamedTuple):
    """Bytes summed over the layers: element i covers the first i layers."""

    kv: list[int]
    kv_and_weights: list[int]


class Need(NamedTuple):
    """What a stage holds at one moment: its layers' part of these prefix sums, and something more."""

    sums: list[int]
    other_bytes: int


class Room(NamedTuple):
    """What a device has for a stage's layers and activations."""

    n_bytes: int
    needs_by_batch: dict[BatchLimits, list[Need]]  # shared by devices of one kind


class MemoryModel:
    """Footprints for one model, precision, backend and tensor-parallel size.

    Every figure is for one rank. `first` and `last` say whether a stage begins or ends the pipeline.
    """

    def __init__(
        self,
        shape: ModelShape,
        workload: Workload,
        constraints: Constraints,
        precision: Precision,
        backend: Backend,
        tensor: int,
    ) -> None:
        self.shape = shape
        self.workload = workload
        self.constraints = constraints
        self.precision = precision
        self.backend = backend
        self.tensor = tensor
        self._sizing = ENCODER_SIZING if shape.encoder_only else SIZING
        self.weights = weight_bytes(shape, precision, tensor, backend.has_own_kernels)
        self.layer_sums = [0, *accumulate(self.weights.layers)]  # element i: the weights of the first i layers
        self.kv_shards = tensor if shape.splits_heads else 1
        self.state_shards = 1
        mlp_shards = tensor if shape.splits_heads and not shape.has_experts else 1
        if backend.has_own_kernels:  # KV heads that are fewer than the ranks are copied, and so is MLA's latent
            is_latent = any(layer.attention and layer.attention.latent_dim for layer in shape.layers)
            self.kv_shards = 1 if is_latent else min(tensor, shape.kv_heads)
            self.state_shards = tensor
            mlp_shards = 1 if shape.has_experts else tensor
        self.activation_bytes_per_token = activation_bytes(shape, precision, 1, mlp_shards)
        weights = [weight for layer in shape.layers for weight in layer.weights]
        self._max_linear_numel = max((w.numel for w in weights if w.kind == "linear"), default=0)
        packed = [w for w in (*weights, *shape.head) if precision.quantization and is_packed(w)]
        self._max_packed_numel = max((w.numel for w in packed if w.kind == "linear"), default=0)
        wide_experts = [w for w in weights if w.kind == "experts" and not (precision.quantization and is_packed(w))]
        self._max_wide_experts_numel = max((w.numel // (tensor if w.split else 1) for w in wide_experts), default=0)
        self._head_is_on_first = backend.keeps_tied_head_with_embedding and shape.tied
        self._has_graph_buffers = backend.separate_graph_buffers and tensor == 1 and suits_graphs(precision)
        self._has_experts = shape.has_experts
        self._max_window = shape.max_window
        self._max_kv_width = max(layer.kv_width for layer in shape.layers)
        # Layers whose caches are of one size are sized once.
        layer_kinds = [(layer.kv_width, layer.window, layer.state_width) for layer in shape.layers]
        self._layer_of_kind = dict(zip(layer_kinds, shape.layers, strict=True))
        self._kind_indices = list(map(list(self._layer_of_kind).index, layer_kinds))
        self._max_state_width = max(layer.state_width for layer in shape.layers)
        self._group_padding = _group_padding(layer_kinds) if backend.kv_block_tokens else {}
        self._sums: dict[tuple[int, BatchLimits], PrefixSums] = {}  # by KV tokens
        self._rooms: dict[tuple[str, bool, bool], Room] = {}  # by UUID, `first` and `last`
        self._needs_by_kind: dict[object, dict[BatchLimits, list[Need]]] = {}

    def is_split(self, weight: Weight) -> bool:
        return splits(weight, self.backend.has_own_kernels)

    def rank_bytes(self, weight: Weight) -> int:
        return loaded_bytes(weight, self.precision) // (self.tensor if self.is_split(weight) else 1)

    def fast_paths(self, device: Device) -> frozenset[str]:
        return usable_paths(device, self.precision, self.constraints.without)

    def max_peak_bytes(self, device: Device) -> int:
        """The largest peak that leaves its margin free on the device."""
        sizing = SIZING[device.kind]
        return int((self.constraints.offered_bytes(device) - sizing.margin_bytes) / (1 + sizing.margin_share))

    def footprint(self, device: Device, layers: range, batch: BatchLimits, offloaded: int = 0) -> Footprint:
        """The memory that `layers` take on `device`, when the last `offloaded` of them stay in host memory."""
        sizing = self._sizing[device.kind]
        first = layers.start == 0
        last = layers.stop == len(self.shape.layers)
        resident = self.layer_sums[layers.stop - offloaded] - self.layer_sums[layers.start]
        weights = resident + self._non_layer_bytes(first, last)

        def cache_bytes(kv_tokens: int) -> int:
            sums = self._prefix_sums(kv_tokens, batch).kv
            return sums[layers.stop] - sums[layers.start]

        phases = self._phases(device, batch, first, last, offloads=offloaded > 0)
        kv = cache_bytes(batch.kv_tokens)
        # What the fullest phase holds beyond a full cache, without the allocator's slack and with it.
        activations = max(cache_bytes(phase.kv_tokens) + phase.activation_bytes for phase in phases) - kv
        working = max(cache_bytes(phase.kv_tokens) + sizing.with_slack(phase.activation_bytes) for phase in phases) - kv
        runtime = self._runtime_bytes(device, first, last)
        load_peak = weights + runtime + self._load_scratch_bytes(device)
        peak = max(load_peak, weights + kv + working + runtime)
        return Footprint(
            weights_bytes=weights,
            kv_bytes=kv,
            activation_bytes=activations,
            overhead_bytes=runtime + working - activations,
            runtime_bytes=runtime,
            load_peak_bytes=load_peak,
            peak_bytes=peak,
            margin_bytes=sizing.margin_bytes + int(peak * sizing.margin_share),
        )

    def max_stop(self, device: Device, batch: BatchLimits, start: int, *, first: bool, last: bool) -> int:
        """The largest `stop` for which `range(start, stop)` of the layers fits on `device`: `footprint`'s inverse."""
        # A search spends most of its time here, so what depends on the device alone, or the batch alone, is kept.
        room = self._rooms.get((device.uuid, first, last)) or self._room(device, first, last)
        needs = room.needs_by_batch.get(batch) or self._needs(device, batch, first, last, room)
        stop = len(self.layer_sums)
        for sums, other_bytes in needs:
            stop = min(stop, bisect_right(sums, sums[start] + room.n_bytes - other_bytes) - 1)
        return stop

    def _room(self, device: Device, first: bool, last: bool) -> Room:
        fixed_bytes = self._non_layer_bytes(first, last) + self._runtime_bytes(device, first, last)
        alike = self._needs_by_kind.setdefault((device.kind, self.fast_paths(device), first, last), {})
        self._rooms[device.uuid, first, last] = room = Room(self.max_peak_bytes(device) - fixed_bytes, alike)
        return room

    def _needs(self, device: Device, batch: BatchLimits, first: bool, last: bool, room: Room) -> list[Need]:
        needs = [Need(self.layer_sums, self._load_scratch_bytes(device))]
        for phase in self._phases(device, batch, first, last, offloads=False):
            sums = self._prefix_sums(phase.kv_tokens, batch).kv_and_weights
            needs.append(Need(sums, self._sizing[device.kind].with_slack(phase.activation_bytes)))
        room.needs_by_batch[batch] = needs
        return needs

    def _non_layer_bytes(self, first: bool, last: bool) -> int:
        """A stage's weights that are in no layer: the embedding, the head, the final norm."""
        holds_head = first if self._head_is_on_first else last
        return self.weights.outside_layers(first, holds_head)

    def _prefix_sums(self, kv_tokens: int, batch: BatchLimits) -> PrefixSums:
        key = (kv_tokens, batch)
        if key not in self._sums:
            sizes = [self._cache_bytes(layer, kv_tokens, batch) for layer in self._layer_of_kind.values()]
            kv_sums = [0, *accumulate(map(sizes.__getitem__, self._kind_indices))]
            totals = list(map(add, kv_sums, self.layer_sums))
            self._sums[key] = PrefixSums(kv=kv_sums, kv_and_weights=totals)
        return self._sums[key]

    def _cache_bytes(self, layer: Layer, kv_tokens: int, batch: BatchLimits) -> int:
        """One layer's KV cache and recurrent state."""
        if self.backend.kv_block_tokens:
            return self._paged_cache_bytes(layer, kv_tokens, batch)
        num_states = batch.max_sequences
        own_numel = 0
        if self.backend.keeps_snapshots:
            num_states = batch.state_rows
            own_numel = layer.absorbed_numel
            if layer.window:  # all windowed layers have the same slots
                kv_tokens = batch.window_tokens(self._max_window or layer.window)
        elif self.backend.evicts_outside_window and layer.window:
            kv_tokens = min(kv_tokens, layer.window * batch.max_sequences)
        kv_numel = layer.kv_width * kv_tokens // self.kv_shards + own_numel
        return kv_numel * self.precision.itemsize + layer.state_width * num_states * FLOAT32_BYTES

    def _paged_cache_bytes(self, layer: Layer, kv_tokens: int, batch: BatchLimits) -> int:
        """A layer's share of vLLM's pool of blocks."""
        sequences = batch.max_sequences
        if layer.window:  # two steps may be in flight, and a window's ends each lie in a block
            blocks = 2 * max(self.backend.kv_block_tokens.values())
            kv_tokens = min(kv_tokens, sequences * (layer.window + blocks) + 2 * batch.step_tokens)
        n_bytes = layer.kv_width * kv_tokens * self.precision.itemsize // self.kv_shards
        # A block is made as large as a state. A sequence has two states, and leaves part of its last block empty.
        state_width = 2 * layer.state_width or (self._max_state_width if layer.kv_width else 0)
        n_bytes += (sequences + 1) * state_width * FLOAT32_BYTES // self.state_shards
        return int(n_bytes * self._group_padding.get((layer.kv_width, layer.window, layer.state_width), 1.0))

    def _runtime_bytes(self, device: Device, first: bool, last: bool) -> int:
        """What a worker holds whatever its layers and batch: contexts and communication buffers."""
        total = device.context_bytes + self.backend.runtime_bytes.get(device.kind, 0)
        is_split = self.tensor > 1 or not (first and last)
        if is_split and self.backend.multiprocess:
            total += SIZING[device.kind].link_bytes
        return total

    def _phases(self, device: Device, batch: BatchLimits, first: bool, last: bool, *, offloads: bool) -> list[Phase]:
        """The moments at which a stage's memory may peak."""
        streamed = self._streamed_bytes(device) if offloads else 0
        streamed += self._unfused_widening_bytes(device)
        tower = self._tower_bytes(device) if first else 0
        if self.shape.encoder_only:
            return [Phase(0, self._static_prefill_bytes(self._encoder_pass(device, batch)) + streamed)]
        if not self.backend.continuous_batching:  # the cache grows, so the prefill meets only the prompts' share of it
            rows = math.ceil(batch.step_tokens / self.workload.longest_prompt_tokens)
            return [
                Phase(0, rows * tower + streamed),
                Phase(batch.step_tokens, self._static_prefill_bytes(batch) + streamed),
                Phase(batch.kv_tokens, self._static_decode_bytes(device, batch, first, last) + streamed),
            ]
        activations = max(self._continuous_step_bytes(device, batch, last), tower) + streamed
        paths = self.fast_paths(device)
        is_capturable = not self._has_experts or FUSED_EXPERTS in paths  # transformers' experts sync with the host
        if self._has_graph_buffers and GRAPHS in paths and is_capturable and not offloads:
            activations += self._graph_bytes(batch, first, last, is_paged=PAGED in paths)
        return [Phase(batch.kv_tokens, activations)]

    def _encoder_pass(self, device: Device, batch: BatchLimits) -> BatchLimits:
        tokens = encoder_pass_tokens(device.kind, batch.step_tokens)
        return replace(batch, step_tokens=max(tokens, self.workload.longest_prompt_tokens))

    def _tower_bytes(self, device: Device) -> int:
        """The vision tower's input and activations, for the row with the most pixels."""
        tower = self.shape.tower
        if tower is None or not self.workload.image_values:
            return 0
        patches = self.workload.image_values // tower.patch_values
        live = patches * tower.width * self.precision.itemsize + 2 * self.workload.image_bytes
        # Its tensors are so large that each goes back to the system, and the heap's slack does not apply.
        return int(live / (1 + SIZING["cpu"].slack_share)) if device.kind == "cpu" else live

    def _graph_bytes(self, batch: BatchLimits, first: bool, last: bool, *, is_paged: bool) -> int:
        """What the decode graphs keep for themselves: a pool for their activations, and their logits twice."""
        sizing = SIZING["cuda"]
        rows = batch.max_sequences
        if not (first and last):  # a micro-batch, of which there are at least two
            rows = min(math.ceil(rows / 2), self.constraints.batch or sizing.sequences)
        pool = rows * self.activation_bytes_per_token + self._dequant_bytes(batch)
        logits = 2 * rows * self.shape.vocab_size * self.precision.itemsize if last else 0
        if self._has_experts and is_paged:  # paged attention leaves the step's scratch free
            return max(0, pool + logits - sizing.scratch_bytes)
        # The portable attention gathers keys within the graph, and works on a few copies of them.
        all_keys = rows * self.workload.max_sequence_tokens * self._max_kv_width * self.precision.itemsize
        return max(pool, min(sizing.scratch_bytes, 4 * all_keys)) + logits

    def _logits_bytes(self, batch: BatchLimits) -> int:
        return batch.logits_rows(self.workload) * self.shape.vocab_size * self.precision.itemsize

    def _continuous_step_bytes(self, device: Device, batch: BatchLimits, last: bool) -> int:
        """The activations of one step of continuous batching."""
        itemsize = self.precision.itemsize
        scratch = SIZING[device.kind].scratch_bytes
        if self.backend.has_own_kernels and device.kind == "cuda":  # no masks, and nothing gathered or widened
            sampling = (
                3 * batch.logits_rows(self.workload) * self.shape.vocab_size * FLOAT32_BYTES
            )  # top-p sorts float32 logits
            logits = self._logits_bytes(batch) + sampling if last else 0
            return max(batch.step_tokens * self.activation_bytes_per_token, logits)
        longest = self.workload.max_sequence_tokens
        longest_kv = longest * self._max_kv_width * itemsize // self.kv_shards
        gathered_kv = max(scratch, longest_kv)
        masks = batch.step_tokens * longest * itemsize
        body = batch.step_tokens * self.activation_bytes_per_token + gathered_kv + masks + self._dequant_bytes(batch)
        slot_table = 2 * batch.max_sequences * longest * INT32_BYTES  # and an upload of all of it
        if self._max_window:
            slot_table += batch.max_sequences * longest * INT32_BYTES
        if not last:
            return body + slot_table
        copies = 1 if self.tensor == 1 else 2  # all-gathered, then concatenated
        return max(body, copies * self._logits_bytes(batch) + scratch) + slot_table

    def _static_prefill_bytes(self, batch: BatchLimits) -> int:
        """The activations of a static batch's prefill, which takes all of its prompts at once."""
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

    def _static_decode_bytes(self, device: Device, batch: BatchLimits, first: bool, last: bool) -> int:
        """The activations of a static batch's last decode step, when its cache is at its fullest."""
        shape = self.shape
        # A layer's cache is copied to grow it, and its KV heads may be repeated for their query heads.
        attention = batch.kv_tokens * 2 * (shape.kv_heads + shape.heads) * shape.head_dim * self.precision.itemsize
        body = batch.max_sequences * self.activation_bytes_per_token + attention + self._dequant_bytes(batch)
        if first:  # logits come back to the first device, where a float32 copy is processed
            float32_logits = batch.max_sequences * shape.vocab_size * FLOAT32_BYTES
            return max(body, self._logits_bytes(batch) + 2 * float32_logits + SIZING[device.kind].scratch_bytes)
        if last and not self._head_is_on_first:
            return max(body, self._logits_bytes(batch))
        return body

    def _streamed_bytes(self, device: Device) -> int:
        """Offloaded weights on their way through the device."""
        if device.kind == "cpu":
            return 2 * max(self.weights.layers)  # the pages of the layer in use, and of the one before
        # accelerate brings in one module at a time: a matrix, or all of a layer's experts.
        experts = max(sum(w.numel for w in layer.weights if w.kind == "experts") for layer in self.shape.layers)
        return max(self._max_linear_numel, experts) * self.precision.itemsize

    def _unfused_widening_bytes(self, device: Device) -> int:
        """The temporaries with which a card widens a packed matrix, if it does without the kernel for that."""
        stored = self.shape.stored_quantization
        if device.kind != "cuda" or stored is None or stored.loader != "gpuplan" or self.backend.has_own_kernels:
            return 0
        return 0 if FUSED_WIDENING in self.fast_paths(device) else WIDEN_ELEMENTS["cuda"] * WIDEN_BYTES_PER_ELEMENT

    def _dequant_bytes(self, batch: BatchLimits) -> int:
        """The temporaries of a quantized matmul: the dequantized matrix and, for int8, 32-bit accumulators."""
        quantization = self.precision.quantization
        if quantization is None:
            return 0
        total = self._max_packed_numel * self.precision.itemsize
        if quantization.bits == 8 and quantization.loader != "gpuplan":
            total += batch.step_tokens * self.activation_bytes_per_token
        return total

    def _load_scratch_bytes(self, device: Device) -> int:
        """What the loader holds beside the weights, at most."""
        itemsize = self.precision.itemsize
        fusing = 2 * self._max_wide_experts_numel * itemsize  # experts are stacked, then concatenated
        if self.precision.method in BITSANDBYTES and not self.shape.stored_quantization:
            # One matrix as it was read, and the quantizer's working copies of it.
            quantizer_itemsize = 4 if device.kind == "cuda" else 16
            return max(fusing, self._max_linear_numel * (itemsize + quantizer_itemsize))
        if self.precision.quantization:  # a matrix is rearranged, or widened to check its kernel
            widening = WIDEN_ELEMENTS[device.kind] * WIDEN_BYTES_PER_ELEMENT
            return max(fusing, self._max_packed_numel * itemsize + widening)
        return max(fusing, LOAD_CHUNK_BYTES)
