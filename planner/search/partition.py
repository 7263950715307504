"""Fit one replica on given devices: its largest useful batch, and the layers of each pipeline stage."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuplan.planner.cost.memory import MemoryModel
from gpuplan.planner.cost.sizing import EXPERT_STEP_TOKENS, MAX_SEQUENCES, SIZING
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.fast_paths import FUSED_EXPERTS, PAGED
from gpuplan.planner.hardware.types import Device, DeviceKind
from gpuplan.planner.offload import NO_OFFLOAD, Offload
from gpuplan.planner.plan import HEADROOM_TOKENS, BatchLimits, Placement, Replica, by_stage

Stages = Sequence[Sequence[Device]]  # each stage's tensor-parallel ranks

MIN_STEP_TOKENS = 64
MIN_GAIN = 0.05  # of the time: what a larger batch must save, or a further device, or a split over a simpler layout
GROWTHS = (2, 1.5, 1.25)  # of a batch: the first that fits is tried
FINE_SEQUENCES = 256  # a larger batch is sought in eights
TIGHT_STEP_TOKENS_PER_SEQUENCE = 32  # where memory is short, the step shrinks with the batch
OPTIONS_PER_FORK = 10  # as among numbers, where a digit is a token
ENCODER_SEQUENCES = 512  # among so many, most texts find others of their length
MEDIA_SEQUENCES = 64
MAX_STATIC_BATCH_STEPS = 16  # a static batch holds at most this many steps' worth of tokens


class Fitter:
    """Turns devices into a replica, for one memory model and its time model.

    `cuts` are the boundaries of the stages: stage i holds layers `cuts[i]` up to `cuts[i + 1]`.
    """

    def __init__(self, memory: MemoryModel, time: TimeModel, long_steps: bool = True) -> None:
        """Without `long_steps`, a backend that wants longer steps than usual does not get them."""
        self.memory = memory
        self.costs = memory.costs
        self._long_steps = memory.costs.step_tokens if long_steps else {}
        self.time = time
        self.n_layers = len(memory.costs.shape.layers)
        shape, is_native = memory.costs.shape, memory.costs.backend.needs_native_support
        self.first_cut = shape.first_cut if is_native else 1
        self.last_cut = shape.last_cut if is_native else self.n_layers - 1

    def fit(self, stages: Stages, rows: int | None) -> Replica | None:
        """The replica with the largest useful batch, or None if not one sequence fits.

        `rows` is this replica's share of the job.
        """
        kind = stages[0][0].kind

        def overflows(sequences: int, tight: bool = True) -> bool:
            return self._greedy_cuts(stages, self.batch(kind, sequences, tight=tight)) is None

        if overflows(1):
            return Fitter(self.memory, self.time, long_steps=False).fit(stages, rows) if self._long_steps else None
        max_num_seqs = self.max_num_seqs(stages, rows)
        if overflows(max_num_seqs, tight=False):
            sizes = [
                *range(1, min(max_num_seqs, FINE_SEQUENCES)),
                *range(FINE_SEQUENCES, max_num_seqs, 8),
                max_num_seqs,
            ]
            largest = sizes[max(1, bisect_left(sizes, True, key=overflows)) - 1]
            batch = self.batch(kind, largest, tight=True)
            batch = self._with_extra_sequences(batch, max_num_seqs, lambda more: bool(self._greedy_cuts(stages, more)))
        else:
            batch = self._with_room_for_forks(stages, self.batch(kind, max_num_seqs, tight=False))
            batch = self._grown(stages, self._with_steps_for_experts(stages, batch), rows)
        return self._replica(stages, batch, self._balanced_cuts(stages, batch), [NO_OFFLOAD] * len(stages), rows)

    def least_bytes(self) -> int:
        """What one replica's layers take of its devices, at the very least."""
        return self.costs.tensor * self.memory.layer_sums[-1]

    def rebatched(self, replica: Replica, sequences: int) -> Replica:
        """The same layers on the same devices, with a batch that is no larger."""
        wanted = self.batch(replica.devices[0].kind, sequences, tight=False)
        batch = BatchLimits(
            sequences=wanted.sequences,
            kv_tokens=min(wanted.kv_tokens, replica.batch.kv_tokens),
            step_tokens=min(wanted.step_tokens, replica.batch.step_tokens),
            extra_sequences=wanted.extra_sequences,
        )
        stages = by_stage(replica.placements, replica.tensor)
        cuts = [0, *(stage[0].layers.stop for stage in stages)]
        return self._replica(replica.stages, batch, cuts, [stage[0].offload for stage in stages], rows=None)

    def batch(self, kind: DeviceKind, sequences: int, *, tight: bool) -> BatchLimits:
        """The limits for this many sequences. `tight` shortens the step, to save activation memory."""
        if not self.costs.backend.continuous_batching:
            return self._static_batch(kind, sequences)
        workload = self.costs.workload
        unshared_tokens = workload.prompt_tokens - workload.shared_tokens
        kv_tokens = workload.shared_tokens + sequences * (unshared_tokens + workload.new_tokens)
        kv_tokens = max(kv_tokens, workload.max_sequence_tokens)
        # A paged cache rounds each sequence up to whole blocks, and keeps one spare.
        kv_tokens += (sequences + 1) * self.costs.block_tokens.get(kind, 0)
        step_tokens = min(SIZING[kind].step_tokens, max(workload.longest_prompt_tokens, sequences * unshared_tokens))
        if tight:
            step_tokens = min(step_tokens, sequences * TIGHT_STEP_TOKENS_PER_SEQUENCE)
        step_tokens = self._long_steps.get(kind, step_tokens)
        tower = self.costs.shape.spliced_tower
        block_tokens = tower.block_tokens if tower else 0  # a full step must have room to finish one
        return BatchLimits(sequences, kv_tokens, max(step_tokens, 2 * sequences, MIN_STEP_TOKENS) + block_tokens)

    def max_num_seqs(self, stages: Stages, rows: int | None) -> int:
        """The batch to aim for, whatever the memory. It grows beyond this only where that pays."""
        usual = SIZING[stages[0][0].kind].sequences * len(stages) if self.costs.shape.generates else ENCODER_SEQUENCES
        if media := self.costs.shape.media:  # each waits in the queues whole, so no more are wanted than a step takes
            usual = min(MEDIA_SEQUENCES, MAX_STATIC_BATCH_STEPS * SIZING[stages[0][0].kind].step_tokens // media.tokens)
        limit = self.costs.constraints.batch or usual
        return max(1, min(limit, rows or limit))

    def _grown(self, stages: Stages, batch: BatchLimits, rows: int | None) -> BatchLimits:
        """Enlarge a batch that fits, for as long as each enlargement is predicted to save enough time."""
        if self.costs.constraints.batch or not self.costs.shape.generates:
            return batch
        limit = min(MAX_SEQUENCES * len(stages), rows or math.inf)

        def seconds(limits: BatchLimits) -> float:
            cost = self.time.row_seconds(stages[0], limits, len(stages), rows)
            return self.n_layers * cost.layer + cost.head

        while batch.sequences < limit:
            sizes = (int(min(limit, batch.sequences * growth)) for growth in GROWTHS)
            larger = (self.batch(stages[0][0].kind, sequences, tight=False) for sequences in sizes)
            fitting = next((one for one in larger if self._greedy_cuts(stages, one)), None)
            fitting = fitting and self._with_steps_for_experts(stages, fitting)
            if fitting is None or seconds(fitting) > (1 - MIN_GAIN) * seconds(batch):
                break
            batch = fitting
        return batch

    def _with_steps_for_experts(self, stages: Stages, batch: BatchLimits) -> BatchLimits:
        """Double the step while that fits and there are prompts to fill it. A pipeline wants many small steps."""
        costs = self.costs
        has_kernel = costs.backend.needs_native_support and costs.fast_paths(stages[0][0]) >= {FUSED_EXPERTS, PAGED}
        if not (costs.has_experts and has_kernel and len(stages) == 1):
            return batch
        limit = min(EXPERT_STEP_TOKENS, batch.sequences * costs.workload.prefill_tokens // 4)
        while (longer := replace(batch, step_tokens=2 * batch.step_tokens)).step_tokens <= limit:
            if self._greedy_cuts(stages, longer) is None:
                break
            batch = longer
        return batch

    def _with_extra_sequences(
        self, batch: BatchLimits, max_num_seqs: int, fits: Callable[[BatchLimits], bool]
    ) -> BatchLimits:
        """Allow as many more sequences as the cache holds if answers are short, and the spare memory has logits for."""
        workload = self.costs.workload
        if not self.costs.backend.admits_by_cache_use or workload.new_tokens <= HEADROOM_TOKENS:
            return batch
        short_row_tokens = workload.prompt_tokens - workload.shared_tokens + HEADROOM_TOKENS
        num_short_rows = (batch.kv_tokens - workload.shared_tokens) // short_row_tokens
        max_extra = min(max_num_seqs, num_short_rows, batch.step_tokens // 2) - batch.sequences

        def overflows(extra: int) -> bool:
            return not fits(replace(batch, extra_sequences=extra))

        return replace(batch, extra_sequences=bisect_left(range(1, max_extra + 1), True, key=overflows))

    def _with_room_for_forks(self, stages: Stages, batch: BatchLimits) -> BatchLimits:
        """Give a job of few rows the places in which the engine weighs a wide field's options side by side."""
        if not self.costs.backend.admits_by_cache_use:
            return batch
        num_forks = batch.sequences * (self.costs.workload.options // OPTIONS_PER_FORK)
        extra = min(self.max_num_seqs(stages, rows=None), num_forks) - batch.sequences
        if extra <= 0:
            return batch
        fork_tokens = 2 * (batch.sequences + extra)
        roomier = BatchLimits(
            batch.sequences, batch.kv_tokens + fork_tokens, max(batch.step_tokens, fork_tokens), extra
        )
        return roomier if self._greedy_cuts(stages, roomier) else batch

    def _static_batch(self, kind: DeviceKind, sequences: int) -> BatchLimits:
        """The limits of a padded batch. All of its prompts are prefilled at once, so its tokens are capped."""
        workload = self.costs.workload
        tokens = sequences * (workload.prompt_tokens + workload.new_tokens)
        if not self.costs.constraints.batch:
            tokens = min(tokens, MAX_STATIC_BATCH_STEPS * SIZING[kind].step_tokens)
        tokens = max(tokens, workload.max_sequence_tokens)
        # Prompts fill the largest share of those tokens when they are at their longest.
        prefill_tokens = math.ceil(tokens * workload.longest_prompt_tokens / workload.max_sequence_tokens)
        # The planned batch is that of mean rows. Shorter ones fit more, in the extra places.
        usual = min(sequences, tokens // (workload.prompt_tokens + workload.new_tokens))
        if self.costs.shape.is_recurrent and workload.longest_prompt_tokens > workload.prompt_tokens:
            usual = 1  # a state would absorb padding, so only prompts of equal length share a batch
        return BatchLimits(usual, tokens, prefill_tokens, extra_sequences=sequences - usual)

    def _greedy_cuts(
        self, stages: Stages, batch: BatchLimits, max_layers: Sequence[int] | None = None
    ) -> list[int] | None:
        """Fill the stages in turn, leaving a layer for each later one. None if the layers do not fit."""
        cuts = [0]
        for i, stage in enumerate(stages):
            start = cuts[-1]
            later_stages = len(stages) - 1 - i
            stop = self.n_layers
            for device in stage:
                stop = min(stop, self.memory.max_stop(device, batch, start, first=i == 0, last=later_stages == 0))
            if later_stages:
                stop = min(stop, self.last_cut - (later_stages - 1))
            if max_layers:
                stop = min(stop, start + max_layers[i])
            if stop <= start or stop < self.first_cut:
                return None
            cuts.append(stop)
        return cuts if cuts[-1] == self.n_layers else None

    def _balanced_cuts(self, stages: Stages, batch: BatchLimits) -> list[int]:
        """Among the cuts that fit, those whose slowest stage is fastest: a binary search on that stage's time."""
        if len(stages) == 1:
            return [0, self.n_layers]
        costs = [self.time.row_seconds(stage, batch, len(stages)) for stage in stages]
        costs[:-1] = [cost._replace(head=0.0) for cost in costs[:-1]]  # only the last stage runs the head

        def cuts_within(seconds: float) -> list[int] | None:
            max_layers = [math.floor((seconds - cost.head) / cost.layer + 1e-9) for cost in costs]
            return self._greedy_cuts(stages, batch, max_layers)

        bounds = sorted({n * cost.layer + cost.head for cost in set(costs) for n in range(1, self.n_layers + 1)})
        best = bisect_left(bounds, True, key=lambda seconds: cuts_within(seconds) is not None)
        cuts = cuts_within(bounds[min(best, len(bounds) - 1)])
        assert cuts is not None  # the last bound holds no stage back
        return cuts

    def _replica(
        self, stages: Stages, batch: BatchLimits, cuts: Sequence[int], offloads: Sequence[Offload], rows: int | None
    ) -> Replica:
        placements = []
        for i, stage in enumerate(stages):
            layers = range(cuts[i], cuts[i + 1])
            for device in stage:
                footprint = self.memory.footprint(device, layers, batch, offloads[i])
                placements.append(Placement(device, i, layers, footprint, offloads[i]))
        return Replica(
            placements=tuple(placements),
            tensor=self.costs.tensor,
            batch=batch,
            rows_per_second=self.time.rows_per_second(placements, batch, rows),
            load_seconds=self.time.load_seconds(stages[0][0]),
        )
