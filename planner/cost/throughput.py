"""How long a layout takes: the steps that its rows need, at each stage's time for a step."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from gpuplan.planner.backends import NATIVE, VLLM
from gpuplan.planner.cost.backends.base import CostModel, StepSeconds
from gpuplan.planner.cost.backends.vllm import VllmCosts
from gpuplan.planner.cost.rates import FITTED, PAGEABLE_SHARE, Rates
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.cost.step_time import HOST_LINK, PCIE_LINK, CpuSteps, GpuSteps, MeanLayer, NoQuickerSteps
from gpuplan.planner.hardware.measured import MeasuredSpeed, Setting, closest
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.offload import copies_chosen_experts
from gpuplan.planner.plan import BatchLimits, Placement, by_stage


class RowSeconds(NamedTuple):
    """What one row costs on a stage, over its prefill and all of its decode steps."""

    layer: float  # in each layer
    head: float


Steps = GpuSteps | NoQuickerSteps | CpuSteps

PIPELINE_UTILIZATION = 0.8  # stages wait for each other when their steps are uneven
DISK_BYTES_PER_SECOND = 1e9
MEASURED_UNCERTAINTY = 1.25  # a factor either way, as `CostModel.uncertainty` is
CPU_UNCERTAINTY = 2.0


class TimeModel:
    """Predicted speeds for one cost model, corrected by what earlier runs have measured."""

    def __init__(self, costs: CostModel, hardware: Hardware, links_through_host: bool, rates: Rates = FITTED) -> None:
        self.costs = costs
        self.hardware = hardware
        self.links_through_host = links_through_host
        self.rates = rates
        self._parameters = costs.shape.parameters
        self._layer = MeanLayer(costs)
        self._steps: dict[tuple[str, ...], tuple[Steps, MeasuredSpeed | None]] = {}  # by UUIDs
        self._row_seconds: dict[object, RowSeconds] = {}
        workload = costs.workload
        self._prefill_tokens = workload.prefill_tokens if costs.backend.prefix_caching else workload.prompt_tokens

    def step_seconds(self, stage: Sequence[Device], step: StepShape) -> StepSeconds:
        """The time of a forward pass on a stage with these tensor-parallel ranks."""
        steps, measured = self._steps_of(stage)
        seconds = steps.seconds(step)
        if measured is None:
            return seconds
        factor = measured.factor(step.tokens)
        return StepSeconds(seconds.layer * factor, seconds.rest * factor)

    def row_seconds(
        self, stage: Sequence[Device], batch: BatchLimits, n_stages: int, rows: int | None = None
    ) -> RowSeconds:
        """What a row costs on a stage. `rows` are the replica's, which may leave its batches part full."""
        key = (self._steps_of(stage)[0], batch, n_stages, rows)
        if key not in self._row_seconds:
            shares = [(self.step_seconds(stage, step), share) for step, share in self._row_steps(batch, n_stages, rows)]
            self._row_seconds[key] = RowSeconds(
                layer=sum(seconds.layer * share for seconds, share in shares),
                head=sum(seconds.rest * share for seconds, share in shares),
            )
        return self._row_seconds[key]

    def rows_per_second(self, placements: Sequence[Placement], batch: BatchLimits, rows: int | None = None) -> float:
        """The throughput of one replica."""
        stages = by_stage(placements, self.costs.tensor)
        stage_seconds = []
        for stage in stages:
            if stage[0].offload:
                steps = self._row_steps(batch, len(stages), rows)
                stage_seconds.append(sum(share * self._offloading_seconds(stage[0], step) for step, share in steps))
                continue
            cost = self.row_seconds([placement.device for placement in stage], batch, len(stages), rows)
            seconds = len(stage[0].layers) * cost.layer
            if stage is stages[-1]:
                seconds += cost.head
            stage_seconds.append(seconds)
        return 1 / self._pipelined(stage_seconds, batch)

    def copy_seconds(self, placement: Placement, step: StepShape) -> tuple[float, float]:
        """A step's time for copying weights from the host: that which goes on beside its compute, and the rest."""
        offload, device = placement.offload, placement.device
        chooses = copies_chosen_experts(self._layer.routed_share, step.tokens)
        rate, touched = device.copy_bytes_per_second, self._layer.experts_touched(step, self.rates)
        beside = apart = 0.0
        for index, part in enumerate(offload.parts):
            waits_for_router = chooses and part.kind == "experts"
            seconds = part.n_bytes / rate * (touched if waits_for_router else 1)
            if device.kind == "cuda" and index >= offload.num_pinned:
                apart += seconds / PAGEABLE_SHARE
            elif waits_for_router or device.kind == "cpu":
                apart += seconds
            else:
                beside += seconds
        return beside, apart

    def _offloading_seconds(self, placement: Placement, step: StepShape) -> float:
        seconds = self.step_seconds([placement.device], step)
        is_last = placement.layers.stop == len(self.costs.shape.layers)
        beside, apart = self.copy_seconds(placement, step)
        return self.rates.overlapped(len(placement.layers) * seconds.layer + is_last * seconds.rest, beside) + apart

    def replica_step_seconds(self, placements: Sequence[Placement], batch: BatchLimits, step: StepShape) -> float:
        """The time from one such step to the next, on a replica that offloads nothing."""
        stage_seconds = []
        for stage in by_stage(placements, self.costs.tensor):
            seconds = self.step_seconds([placement.device for placement in stage], step)
            stage_seconds.append(len(stage[0].layers) * seconds.layer)
        stage_seconds[-1] += seconds.rest
        return self._pipelined(stage_seconds, batch)

    def _pipelined(self, stage_seconds: Sequence[float], batch: BatchLimits) -> float:
        if len(stage_seconds) == 1 or not self.costs.backend.overlaps_stages:
            return sum(stage_seconds)
        # With fewer sequences than stages, some stages are always idle. At worst they take turns.
        busy_share = PIPELINE_UTILIZATION * min(1.0, batch.sequences / len(stage_seconds))
        return min(max(stage_seconds) / busy_share, sum(stage_seconds))

    def load_seconds(self, device: Device) -> float:
        """The time to start a replica. The disk is read once, whatever the layout."""
        shape = self.costs.shape
        if measured := self._measured_exactly(device):
            return measured.load_seconds
        if shape.stored_quantization:
            file_bytes = self.costs.weights.total * self.costs.tensor
        else:
            file_bytes = self._parameters * (4 if shape.stored_dtype == "float32" else 2)
        return self.costs.start_seconds + file_bytes / DISK_BYTES_PER_SECOND

    def uncertainty(self, device: Device) -> float:
        """The factor, either way, within which the real time should lie."""
        if self._measured_exactly(device):
            return MEASURED_UNCERTAINTY
        return CPU_UNCERTAINTY if device.kind == "cpu" else self.costs.uncertainty

    def setting(self, device: Device) -> Setting:
        """What a measured speed is kept under."""
        costs = self.costs
        return Setting(device.name, costs.backend.name, str(costs.precision), self._parameters)

    def _row_steps(self, batch: BatchLimits, n_stages: int, rows: int | None) -> list[tuple[StepShape, float]]:
        """The usual prefill step and decode step, each with how many of them fall to one row."""
        workload, backend = self.costs.workload, self.costs.backend
        new_tokens = workload.expected_new_tokens or workload.new_tokens
        decode_steps = max(0.0, new_tokens - workload.forced_tokens - 1)  # the prefill gives the first token
        sequences = float(batch.sequences)
        if backend.admits_by_cache_use and new_tokens < workload.new_tokens:
            own_tokens = workload.prompt_tokens - workload.shared_tokens + new_tokens
            sequences = max(
                sequences, min(batch.max_sequences, (batch.kv_tokens - workload.shared_tokens) / own_tokens)
            )
        if rows:
            sequences = min(sequences, rows)
        running = sequences
        if rows and new_tokens >= workload.new_tokens:  # equal answers end together, so the last batch is part full
            running = rows / math.ceil(rows / sequences)
        elif not backend.continuous_batching:  # a batch lasts as long as its longest answer
            decode_steps = min(workload.new_tokens, 2 * decode_steps)
        elif rows:  # the last long answers run on nearly alone
            tail_steps = min(workload.new_tokens - new_tokens, new_tokens)
            running = max(1.0, rows * new_tokens / (rows * new_tokens / sequences + tail_steps))
        if backend.overlaps_stages:  # each stage works on a micro-batch
            running = max(1.0, running / n_stages)

        own_prefill = self._prefill_tokens + workload.forced_tokens
        chunk = min(batch.step_tokens, own_prefill * sequences)
        prefill = StepShape(
            chunk, max(1.0, chunk / own_prefill), workload.prompt_tokens - self._prefill_tokens / 2, False
        )
        decode = StepShape(running, running, workload.prompt_tokens + new_tokens / 2, True)
        steps = [(prefill, own_prefill / chunk), (decode, decode_steps / running)]
        if (tower := self.costs.shape.tower) and workload.image_values:  # as prompt tokens that take as many products
            products = workload.image_values / tower.patch_values * tower.active_parameters
            steps.append(
                (prefill, products / sum(layer.active_parameters for layer in self.costs.shape.layers) / chunk)
            )
        return steps

    def _steps_of(self, stage: Sequence[Device]) -> tuple[Steps, MeasuredSpeed | None]:
        key = tuple(device.uuid for device in stage)
        if key not in self._steps:
            steps: Steps
            if stage[0].kind == "cpu":
                steps = CpuSteps(self.costs, self._layer, stage)
            else:
                link = HOST_LINK if self.links_through_host else None if self.hardware.nvlinked(stage) else PCIE_LINK
                steps = GpuSteps(self.costs, self._layer, stage, link, self.rates)
                if self.costs.backend == NATIVE:  # a run's measurements then correct this, like any other prediction
                    steps = NoQuickerSteps(steps, GpuSteps(*self._on_vllm, stage, link, self.rates))
            self._steps[key] = steps, self._measured(stage[0])
        return self._steps[key]

    @cached_property
    def _on_vllm(self) -> tuple[CostModel, MeanLayer]:
        own = self.costs
        costs = VllmCosts(own.shape, own.workload, own.constraints, own.precision, VLLM, own.tensor)
        return costs, self._layer if own.tensor == 1 else MeanLayer(costs)

    def _measured(self, device: Device) -> MeasuredSpeed | None:
        return closest(self.hardware.measured, self.setting(device)) if self.hardware.measured else None

    def _measured_exactly(self, device: Device) -> MeasuredSpeed | None:
        """The measurement of this very model, and not of one near it in size."""
        measured = self._measured(device)
        return measured if measured and measured.setting == self.setting(device) else None
