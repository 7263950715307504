"""Which of a stage's weights can stay in host memory, and how much room that makes on its device."""

import operator
from bisect import bisect_left
from collections import Counter
from functools import reduce
from itertools import accumulate

from gpuplan.planner.cost.backends.base import CostModel
from gpuplan.planner.model.spec import Precision, Weight
from gpuplan.planner.model.weights import is_packed, loaded_bytes
from gpuplan.planner.offload import NUM_BUFFERS, Offload, Part, PartKind


class HostTier:
    """The offloads that one range of layers allows, from the smallest to the largest."""

    def __init__(self, costs: CostModel, layers: range) -> None:
        self._parts: list[Part] = []
        self._buffer_bytes: list[int] = []  # once this part and those before it have left
        self.largest_bytes = 0  # of the matrices that the loader passes through the device
        if costs.backend.streams_weights:
            self._add_streamed(costs, layers, "experts")
            self._add_streamed(costs, layers, "linear")
        elif not costs.precision.quantization:
            self._add([Part(index, "layer", costs.weights.layers[index]) for index in layers], buffer_bytes=0)
        host_bytes = accumulate(part.n_bytes for part in self._parts)
        self._most_saved_bytes = list(accumulate(map(operator.sub, host_bytes, self._buffer_bytes), max))

    @property
    def everything(self) -> Offload:
        return Offload(tuple(self._parts), self._buffer_bytes[-1] if self._parts else 0)

    def saving(self, n_bytes: int) -> Offload | None:
        """The smallest offload that frees this much of the device, or None if none does."""
        last = bisect_left(self._most_saved_bytes, max(1, n_bytes))
        return Offload(tuple(self._parts[: last + 1]), self._buffer_bytes[last]) if last < len(self._parts) else None

    def _add_streamed(self, costs: CostModel, layers: range, kind: PartKind) -> None:
        """A buffer has a place for each matrix of each kind of layer. Matrices of one size share theirs."""
        precision = costs.precision
        sizes = {
            index: Counter(
                (weight.rows, loaded_bytes(weight, precision))
                for weight in costs.shape.layers[index].weights
                if weight.kind == kind and _can_stream(weight, precision)
            )
            for index in layers
        }
        places: Counter[tuple[int, int]] = reduce(operator.or_, sizes.values(), Counter())
        self.largest_bytes = max([self.largest_bytes, *(n_bytes for _, n_bytes in places)])
        parts = [Part(index, kind, _total_bytes(own)) for index, own in sizes.items() if own]
        self._add(parts, min(NUM_BUFFERS, len(parts)) * _total_bytes(places))

    def _add(self, parts: list[Part], buffer_bytes: int) -> None:
        earlier_bytes = self._buffer_bytes[-1] if self._parts else 0
        self._parts += sorted(parts, key=lambda part: part.rank)
        self._buffer_bytes += [earlier_bytes + buffer_bytes] * len(parts)


def _total_bytes(sizes: Counter[tuple[int, int]]) -> int:
    return sum(count * n_bytes for (_, n_bytes), count in sizes.items())


def _can_stream(weight: Weight, precision: Precision) -> bool:
    """False for what another package has packed. With nf4 at load, only the experts are in our layout."""
    if not precision.quantization or precision.has_own_layout:
        return True
    return weight.kind == "experts" and is_packed(weight) and weight.stored_bytes is None
