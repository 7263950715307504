"""How much memory a range of layers takes on a device, with a given batch."""

from bisect import bisect_right
from itertools import accumulate
from operator import add
from typing import NamedTuple

from gpuplan.planner.cost.backends.base import CostModel, Phase, StageRole
from gpuplan.planner.cost.host_tier import HostTier
from gpuplan.planner.cost.sizing import LOAD_CHUNK_BYTES, SIZING, WIDEN_BYTES_PER_ELEMENT, WIDEN_ELEMENTS
from gpuplan.planner.fast_paths import FUSED_WIDENING
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.weights import is_packed
from gpuplan.planner.offload import NO_OFFLOAD, Offload
from gpuplan.planner.plan import BatchLimits, Footprint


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
    """Adds the weights to a backend's costs, over any range of layers. Every figure is for one rank."""

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        layers = costs.shape.layers
        self.layer_sums = [0, *accumulate(costs.weights.layers)]  # element i: the weights of the first i layers
        weights = [weight for layer in layers for weight in layer.weights]
        self._max_linear_numel = max((w.numel for w in weights if w.kind == "linear"), default=0)
        is_quantized = costs.precision.quantization is not None
        wide_experts = [w for w in weights if w.kind == "experts" and not (is_quantized and is_packed(w))]
        self._max_experts_numel = max((w.numel // (costs.tensor if w.split else 1) for w in wide_experts), default=0)
        # Layers whose caches are of one size are sized once.
        self._layer_of_kind = {layer.cache_kind: layer for layer in layers}
        self._kind_indices = [list(self._layer_of_kind).index(layer.cache_kind) for layer in layers]
        self._sums: dict[tuple[int, BatchLimits], PrefixSums] = {}  # by KV tokens
        self._rooms: dict[tuple[str, bool, bool], Room] = {}  # by UUID, `first` and `last`
        self._needs_by_kind: dict[object, dict[BatchLimits, list[Need]]] = {}
        self._tiers: dict[range, HostTier] = {}

    def max_peak_bytes(self, device: Device) -> int:
        """The largest peak that leaves its margin free on the device."""
        sizing = SIZING[device.kind]
        return int((self.costs.constraints.offered_bytes(device) - sizing.margin_bytes) / (1 + sizing.margin_share))

    def footprint(self, device: Device, layers: range, batch: BatchLimits, offload: Offload = NO_OFFLOAD) -> Footprint:
        """The memory that `layers` take on `device`."""
        sizing = self.costs.sizing[device.kind]
        first = layers.start == 0
        last = layers.stop == len(self.costs.shape.layers)
        resident = self.layer_sums[layers.stop] - self.layer_sums[layers.start] - offload.host_bytes
        weights = resident + offload.buffer_bytes + self._non_layer_bytes(first, last)

        def cache_bytes(kv_tokens: int) -> int:
            sums = self._prefix_sums(kv_tokens, batch).kv
            return sums[layers.stop] - sums[layers.start]

        phases = self._phases(device, batch, StageRole(first, last, offloads=bool(offload)))
        kv = cache_bytes(batch.kv_tokens)
        # What the fullest phase holds beyond a full cache, without the allocator's slack and with it.
        activations = max(cache_bytes(phase.kv_tokens) + phase.activation_bytes for phase in phases) - kv
        working = max(cache_bytes(phase.kv_tokens) + sizing.with_slack(phase.activation_bytes) for phase in phases) - kv
        runtime = self._runtime_bytes(device, first, last)
        load_peak = weights + runtime + self._load_scratch_bytes(device)
        if offload:
            load_peak += self._tier(layers).largest_bytes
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

    def least_offload(self, device: Device, layers: range, batch: BatchLimits) -> Offload | None:
        """The least that must stay in host memory for the rest to fit. None if nothing is enough."""
        max_peak_bytes = self.max_peak_bytes(device)
        if self.footprint(device, layers, batch).peak_bytes <= max_peak_bytes:
            return NO_OFFLOAD
        tier = self._tier(layers)
        most = tier.everything
        spare_bytes = max_peak_bytes - self.footprint(device, layers, batch, most).peak_bytes
        return tier.saving(most.host_bytes - most.buffer_bytes - spare_bytes)

    def _tier(self, layers: range) -> HostTier:
        if layers not in self._tiers:
            self._tiers[layers] = HostTier(self.costs, layers)
        return self._tiers[layers]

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
        alike = self._needs_by_kind.setdefault((device.kind, self.costs.fast_paths(device), first, last), {})
        self._rooms[device.uuid, first, last] = room = Room(self.max_peak_bytes(device) - fixed_bytes, alike)
        return room

    def _needs(self, device: Device, batch: BatchLimits, first: bool, last: bool, room: Room) -> list[Need]:
        needs = [Need(self.layer_sums, self._load_scratch_bytes(device))]
        for phase in self._phases(device, batch, StageRole(first, last)):
            sums = self._prefix_sums(phase.kv_tokens, batch).kv_and_weights
            needs.append(Need(sums, self.costs.sizing[device.kind].with_slack(phase.activation_bytes)))
        room.needs_by_batch[batch] = needs
        return needs

    def _non_layer_bytes(self, first: bool, last: bool) -> int:
        """A stage's weights that are in no layer: the embedding, the head, the final norm."""
        holds_head = first if self.costs.head_is_on_first else last
        return self.costs.weights.outside_layers(first, holds_head)

    def _prefix_sums(self, kv_tokens: int, batch: BatchLimits) -> PrefixSums:
        key = (kv_tokens, batch)
        if key not in self._sums:
            sizes = [self.costs.cache_bytes(layer, kv_tokens, batch) for layer in self._layer_of_kind.values()]
            kv_sums = [0, *accumulate(map(sizes.__getitem__, self._kind_indices))]
            totals = list(map(add, kv_sums, self.layer_sums))
            self._sums[key] = PrefixSums(kv=kv_sums, kv_and_weights=totals)
        return self._sums[key]

    def _runtime_bytes(self, device: Device, first: bool, last: bool) -> int:
        """What a worker holds whatever its layers and batch: contexts and communication buffers."""
        total = device.context_bytes + self.costs.runtime_bytes.get(device.kind, 0)
        is_split = self.costs.tensor > 1 or not (first and last)
        if is_split and self.costs.backend.multiprocess:
            total += SIZING[device.kind].link_bytes
        return total

    def _phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        """The backend's phases, each with the weights that are then on their way through the device."""
        passing_bytes = self._unfused_widening_bytes(device)
        if role.offloads and not self.costs.backend.streams_weights:
            passing_bytes += self._accelerate_bytes(device)
        return [Phase(tokens, n_bytes + passing_bytes) for tokens, n_bytes in self.costs.phases(device, batch, role)]

    def _accelerate_bytes(self, device: Device) -> int:
        """The weights that accelerate has offloaded, on their way through the device."""
        if device.kind == "cpu":
            return 2 * max(self.costs.weights.layers)  # the pages of the layer in use, and of the one before
        # It brings in one module at a time: a matrix, or all of a layer's experts.
        experts = max(sum(w.numel for w in layer.weights if w.kind == "experts") for layer in self.costs.shape.layers)
        return max(self._max_linear_numel, experts) * self.costs.precision.itemsize

    def _unfused_widening_bytes(self, device: Device) -> int:
        """The temporaries with which a card widens a packed matrix, if it does without the kernel for that."""
        widens = self.costs.precision.has_own_layout and not self.costs.backend.multiplies_packed
        if device.kind != "cuda" or not widens or FUSED_WIDENING in self.costs.fast_paths(device):
            return 0
        return WIDEN_ELEMENTS["cuda"] * WIDEN_BYTES_PER_ELEMENT

    def _load_scratch_bytes(self, device: Device) -> int:
        """What the loader holds beside the weights, at most."""
        itemsize = self.costs.precision.itemsize
        if self.costs.precision.on_trial:  # it first runs its longest text in float32
            longest = self.costs.workload.longest_prompt_tokens
            phases = self.costs.phases(device, BatchLimits(1, longest, longest), StageRole(first=True, last=True))
            return self.costs.weights.total + SIZING[device.kind].with_slack(2 * phases[0].activation_bytes)
        fusing = 2 * self._max_experts_numel * itemsize  # experts are stacked, then concatenated
        if self.costs.precision.uses_bitsandbytes and not self.costs.shape.stored_quantization:
            # One matrix as it was read, and the quantizer's working copies of it.
            quantizer_itemsize = 4 if device.kind == "cuda" else 16
            return max(fusing, self._max_linear_numel * (itemsize + quantizer_itemsize))
        if self.costs.precision.quantization:  # a matrix is packed, rearranged, merged, or widened for a trial
            widening = WIDEN_ELEMENTS[device.kind] * WIDEN_BYTES_PER_ELEMENT
            pieces = 0 if self.costs.shape.stored_quantization else self.costs.max_packed_numel
            return max(fusing, self.costs.max_packed_numel * itemsize + pieces + widening)
        return max(fusing, LOAD_CHUNK_BYTES)
