"""Try replicas x pipeline x tensor x precision over the devices, and keep the quickest that fits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuplan.planner.cost.memory import MemoryModel
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape, Precision
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Layout, Replica, RuntimeOverrides, Workload
from gpuplan.planner.search.options import choose_backend, precision_tiers, tensor_obstacle
from gpuplan.planner.search.partition import Fitter, Stages

LONG_JOB_ROWS = 10_000_000
WORTH_A_DEVICE = 0.05  # a layout must be this much quicker to beat a smaller or simpler one
SPLIT_RISK = 1.25  # a split depends on links and dies whole, so it must gain this much over replicas


@dataclass(frozen=True)
class Candidate:
    precision: Precision
    replicas: tuple[Replica, ...]
    seconds: float

    @property
    def layout(self) -> Layout:
        return Layout(len(self.replicas), self.replicas[0].pipeline, self.replicas[0].tensor)

    @property
    def devices(self) -> list[Device]:
        return [device for replica in self.replicas for device in replica.devices]

    @property
    def score(self) -> float:
        return self.seconds * (SPLIT_RISK if len(self.replicas[0].placements) > 1 else 1)


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """The fewest devices, and then the fewest in a replica, among those nearly as quick as the quickest."""
    least = min(candidate.score for candidate in candidates)
    near = (candidate for candidate in candidates if candidate.score <= least * (1 + WORTH_A_DEVICE))
    return min(near, key=lambda c: (len(c.devices), len(c.replicas[0].placements), c.score))


class Search:
    def __init__(
        self,
        shape: ModelShape,
        hardware: Hardware,
        workload: Workload,
        constraints: Constraints,
        overrides: RuntimeOverrides = NO_OVERRIDES,
    ) -> None:
        self.shape, self.hardware, self.workload, self.constraints = shape, hardware, workload, constraints
        self.overrides = overrides
        self.effective = overrides.applied_to(constraints)
        self.backend = choose_backend(shape, self.effective, overrides.generate_because)
        self.links_through_host = overrides.links_through_host or hardware.links_through_host

    def run(self, offered: Sequence[Device]) -> list[Candidate]:
        """Everything that fits in the best precision that fits at all. Busy cards come in only if needed."""
        devices = [device for device in offered if not device.closed]
        tiers = precision_tiers(self.shape, self.effective, self.backend, devices)
        for tier in tiers:
            for spare_busy in (True, False) if any(device.busy for device in devices) else (False,):
                found = [
                    candidate
                    for precision, able in tier
                    for candidate in self._layouts(precision, [d for d in able if not (spare_busy and d.busy)])
                ]
                if found:
                    return found
        plain = [option for tier in tiers for option in tier if not option[0].quantization]
        return [candidate for precision, able in plain for candidate in self._offloaded(precision, able)]

    def fitter(self, precision: Precision, tensor: int = 1) -> Fitter:
        memory = MemoryModel(self.shape, self.workload, self.effective, precision, self.backend, tensor)
        return Fitter(memory, TimeModel(memory, self.hardware, self.links_through_host))

    def _layouts(self, precision: Precision, devices: list[Device]) -> Iterator[Candidate]:
        constraints = self.effective
        most = min(len(devices), constraints.max_gpus or len(devices))
        for tensor in _sizes(constraints.tensor, most):
            if tensor_obstacle(self.shape, precision, self.backend, tensor):
                continue
            dealer = DeviceAssigner(self.fitter(precision, tensor), devices)
            for pipeline in _sizes(constraints.pipeline, min(most // tensor, len(self.shape.layers))):
                for replicas in _sizes(constraints.replicas, most // (tensor * pipeline)):
                    rows = self.workload.rows and math.ceil(self.workload.rows / replicas)
                    dealt = [self._candidate(precision, hand) for hand in dealer.deal(replicas, pipeline, rows)]
                    if dealt:
                        yield min(dealt, key=lambda candidate: candidate.seconds)

    def _offloaded(self, precision: Precision, devices: list[Device]) -> Iterator[Candidate]:
        constraints, host = self.effective, self.hardware.host
        on_gpus = bool(devices) and devices[0].kind == "cuda"
        allowed = on_gpus and host is not None if constraints.offload is None else constraints.offload
        if not allowed or (constraints.tensor or 1) > 1 or not self.backend.supports_offload:
            return
        fitter = self.fitter(precision)
        ordered = [d for d in _by_room(fitter.memory, devices) if d.mig_slice is None] or devices[:1]
        n_replicas = constraints.replicas or 1
        for pipeline in _sizes(
            constraints.pipeline, min(len(ordered), constraints.max_gpus or len(ordered)) // n_replicas
        ):
            hands = (ordered[n : n_replicas * pipeline : n_replicas] for n in range(n_replicas))
            replicas = [replica for hand in hands if (replica := fitter.fit_offloaded(hand, self.workload.rows))]
            if len(replicas) == n_replicas and (
                not host or offloaded_bytes(fitter.memory, replicas) <= 0.9 * host.free_bytes
            ):
                yield self._candidate(precision, replicas)

    def _candidate(self, precision: Precision, replicas: Sequence[Replica]) -> Candidate:
        rows = LONG_JOB_ROWS if self.workload.rows is None else self.workload.rows
        seconds = replicas[0].load_seconds + rows / sum(replica.rows_per_second for replica in replicas)
        in_order = sorted(replicas, key=lambda replica: min((d.index, d.mig_slice or 0) for d in replica.devices))
        return Candidate(precision, tuple(in_order), seconds)


def offloaded_bytes(memory: MemoryModel, replicas: Sequence[Replica]) -> int:
    sums = memory.layer_sums
    return sum(sums[p.layers.stop] - sums[p.layers.stop - p.offloaded] for r in replicas for p in r.placements)


def _sizes(fixed: int | None, most: int) -> Sequence[int]:
    return range(1, most + 1) if fixed is None else [fixed] * (fixed <= most)


def _by_room(memory: MemoryModel, devices: Sequence[Device]) -> list[Device]:
    return sorted(devices, key=lambda d: (d.context_bytes - memory.room_bytes(d), d.index))


class DeviceAssigner:
    """Deals devices out to replicas.

    Subsets are too many to try. Each deal gives the k-th roomiest device a fixed role instead, and the
    k-th roomiest can only grow when memory is freed: so freeing memory never turns a fit into a refusal.
    """

    def __init__(self, fitter: Fitter, devices: Sequence[Device]) -> None:
        self.fitter = fitter
        self.by_room = _by_room(fitter.memory, devices)
        self.fitted: dict[tuple[tuple[str, ...], int | None], Replica | None] = {}

    def deal(self, replicas: int, pipeline: int, rows: int | None) -> Iterator[list[Replica]]:
        size = pipeline * self.fitter.memory.tensor
        roomiest = [d for d in self.by_room if size == 1 or d.mig_slice is None]  # a process gets one slice
        if len(roomiest) < replicas * size:
            return
        top = roomiest[: replicas * size]
        quickest = sorted(roomiest, key=lambda device: -device.speed.bytes_per_second)
        orders = (roomiest, quickest, sorted(top, key=lambda device: device.index))  # neighbours share links
        deals = [[order[at : at + size] for at in range(0, len(order) - size + 1, size)] for order in orders]
        # Back and forth, so that each replica gets large and small cards.
        deals.append(
            [
                [top[n * replicas + (r if n % 2 == 0 else replicas - 1 - r)] for n in range(size)]
                for r in range(replicas)
            ]
        )
        for hands in deals:
            fitting = [replica for hand in hands if (replica := self._fit(hand, rows))]
            if len(fitting) >= replicas:
                yield sorted(fitting, key=lambda replica: -replica.rows_per_second)[:replicas]

    def _fit(self, hand: Sequence[Device], rows: int | None) -> Replica | None:
        key = (tuple(sorted(device.uuid for device in hand)), rows)
        if key not in self.fitted:
            self.fitted[key] = self.fitter.fit(self._stages(hand), rows)
        return self.fitted[key]

    def _stages(self, hand: Sequence[Device]) -> Stages:
        """The ends hold the embedding and the head, so they get the most room."""
        tensor = self.fitter.memory.tensor
        ordered = _by_room(self.fitter.memory, hand)
        stages = [ordered[at : at + tensor] for at in range(0, len(ordered), tensor)]
        alike = len({self.fitter.memory.room_bytes(device) for device in hand}) == 1
        return stages if alike else [*stages[1:], stages[0]]
