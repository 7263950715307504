"""Try replicas x pipeline x tensor x precision over the devices, and keep the fastest that fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpuplan.planner.cost.backends import cost_model_of
from gpuplan.planner.cost.feeding import fed_rows_per_second
from gpuplan.planner.cost.memory import MemoryModel
from gpuplan.planner.cost.throughput import TimeModel
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.model.spec import ModelShape, Precision
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Layout, Placement, Replica, RuntimeOverrides, Workload
from gpuplan.planner.search.assignment import DeviceAssigner
from gpuplan.planner.search.fairness import fairest_devices
from gpuplan.planner.search.offloading import HostRoom, OffloadingFitter
from gpuplan.planner.search.options import PrecisionOption, choose_backend, precision_tiers, tensor_obstacle
from gpuplan.planner.search.partition import MIN_GAIN, Fitter

LONG_JOB_ROWS = 10_000_000  # stands in for a workload with no row count
MIN_CARD_SECONDS = 60  # what each further card must save, beside `MIN_GAIN`. A share of the CPU costs nobody a card
SPLIT_PENALTY = 1.25  # a split depends on links and fails as a whole, so it must gain this much over replicas
FINE_DEPTH = 8  # beyond it, one stage more changes little, so every other depth is tried
COARSE_EXTRA_STAGES = 2  # a coarse search tries the shortest pipeline that fits, and one with room for a batch
MIN_OFFLOAD_SPEEDUP = 2  # host memory is taken from a model that would run without it only for this much
LONG_JOB_BATCHES = 10  # beyond which it matters little that the last is part full
OFFLOADING_DEPTHS = (1, 2, 3, 4, 8)  # and one pipeline over all devices


@dataclass(frozen=True)
class Candidate:
    """A layout that fits, with the job's predicted time."""

    precision: Precision
    replicas: tuple[Replica, ...]
    seconds: float

    @property
    def layout(self) -> Layout:
        return Layout(len(self.replicas), self.replicas[0].pipeline, self.replicas[0].tensor)

    @property
    def placements(self) -> list[Placement]:
        return [placement for replica in self.replicas for placement in replica.placements]

    @property
    def devices(self) -> list[Device]:
        return [device for replica in self.replicas for device in replica.devices]

    @property
    def devices_per_replica(self) -> int:
        return len(self.replicas[0].placements)

    @property
    def offloads(self) -> bool:
        return any(replica.offloads for replica in self.replicas)

    @property
    def is_split(self) -> bool:
        return self.devices_per_replica > 1

    @property
    def score(self) -> float:
        """The predicted time, with a split's penalty. Lower is better."""
        return self.seconds * SPLIT_PENALTY if self.is_split else self.seconds

    def repays(self, smaller: "Candidate") -> bool:
        """True if each device that this takes beyond those of `smaller` saves enough time."""
        further = len(self.devices) - len(smaller.devices)
        least_seconds = further * MIN_CARD_SECONDS if self.devices[0].kind == "cuda" else 0
        share = (1 - MIN_GAIN) ** further
        return self.seconds <= min(smaller.seconds - least_seconds, smaller.seconds * share)


Layouts = Callable[[Precision, list[Device]], Iterator[Candidate]]


def quickest_of(candidates: Sequence[Candidate]) -> Candidate:
    """Among those nearly as fast as the fastest, the one with the fewest devices, and then the fewest in a replica."""
    best_score = min(candidate.score for candidate in candidates)
    near_best = (candidate for candidate in candidates if candidate.score <= best_score * (1 + MIN_GAIN))
    return min(near_best, key=lambda c: (len(c.devices), c.devices_per_replica, c.score))


def best_of(candidates: Sequence[Candidate], deadline_seconds: float | None = None) -> Candidate:
    """The quickest whose every further device repays itself. If that is too late, the smallest that is in time."""
    counts = sorted({len(candidate.devices) for candidate in candidates})
    by_count = [quickest_of([c for c in candidates if len(c.devices) == count]) for count in counts]
    best = quickest_of([one for i, one in enumerate(by_count) if all(map(one.repays, by_count[:i]))])
    if deadline_seconds is None or best.seconds <= deadline_seconds:
        return best
    in_time = [candidate for candidate in candidates if candidate.seconds <= deadline_seconds]
    return min(in_time, key=lambda c: (len(c.devices), c.score), default=quickest_of(candidates))


