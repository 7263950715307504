"""One replica's hold on its devices' memory: what it may use now, and the least and the most that it can work in."""

from collections.abc import Sequence
from operator import add, sub

from gpuplan.launcher.pool.replica import ReplicaHandle
from gpuplan.launcher.sharing.entries import Holding
from gpuplan.planner.plan import BatchLimits
from gpuplan.planner.search.resizing import Budgets, ReplicaSizes


class Tenancy:
    def __init__(self, replica: ReplicaHandle, sizes: ReplicaSizes) -> None:
        self.replica = replica
        self.sizes = sizes
        self.is_moving = False  # a successor has been started for it
        self._confirmed = replica.limits  # the last that all of its ranks have answered
        self._excess_bytes = [0] * len(replica.devices)  # the most that it has been seen to need beyond its budgets
        self._longest_tokens = replica.assignment.workload.max_sequence_tokens

    def make_room_for(self, tokens: int) -> None:
        """Never shrink below a row of this many tokens, if the plan has room for one."""
        self._longest_tokens = min(max(self._longest_tokens, tokens), self.replica.batch.kv_tokens)

    @property
    def lacks_room(self) -> bool:
        """True if a row has come that is too long for the cache as it has been shrunk."""
        return self.replica.limits.kv_tokens < min(self._longest_tokens, self.replica.batch.kv_tokens)

    @property
    def _extra_bytes(self) -> list[int]:
        """For each device, what it has been seen to need beyond the prediction, with a margin on that."""
        placements = self.replica.assignment.replica.placements
        return [n and n + p.footprint.margin_bytes for n, p in zip(self._excess_bytes, placements, strict=True)]

    def budgets(self, limits: BatchLimits) -> Budgets:
        """The predicted budgets, with as much more as the replica has been seen to need."""
        return tuple(map(add, self.sizes.budgets(limits), self._extra_bytes))

    def limits_within(self, budgets_bytes: Sequence[int]) -> BatchLimits:
        return self.sizes.within(list(map(sub, budgets_bytes, self._extra_bytes)), self._longest_tokens)

    def holdings(self, used_bytes: Sequence[int], can_leave: bool) -> list[Holding]:
        """For each device. A smaller budget counts once the workers have answered, and a larger one at once."""
        if not self.replica.unanswered_rebudgets:
            self._confirmed = self.replica.limits
            at_peak = map(sub, self.replica.peaks_bytes, self.sizes.budgets(self.sizes.full))
            now = map(sub, used_bytes, self.sizes.budgets(self._confirmed))  # as when its context is larger
            self._excess_bytes = list(map(max, self._excess_bytes, at_peak, now))
        budgets = map(max, self.budgets(self._confirmed), self.budgets(self.replica.limits))
        fulls = self.budgets(self.sizes.full)
        floors = self.budgets(self.sizes.smallest(self._longest_tokens))
        return [
            Holding(used_bytes=used, budget_bytes=budget, full_bytes=full, floor_bytes=floor, can_leave=can_leave)
            for used, budget, full, floor in zip(used_bytes, budgets, fulls, floors, strict=True)
        ]
