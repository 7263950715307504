"""Choose which devices make up each replica of a layout, and the order of their stages."""

from collections.abc import Iterator, Sequence

from gpuplan.planner.cost.memory import MemoryModel
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Replica
from gpuplan.planner.search.partition import Fitter, Stages


def by_capacity(memory: MemoryModel, devices: Sequence[Device]) -> list[Device]:
    """The devices, from the one with the most memory for the model to the one with the least."""
    return sorted(devices, key=lambda d: (d.context_bytes - memory.max_peak_bytes(d), d.index))


class DeviceAssigner:
    """Groups devices into replicas, for one precision and tensor-parallel size.

    Subsets are too many to try. Each grouping gives the k-th largest device a fixed role instead, and the
    k-th largest can only grow when memory is freed: so freeing memory never turns a fit into a refusal.
    """

    def __init__(self, fitter: Fitter, devices: Sequence[Device], coarse: bool = False) -> None:
        """With `coarse`, the first grouping that fits will do."""
        self._coarse = coarse
        self._fitter = fitter
        self._largest_first = by_capacity(fitter.memory, devices)
        self._rooms = [max(0, fitter.memory.max_peak_bytes(d) - d.context_bytes) for d in self._largest_first]
        self._fitted: dict[tuple[tuple[str, ...], int | None], Replica | None] = {}  # by UUIDs and rows

    def assignments(self, n_replicas: int, pipeline: int, rows: int | None) -> Iterator[list[Replica]]:
        """For each grouping in which enough groups fit, its fastest replicas. `rows` is one replica's share."""
        rooms = self._rooms[: n_replicas * pipeline * self._fitter.costs.tensor]
        if sum(rooms) < n_replicas * self._fitter.least_bytes():
            return
        for groups in self._groupings(n_replicas, pipeline * self._fitter.costs.tensor):
            fitted = (self._fit(group, rows) for group in groups)
            replicas = [replica for replica in fitted if replica]
            if len(replicas) >= n_replicas:
                yield sorted(replicas, key=lambda replica: -replica.rows_per_second)[:n_replicas]
                if self._coarse:
                    return

    def _groupings(self, n_replicas: int, group_size: int) -> Iterator[list[list[Device]]]:
        # A MIG slice holds a whole replica or nothing.
        largest_first = [d for d in self._largest_first if group_size == 1 or d.mig_slice is None]
        if len(largest_first) < n_replicas * group_size:
            return
        largest = largest_first[: n_replicas * group_size]
        fastest_first = sorted(largest_first, key=lambda device: -device.speed.bytes_per_second)
        by_index = sorted(largest, key=lambda device: device.index)  # neighbours share links
        for order in (largest_first, fastest_first, by_index):
            yield [order[i : i + group_size] for i in range(0, len(order) - group_size + 1, group_size)]
        yield _snake_groups(largest, n_replicas)

    def _fit(self, group: Sequence[Device], rows: int | None) -> Replica | None:
        key = (tuple(sorted(device.uuid for device in group)), rows)
        if key not in self._fitted:
            self._fitted[key] = self._fitter.fit(self._stages(group), rows)
        return self._fitted[key]

    def _stages(self, group: Sequence[Device]) -> Stages:
        """Order a group into stages. The two ends hold the embedding and the head, so they get the largest devices."""
        memory = self._fitter.memory
        ordered = by_capacity(memory, group)
        stages = [ordered[i : i + memory.costs.tensor] for i in range(0, len(ordered), memory.costs.tensor)]
        all_equal = len({memory.max_peak_bytes(device) for device in group}) == 1
        return stages if all_equal else [*stages[1:], stages[0]]


def _snake_groups(devices: Sequence[Device], n_groups: int) -> list[list[Device]]:
    """Distribute the devices over the groups back and forth, so that each group gets large ones and small ones."""
    groups: list[list[Device]] = [[] for _ in range(n_groups)]
    for i, device in enumerate(devices):
        lap, position = divmod(i, n_groups)
        if lap % 2:
            position = n_groups - 1 - position
        groups[position].append(device)
    return groups
