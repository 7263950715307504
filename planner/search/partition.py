"""Fit one replica on given devices: its largest useful batch, and where to cut the layers."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from gpuplan.planner.cost.memory import SIZING, MemoryModel
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.hardware.types import Device, DeviceKind
from gpuplan.planner.plan import BatchLimits, Placement, Replica

Stages = Sequence[Sequence[Device]]  # each stage's tensor-parallel ranks

MIN_STEP_TOKENS = 64
STEP_TOKENS_A_SEQUENCE = 32  # where memory is short, the step shrinks with the batch


class Fitter:
    def __init__(self, memory: MemoryModel, time: TimeModel) -> None:
        self.memory, self.time = memory, time
        self.n_layers = len(memory.shape.layers)

    def fit(self, stages: Stages, rows: int | None) -> Replica | None:
        """`rows` is this replica's share of the job."""
        kind = stages[0][0].kind
        most = self.most_sequences(kind, len(stages), rows)
        if self._cuts(stages, least := self.batch(kind, 1, tight=True)) is None:
            return None
        batch = self.batch(kind, most, tight=False)
        if self._cuts(stages, batch) is None:
            sizes = range(1, most + 1)
            fitting = bisect_left(sizes, True, key=lambda n: self._cuts(stages, self.batch(kind, n, True)) is None)
            batch = self.batch(kind, fitting, tight=True) if fitting else least
        cuts = self._even_cuts(stages, batch)
        return self._replica(stages, batch, cuts, [0] * len(stages))

    def fit_offloaded(self, devices: Sequence[Device], rows: int | None) -> Replica | None:
        """Each device keeps what it can of its layers. A large batch repays the streaming of the rest."""
        rooms = [max(1, self.memory.room_bytes(device)) for device in devices]
        cuts = [round(self.n_layers * sum(rooms[:n]) / sum(rooms)) for n in range(len(devices) + 1)]
        spans = list(map(range, cuts, cuts[1:]))
        if not all(spans):
            return None
        most = self.most_sequences(devices[0].kind, len(devices), rows)
        replicas = []
        for sequences in {max(1, most >> shift) for shift in range(most.bit_length())}:
            batch = self.batch(devices[0].kind, sequences, tight=True)
            offloaded = [self._least_offloaded(d, span, batch) for d, span in zip(devices, spans, strict=True)]
            if all(n <= len(span) for n, span in zip(offloaded, spans, strict=True)):
                replicas.append(self._replica([[device] for device in devices], batch, cuts, offloaded))
        return max(replicas, key=lambda replica: replica.rows_per_second, default=None)

    def rebatched(self, replica: Replica, sequences: int) -> Replica:
        """The same layers on the same devices, with a batch that is no larger."""
        ranks = [
            replica.placements[at : at + replica.tensor] for at in range(0, len(replica.placements), replica.tensor)
        ]
        loose, most = self.batch(replica.devices[0].kind, sequences, tight=False), replica.batch
        batch = BatchLimits(sequences, min(loose.kv_tokens, most.kv_tokens), min(loose.step_tokens, most.step_tokens))
        cuts = [0, *(stage[0].layers.stop for stage in ranks)]
        return self._replica([[p.device for p in s] for s in ranks], batch, cuts, [s[0].offloaded for s in ranks])

    def batch(self, kind: DeviceKind, sequences: int, tight: bool) -> BatchLimits:
        workload, sizing = self.memory.workload, SIZING[kind]
        longest = workload.longest_prompt_tokens + workload.new_tokens
        if not self.memory.backend.continuous_batching:
            # All of a batch's prompts go through at once, and a CPU gains nothing from that.
            tokens = sequences * (workload.prompt_tokens + workload.new_tokens)
            if not self.memory.constraints.batch:
                tokens = min(tokens, 16 * sizing.step_tokens)
            tokens = max(longest, tokens)
            # Prompts fill the largest share of those tokens when they are at their longest.
            prompt_tokens = math.ceil(tokens * workload.longest_prompt_tokens / longest)
            return BatchLimits(sequences, tokens, prompt_tokens)
        own = workload.prompt_tokens - workload.shared_tokens
        kv_tokens = max(longest, workload.shared_tokens + sequences * (own + workload.new_tokens))
        # A paged cache rounds each sequence up to whole blocks, and keeps one spare.
        kv_tokens += (sequences + 1) * self.memory.backend.kv_block_tokens.get(kind, 0)
        step_tokens = min(sizing.step_tokens, max(workload.longest_prompt_tokens, sequences * own))
        if tight:
            step_tokens = min(step_tokens, sequences * STEP_TOKENS_A_SEQUENCE)
        return BatchLimits(sequences, kv_tokens, max(step_tokens, 2 * sequences, MIN_STEP_TOKENS))

    def most_sequences(self, kind: DeviceKind, stages: int, rows: int | None) -> int:
        return max(1, min(self.memory.constraints.batch or SIZING[kind].sequences * stages, rows or 2**31))

    def _least_offloaded(self, device: Device, layers: range, batch: BatchLimits) -> int:
        """More than there are layers, if none is enough."""
        room = self.memory.room_bytes(device)

        def fits(offloaded: int) -> bool:
            return self.memory.footprint(device, layers, batch, offloaded).peak_bytes <= room

        return 0 if fits(0) else 1 + bisect_left(range(1, len(layers) + 1), True, key=fits)

    def _cuts(self, stages: Stages, batch: BatchLimits, max_layers: Sequence[int] | None = None) -> list[int] | None:
        """Fill the stages in turn, leaving a layer for each later one. None if the layers do not fit."""
        cuts = [0]
        for at, stage in enumerate(stages):
            start, later = cuts[-1], len(stages) - 1 - at
            stop = min(self.memory.reach(device, batch, start, at == 0, not later) for device in stage)
            stop = min(stop, self.n_layers - later, start + max_layers[at] if max_layers else stop)
            if stop <= start:
                return None
            cuts.append(stop)
        return cuts if cuts[-1] == self.n_layers else None

    def _even_cuts(self, stages: Stages, batch: BatchLimits) -> list[int]:
        """Among the cuts that fit, those whose slowest stage is quickest."""
        if len(stages) == 1:
            return [0, self.n_layers]
        costs = [self.time.row_seconds(stage, batch, len(stages)) for stage in stages]
        costs = [(layer, head * (at == len(costs) - 1)) for at, (layer, head) in enumerate(costs)]

        def within(seconds: float) -> list[int] | None:
            return self._cuts(stages, batch, [math.floor((seconds - h) / layer + 1e-9) for layer, h in costs])

        bounds = sorted({n * layer + head for layer, head in set(costs) for n in range(1, self.n_layers + 1)})
        best = bisect_left(bounds, True, key=lambda seconds: within(seconds) is not None)
        cuts = within(bounds[min(best, len(bounds) - 1)])
        assert cuts is not None  # the last bound holds no stage back
        return cuts

    def _replica(self, stages: Stages, batch: BatchLimits, cuts: Sequence[int], offloaded: Sequence[int]) -> Replica:
        placements = tuple(
            Placement(device, at, layers, offloaded[at], self.memory.footprint(device, layers, batch, offloaded[at]))
            for at, layers in enumerate(map(range, cuts, cuts[1:]))
            for device in stages[at]
        )
        rate = self.time.rows_per_second(placements, batch)
        return Replica(placements, self.memory.tensor, batch, rate, self.time.load_seconds())
