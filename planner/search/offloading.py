"""Fit one replica that keeps some weights in host memory: how many, with what batch, and how long a step."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from gpuplan.planner.cost.memory import MemoryModel
from gpuplan.planner.cost.sizing import MAX_SEQUENCES, SIZING
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.hardware.types import Host
from gpuplan.planner.offload import Offload, Part
from gpuplan.planner.plan import BatchLimits, Replica, host_bytes
from gpuplan.planner.search.partition import MIN_GAIN, Fitter, Stages

MAX_HOST_SHARE = 0.9  # of the host's free memory
LONGER_STEPS = (2, 4, 8)  # times the usual


@dataclass(frozen=True)
class HostRoom:
    """What a plan may take of the host's memory."""

    n_bytes: float
    pinnable_bytes: float

    @classmethod
    def of(cls, host: Host | None, is_needed: bool) -> "HostRoom":
        """A model that would run without it takes only what can be pinned."""
        if host is None:
            return cls(math.inf, math.inf)
        free_bytes = MAX_HOST_SHARE * host.free_bytes
        return cls(free_bytes if is_needed else min(free_bytes, host.pinnable_bytes), host.pinnable_bytes)

    def pin(self, offloads: Sequence[Offload]) -> list[Offload]:
        """Pin the first of all their parts, as many as there is room for."""
        parts = {part for offload in offloads for part in offload.parts}
        if sum(part.n_bytes for part in parts) <= self.pinnable_bytes:
            return [replace(offload, num_pinned=len(offload.parts)) for offload in offloads]
        ranked = sorted(parts, key=lambda part: part.rank)
        totals = accumulate(part.n_bytes for part in ranked)
        pinned: set[Part] = {part for part, total in zip(ranked, totals, strict=True) if total <= self.pinnable_bytes}
        return [replace(offload, num_pinned=len(pinned.intersection(offload.parts))) for offload in offloads]


class OffloadingFitter(Fitter):
    """A larger batch leaves room for fewer weights, but spreads the copying over more rows. So several are timed."""

    def __init__(self, memory: MemoryModel, time: TimeModel, room: HostRoom) -> None:
        super().__init__(memory, time)
        is_pinned = self.costs.backend.streams_weights
        self.room = room if is_pinned else replace(room, pinnable_bytes=0)

    def least_bytes(self) -> int:
        return int(max(0, super().least_bytes() - self.room.n_bytes))

    def max_num_seqs(self, stages: Stages, rows: int | None) -> int:
        if not self.costs.backend.streams_weights or self.costs.workload.is_interactive:
            return super().max_num_seqs(stages, rows)
        limit = self.costs.constraints.batch or MAX_SEQUENCES * len(stages)
        return min(limit, rows or limit)

    def fit(self, stages: Stages, rows: int | None) -> Replica | None:
        """Of the replicas that are nearly the quickest, the one that takes the least host memory."""
        totals = [0, *accumulate(max(1, self.memory.max_peak_bytes(device)) for (device,) in stages)]
        cuts = [round(self.n_layers * total / totals[-1]) for total in totals]
        if len(set(cuts)) < len(cuts) or cuts[1] < self.first_cut or cuts[-2] > self.last_cut:
            return None
        replicas = list(self._options(stages, cuts, rows))
        best = max((replica.rows_per_second for replica in replicas), default=0)
        near_best = (replica for replica in replicas if replica.rows_per_second >= (1 - MIN_GAIN) * best)
        chosen = min(near_best, key=lambda one: (self._host_bytes(one), -one.rows_per_second), default=None)
        return chosen and self._with_places_for_short_answers(stages, cuts, chosen, rows)

    def shared(self, replicas: Sequence[Replica]) -> list[Replica] | None:
        """The same replicas, pinning no more together than one may. None if the host has no room for them all."""
        placements = [placement for replica in replicas for placement in replica.placements]
        if host_bytes(placements, self.costs.backend) > self.room.n_bytes:
            return None
        offloads = iter(self.room.pin([placement.offload for placement in placements]))
        return [
            replace(replica, placements=tuple(replace(one, offload=next(offloads)) for one in replica.placements))
            for replica in replicas
        ]

    def _options(self, stages: Stages, cuts: Sequence[int], rows: int | None) -> Iterator[Replica]:
        """For ever longer steps, while those pay: the largest batch that fits, and smaller ones that keep up."""
        kind = stages[0][0].kind
        sizes = _ladder(self.max_num_seqs(stages, rows))
        best = 0.0
        for factor in (0, *LONGER_STEPS) if self.costs.backend.streams_weights else (0,):
            min_tokens = factor * SIZING[kind].step_tokens

            def batch_of(sequences: int, min_tokens: int = min_tokens) -> BatchLimits:
                batch = self.batch(kind, sequences, tight=True)
                return replace(batch, step_tokens=max(batch.step_tokens, min_tokens))

            if not factor:
                sizes = sizes[: bisect_left(sizes, True, key=lambda n: not self._offloads(stages, cuts, batch_of(n)))]
            while factor and sizes and not self._offloads(stages, cuts, batch_of(sizes[-1])):
                del sizes[-1]
            if not sizes or min_tokens > sizes[-1] * self.costs.workload.prefill_tokens:
                return
            best, earlier_best = 0.0, best
            for sequences in sizes[::-2]:
                batch = batch_of(sequences)
                offloads = self._offloads(stages, cuts, batch)
                assert offloads
                replica = self._replica(stages, batch, cuts, self.room.pin(offloads), rows)
                yield replica
                best = max(best, replica.rows_per_second)
                if replica.rows_per_second < (1 - 2 * MIN_GAIN) * best or not replica.offloads:
                    break
            if best < earlier_best:
                return

    def _offloads(self, stages: Stages, cuts: Sequence[int], batch: BatchLimits) -> list[Offload] | None:
        """Each stage's, or None if the batch does not fit the devices or the host."""
        offloads = []
        for (device,), (start, stop) in zip(stages, pairwise(cuts), strict=True):
            if (offload := self.memory.least_offload(device, range(start, stop), batch)) is None:
                return None
            offloads.append(offload)
        return offloads if sum(offload.host_bytes for offload in offloads) <= self.room.n_bytes else None

    def _with_places_for_short_answers(
        self, stages: Stages, cuts: Sequence[int], replica: Replica, rows: int | None
    ) -> Replica:
        offloads = [placement.offload for placement in replica.placements]

        def fits(batch: BatchLimits) -> bool:
            return all(
                self.memory.footprint(one.device, one.layers, batch, one.offload).peak_bytes
                <= self.memory.max_peak_bytes(one.device)
                for one in replica.placements
            )

        batch = self._with_extra_sequences(replica.batch, self.max_num_seqs(stages, rows), fits)
        return self._replica(stages, batch, cuts, offloads, rows)

    def _host_bytes(self, replica: Replica) -> int:
        return sum(placement.offload.host_bytes for placement in replica.placements)


def _ladder(largest: int) -> list[int]:
    """Batch sizes from 1 up, each about a tenth above the one before."""
    steps = range(math.ceil(math.log(largest, 1.1)) + 1)
    return sorted({max(1, round(largest / 1.1**step)) for step in steps})
