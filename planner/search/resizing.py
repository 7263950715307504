"""The sizes that a loaded replica can take: the same layers on the same devices, with another KV cache and batch."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.planner.plan import BatchLimits, Replica
from gpuplan.planner.search.partition import Fitter

Budgets = tuple[int, ...]  # for each of a replica's devices


class ReplicaSizes:
    """Gives a replica's batch limits and budgets, from one sequence up to its full size.

    Its full size is the planned one. If memory was being kept for someone when it was planned, it is what that memory
    would allow as well.
    """

    def __init__(self, fitter: Fitter, replica: Replica) -> None:
        self._fitter = fitter
        self._replica = replica
        self._kind = replica.devices[0].kind
        self.full = replica.batch
        if any(device.kept_bytes for device in replica.devices):
            unkept = [replace(d, free_bytes=d.free_bytes + d.kept_bytes) for d in replica.devices]
            room = tuple(map(fitter.costs.constraints.offered_bytes, unkept))
            most = fitter.max_num_seqs(replica.stages, fitter.costs.workload.rows)
            largest = self._largest([fitter.batch(self._kind, n + 1, tight=True) for n in range(most)], room)
            self.full = max(replica.batch, largest, key=lambda batch: batch.sequences)

    def budgets(self, batch: BatchLimits) -> Budgets:
        memory = self._fitter.memory
        footprints = (memory.footprint(p.device, p.layers, batch, p.offload) for p in self._replica.placements)
        return tuple(footprint.budget_bytes for footprint in footprints)

    def smallest(self, longest_tokens: int) -> BatchLimits:
        """The limits for one sequence, with room for a row of this many tokens."""
        return self._batch(1, longest_tokens)

    def within(self, budgets: Sequence[int], longest_tokens: int) -> BatchLimits:
        """The largest limits that keep to these budgets, or else the smallest."""
        if self._fits(self.full, budgets):
            return self.full
        return self._largest([self._batch(n + 1, longest_tokens) for n in range(self.full.sequences)], budgets)

    def _largest(self, batches: Sequence[BatchLimits], budgets: Sequence[int]) -> BatchLimits:
        num_fitting = bisect_left(batches, True, key=lambda batch: not self._fits(batch, budgets))
        return batches[max(0, num_fitting - 1)]

    def _fits(self, batch: BatchLimits, budgets: Sequence[int]) -> bool:
        return all(needed <= budget for needed, budget in zip(self.budgets(batch), budgets, strict=True))

    def _batch(self, sequences: int, longest_tokens: int) -> BatchLimits:
        wanted = self._fitter.batch(self._kind, sequences, tight=True)
        step_tokens = wanted.step_tokens
        if not self._fitter.costs.backend.continuous_batching:  # a prompt is prefilled whole
            step_tokens = max(step_tokens, longest_tokens)
        return replace(
            wanted,
            kv_tokens=min(max(wanted.kv_tokens, longest_tokens), self.full.kv_tokens),
            step_tokens=min(step_tokens, self.full.step_tokens),
        )