class Search:
    """The search over layouts, for one model, machine and workload.

    It does no I/O and never changes after it is built, so any process or thread may use it. `constraints` is exactly
    what the user asked for, and is what explanations credit to flags. `effective` has the run's overrides applied,
    and is what the search obeys.
    """

    def __init__(
        self,
        shape: ModelShape,
        hardware: Hardware,
        workload: Workload,
        constraints: Constraints,
        overrides: RuntimeOverrides = NO_OVERRIDES,
        coarse: bool = False,
    ) -> None:
        """A `coarse` search fits whatever a full one does, but may miss the quickest layout."""
        self.coarse = coarse
        self.shape = shape
        self.hardware = hardware
        self.workload = workload
        self.constraints = constraints
        self.overrides = overrides
        self.effective = overrides.applied_to(constraints)
        self.backend = choose_backend(shape, self.effective, overrides)

    def run(self, offered: Sequence[Device]) -> list[Candidate]:
        """Every layout that fits, in the best precision that fits at all.

        Others' cards, and then their headroom, are used only if the precision would otherwise drop. Host memory is
        used within a precision if that is much quicker, or else if no precision fits without it.
        """
        devices = [device for device in offered if not device.closed]
        if self.effective.idle_only:
            devices = [device for device in devices if not device.is_others]
        tiers = self.precision_tiers(devices)
        for tier in tiers:
            if resident := _on_fairest_devices(tier, self._layouts, devices):
                return self._much_quicker_with_offloading(tier, resident, devices) or resident
        for tier in tiers:
            if candidates := _on_fairest_devices(tier, self._offloaded, devices):
                return candidates
        return []

    def precision_tiers(self, devices: Sequence[Device]) -> list[list[PrecisionOption]]:
        return precision_tiers(self.shape, self.effective, self.backend, devices, self.overrides)

    def fitter(self, precision: Precision, tensor: int = 1) -> Fitter:
        cost_model = cost_model_of(self.backend, self.shape)
        costs = cost_model(self.shape, self.workload, self.effective, precision, self.backend, tensor)
        return Fitter(MemoryModel(costs), TimeModel(costs, self.hardware, self.overrides.links_through_host))

    def seconds_at_limit(self, candidate: Candidate) -> float:
        """The candidate's time if every answer ran to its limit."""
        workload = replace(self.workload, expected_new_tokens=None)
        at_limit = Search(self.shape, self.hardware, workload, self.constraints, self.overrides)
        time = at_limit.fitter(candidate.precision, candidate.layout.tensor).time
        rows = workload.rows and math.ceil(workload.rows / len(candidate.replicas))
        replicas = [
            replace(replica, rows_per_second=time.rows_per_second(replica.placements, replica.batch, rows))
            for replica in candidate.replicas
        ]
        return self._candidate(candidate.precision, replicas).seconds

    def _layouts(self, precision: Precision, devices: list[Device]) -> Iterator[Candidate]:
        """The fastest assignment of devices for each replicas x pipeline x tensor that fits."""
        constraints = self.effective
        max_devices = constraints.max_devices(len(devices))
        found: list[Candidate] = []
        for tensor in _sizes(constraints.tensor, max_devices):
            if tensor_obstacle(self.shape, precision, self.backend, tensor):
                continue
            assigner = DeviceAssigner(self.fitter(precision, tensor), devices, self.coarse)
            depths = _sizes(constraints.pipeline, min(max_devices // tensor, len(self.shape.layers)))
            least_depth = 0  # that fits
            for pipeline in depths:
                if least_depth and not self._is_worth_trying(pipeline, least_depth, depths[-1]):
                    continue
                for n_replicas in reversed(_sizes(constraints.replicas, max_devices // (tensor * pipeline))):
                    rows_per_replica = self.workload.rows and math.ceil(self.workload.rows / n_replicas)
                    assignments = assigner.assignments(n_replicas, pipeline, rows_per_replica)
                    candidates = [self._candidate(precision, replicas) for replicas in assignments]
                    if not candidates:
                        continue
                    fastest = min(candidates, key=lambda candidate: candidate.seconds)
                    yield fastest
                    least_depth = least_depth or pipeline
                    if any(_outdoes(larger, fastest) for larger in found):  # it outdoes fewer replicas too
                        break
                    found.append(fastest)

    def _is_worth_trying(self, depth: int, least_depth: int, max_depth: int) -> bool:
        """Whether to try a pipeline that is deeper than the shortest that fits."""
        if self.coarse:
            return depth == min(least_depth + COARSE_EXTRA_STAGES, max_depth)
        return depth <= FINE_DEPTH or depth == max_depth or (depth - least_depth) % 2 == 0

    def _much_quicker_with_offloading(
        self, tier: Sequence[PrecisionOption], resident: Sequence[Candidate], devices: list[Device]
    ) -> list[Candidate]:
        """None for a server: each of its tokens would take as long as the copying does."""
        if self.workload.is_interactive or not self.backend.streams_weights or not self._may_offload(devices):
            return []
        best = best_of(resident, self.constraints.finish_within_seconds)
        cards = [device for device in devices if not device.is_taken] or best.devices
        if not self._could_gain(best, cards):
            return []
        layouts = partial(self._offloaded, to_beat=best.seconds / MIN_OFFLOAD_SPEEDUP)
        return [candidate for candidate in _candidates(tier, layouts, cards) if candidate.offloads]

    def _could_gain(self, resident: Candidate, cards: Sequence[Device]) -> bool:
        """False if no offloading can be quick enough. A row's cache displaces bytes that every step must copy."""
        fitter = self.fitter(resident.precision, resident.layout.tensor)
        rows = self.workload.rows and math.ceil(self.workload.rows / len(resident.replicas))
        if all(one.batch.sequences >= fitter.max_num_seqs(one.stages, rows) for one in resident.replicas):
            return False
        replica = resident.replicas[0]
        row_bytes = sum(placement.footprint.kv_bytes for placement in replica.placements) / replica.batch.max_sequences
        steps = max(1, self.workload.expected_new_tokens or self.workload.new_tokens)
        # A pipeline's stages each copy for a micro-batch only, so it is the copies of the model that count.
        copies = min(len(cards), sum(map(fitter.memory.max_peak_bytes, cards)) / fitter.least_bytes())
        most_gained = copies * max(card.copy_bytes_per_second for card in cards) / max(1, row_bytes) / steps
        return most_gained >= (MIN_OFFLOAD_SPEEDUP - 1) * sum(one.rows_per_second for one in resident.replicas)

    def _offloaded(self, precision: Precision, devices: list[Device], to_beat: float = math.inf) -> Iterator[Candidate]:
        """The layouts that fit with some weights in host memory, and take no more seconds than `to_beat`."""
        if not self._may_offload(devices):
            return
        constraints = self.effective
        plain = self.fitter(precision)
        fitter = OffloadingFitter(plain.memory, plain.time, HostRoom.of(self.hardware.host, to_beat == math.inf))
        assigner = DeviceAssigner(fitter, devices, coarse=True)
        max_devices = constraints.max_devices(len(devices))
        depths = _sizes(constraints.pipeline, min(max_devices, len(self.shape.layers)))
        found: list[Candidate] = []
        for pipeline in (depth for depth in depths if depth in OFFLOADING_DEPTHS or depth == depths[-1]):
            for n_replicas in reversed(_sizes(constraints.replicas, max_devices // pipeline)):
                # A long job's replicas are the same whatever their number, so those are fitted once.
                fitted = next(assigner.assignments(n_replicas, pipeline, None), None)
                rows = self.workload.rows and math.ceil(self.workload.rows / n_replicas)
                if fitted and rows and rows < LONG_JOB_BATCHES * max(replica.batch.sequences for replica in fitted):
                    fitted = next(assigner.assignments(n_replicas, pipeline, rows), None)
                if not fitted or not (replicas := fitter.shared(fitted)):
                    continue
                candidate = self._candidate(precision, replicas)
                if candidate.seconds > to_beat and self.coarse:
                    return
                if candidate.seconds > to_beat:  # fewer replicas would take longer
                    break
                yield candidate
                if self.coarse:
                    return
                if any(_outdoes(larger, candidate) for larger in found):
                    break
                found.append(candidate)

    def _may_offload(self, devices: Sequence[Device]) -> bool:
        if not self.backend.supports_offload or (self.effective.tensor or 1) > 1:
            return False
        if self.effective.offload is not None:
            return self.effective.offload
        return bool(devices) and devices[0].kind == "cuda" and self.hardware.host is not None

    def host_limit(self, replicas: Sequence[Replica]) -> float:
        """The rows a second that the host can feed to these."""
        return fed_rows_per_second(self.shape, self.workload, self.hardware.host, replicas)

    def _candidate(self, precision: Precision, replicas: Sequence[Replica]) -> Candidate:
        rows = LONG_JOB_ROWS if self.workload.rows is None else self.workload.rows
        rows_per_second = min(sum(replica.rows_per_second for replica in replicas), self.host_limit(replicas))
        seconds = replicas[0].load_seconds + rows / rows_per_second
        in_order = sorted(replicas, key=lambda replica: min((d.index, d.mig_slice or 0) for d in replica.devices))
        return Candidate(precision, tuple(in_order), seconds)


def _outdoes(larger: Candidate, other: Candidate) -> bool:
    """True if `larger` has more devices and repays them, or has as many and is quicker by more than a card saves."""
    further = len(larger.devices) - len(other.devices)
    is_much_quicker = larger.seconds + MIN_CARD_SECONDS * len(larger.devices) < other.seconds
    return larger.score * (1 + MIN_GAIN) < other.score and larger.repays(other) and (further > 0 or is_much_quicker)


def _on_fairest_devices(options: Sequence[PrecisionOption], layouts: Layouts, devices: list[Device]) -> list[Candidate]:
    """Every layout that fits in one of these precisions, with as few of others' cards as any does."""
    fairest = fairest_devices(devices, fits=lambda allowed: any(_candidates(options, layouts, allowed)))
    return list(_candidates(options, layouts, fairest))


def _candidates(options: Sequence[PrecisionOption], layouts: Layouts, allowed: list[Device]) -> Iterator[Candidate]:
    for precision, capable in options:
        uuids = {device.uuid for device in capable}
        if usable := [device for device in allowed if device.uuid in uuids]:
            yield from layouts(precision, usable)


def _sizes(fixed: int | None, max_size: int) -> Sequence[int]:
    """The sizes to try along one axis of the layout: all of them, or the one that the user has fixed."""
    if fixed is None:
        return range(1, max_size + 1)
    return [fixed] if fixed <= max_size else []
