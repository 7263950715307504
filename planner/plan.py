"""The planner's inputs and its result, as plain data."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from gpuplan.planner.backends import Backend
from gpuplan.planner.backends import BackendName as BackendName
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import ModelShape, Precision
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.offload import NO_OFFLOAD, Offload, distinct_bytes
from gpuplan.units import count

HEADROOM_TOKENS = 24  # the least that is kept free for each running sequence when another is admitted
WINDOW_SLACK_TOKENS = 32  # that a windowed layer may hold for a sequence, beyond its window
MAX_SNAPSHOTS = 4
SPARE_STATES = 2  # one of zeros to start from, and one that takes what is thrown away


@dataclass(frozen=True)
class Workload:
    """A job's token counts."""

    prompt_tokens: int  # the mean
    longest_prompt_tokens: int
    new_tokens: int  # the limit; answers may end sooner
    shared_tokens: int = 0  # at the start of every prompt
    rows: int | None = None  # the prompts to run; None: a long job
    cached_tokens: int = 0  # the mean prefix that a prompt shares with any earlier one; 0 if not measured
    repeated_rows: int = 0  # further prompts, which take the answer of an equal one
    options: int = 0  # of the field that has the most
    expected_new_tokens: float | None = None  # the mean of earlier runs of these prompts; None: the limit
    forced_tokens: int = 0  # of an answer's, those that are fed in with no step of their own
    scored_tokens: int = 0  # the most whose logits a step is to compute, beyond one for each sequence
    has_grammar: bool = False  # some answers follow a schema, or hold a number
    image_values: int = 0  # the most numbers that the processor makes of one row's images
    image_bytes: int = 0  # of all that it makes of them
    is_interactive: bool = False  # someone waits for each answer, and may ask for anything

    @property
    def prefill_tokens(self) -> int:
        """The mean prompt's tokens that must be computed, with prefix caching."""
        return max(1, self.prompt_tokens - max(self.shared_tokens, self.cached_tokens))

    @property
    def cached_image_tokens(self) -> int:
        """How many image tokens' features the native engine keeps: a prompt's may be needed as the next begins."""
        return 2 * self.longest_prompt_tokens

    @property
    def max_sequence_tokens(self) -> int:
        return self.longest_prompt_tokens + self.new_tokens


class ConfiguredDefault(NamedTuple):
    """A flag's value that a config file gave."""

    key: str
    value: str
    path: str


@dataclass(frozen=True)
class Constraints:
    """What the flags and the job allow. The rest is planned; what a run learns is in `RuntimeOverrides`."""

    devices: str | None = None
    replicas: int | None = None
    pipeline: int | None = None
    tensor: int | None = None
    quantize: str | None = None
    dtype: str | None = None
    max_gpus: int | None = None
    batch: int | None = None
    engine: BackendName | Literal["auto"] = "auto"
    max_memory_bytes: int | None = None
    reserve_bytes: int = 0
    idle_only: bool = False
    kv_dtype: str | None = None
    offload: bool | None = None  # None: on GPUs
    finish_within_seconds: float | None = None
    without: frozenset[str] = frozenset()  # fast paths
    quantizes_unasked: bool = True  # False where results get compared with earlier ones, as scores do
    suits_vllm: bool = True  # False if vLLM would refuse or alter the job's sampling settings
    may_take_vllm: bool = False  # it is installed, and keeps every promise that this job relies on
    configured: tuple[ConfiguredDefault, ...] = ()

    def spared_bytes(self, device: Device) -> int:
        """What must stay free on the device: `--reserve`, or the neighbours' headroom if that is more."""
        return max(self.reserve_bytes, device.headroom_bytes)

    def offered_bytes(self, device: Device) -> int:
        """The device's free memory, less what is spared, and within `--max-memory`."""
        return max(0, min(device.free_bytes - self.spared_bytes(device), self.max_memory_bytes or device.free_bytes))

    def is_configured(self, key: str) -> bool:
        """True if this flag's value comes from a config file, and not from the command."""
        return any(default.key == key for default in self.configured)

    def without_default(self, key: str) -> "Constraints":
        return replace(self, configured=tuple(default for default in self.configured if default.key != key))

    def max_devices(self, n_offered: int) -> int:
        return min(n_offered, self.max_gpus or n_offered)

    @property
    def min_devices(self) -> int:
        return (self.replicas or 1) * (self.pipeline or 1) * (self.tensor or 1)


@dataclass(frozen=True, kw_only=True)
class RuntimeOverrides:
    """What a run has learnt or settled since it began, kept apart from what the user asked for.

    The defaults say that nothing has been learnt. A plan's reasons credit these to the run, never to a flag.
    """

    dtype: str | None = None  # pinned, so that all rows are answered in one precision
    quantize: str | None = None  # pinned too: "never", "int8" or "nf4"
    fp8_activations: bool | None = None  # and so is this
    fp8_cache: bool | None = None  # and this
    on_vllm: bool | None = None  # whether `auto` has taken vLLM. True holds only where that still fits
    on_trial: bool | None = None  # whether the dtype has yet to pass its trial. False: none is to be tried
    offload: bool | None = None  # whether the run offloads; one that does not must wait for memory instead
    generate_because: str | None = None  # why warm-up found that the native engine cannot run the model
    links_through_host: bool = False  # the direct links between devices have failed

    def applied_to(self, constraints: Constraints) -> Constraints:
        """The constraints to search under. A pinned precision overrules the user's; their `--offload` stands."""
        offload = constraints.offload
        if self.offload is not None:
            offload = constraints.offload or self.offload
        return replace(
            constraints,
            dtype=self.dtype or constraints.dtype,
            quantize=self.quantize or constraints.quantize,
            kv_dtype={None: constraints.kv_dtype, True: "fp8", False: "auto"}[self.fp8_cache],
            offload=offload,
        )


NO_OVERRIDES = RuntimeOverrides()


@dataclass(frozen=True)
class Layout:
    """The data-, pipeline- and tensor-parallel sizes."""

    replicas: int
    pipeline: int
    tensor: int

    def __str__(self) -> str:
        parts = [count(self.replicas, "replica")]
        if self.pipeline > 1:
            parts.append(f"pipeline {self.pipeline}")
        if self.tensor > 1:
            parts.append(f"tensor {self.tensor}")
        return " x ".join(parts)


@dataclass(frozen=True)
class BatchLimits:
    """The limits that a replica's scheduler keeps to."""

    sequences: int  # running at once, with room for every answer to reach its limit
    kv_tokens: int  # the KV cache's capacity; without continuous batching, the padded tokens of a batch
    step_tokens: int  # in one forward pass: vLLM's `max_num_batched_tokens`
    extra_sequences: int = 0  # further places: for rows while answers end short, and for a field's side queries

    @property
    def max_sequences(self) -> int:
        """vLLM's `max_num_seqs`."""
        return self.sequences + self.extra_sequences

    def logits_rows(self, workload: Workload) -> int:
        """The most positions at which a step computes logits."""
        return max(self.max_sequences, min(self.step_tokens, self.max_sequences + workload.scored_tokens))

    # The rest is for the native engine.

    @property
    def snapshots(self) -> int:
        """The shared prefixes whose recurrent state and window are kept."""
        return min(MAX_SNAPSHOTS, 1 + self.max_sequences // 4)

    @property
    def num_states(self) -> int:
        """The states that a recurrent layer holds."""
        return SPARE_STATES + self.max_sequences + self.snapshots

    def window_tokens(self, window: int) -> int:
        """A windowed layer's capacity. Where sequences are short, it is less to keep all of their tokens."""
        windows = (self.max_sequences + self.snapshots) * (window + WINDOW_SLACK_TOKENS)
        return min(self.kv_tokens, windows + self.step_tokens)


@dataclass(frozen=True)
class Footprint:
    """The memory predicted for one device. The peak is the sum of the first four, or the load's peak if higher."""

    weights_bytes: int  # with the buffers for those that stay in host memory
    kv_bytes: int
    activation_bytes: int  # logits and attention scratch too
    overhead_bytes: int  # the runtime, and allocator slack
    runtime_bytes: int  # context and communication buffers
    load_peak_bytes: int
    peak_bytes: int
    margin_bytes: int  # kept free on top of the peak

    @property
    def budget_bytes(self) -> int:
        """What a worker is capped at."""
        return self.peak_bytes + self.margin_bytes


@dataclass(frozen=True)
class Placement:
    """What one device holds."""

    device: Device
    stage: int
    layers: range
    footprint: Footprint
    offload: Offload = NO_OFFLOAD

    @property
    def left_bytes(self) -> int:
        """What stays free on the device."""
        return self.device.free_bytes - self.footprint.budget_bytes

    @property
    def has_headroom(self) -> bool:
        """False if it leaves the neighbours less than is usual."""
        return self.left_bytes >= self.device.wanted_headroom_bytes


@dataclass(frozen=True)
class Replica:
    """One whole copy of the model, on one device or split over several."""

    placements: tuple[Placement, ...]  # stage by stage; within a stage, rank by rank
    tensor: int
    batch: BatchLimits
    rows_per_second: float
    load_seconds: float

    @property
    def pipeline(self) -> int:
        return len(self.placements) // self.tensor

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(placement.device for placement in self.placements)

    @property
    def stages(self) -> list[list[Device]]:
        return [[placement.device for placement in stage] for stage in by_stage(self.placements, self.tensor)]

    @property
    def offloads(self) -> bool:
        return any(placement.offload for placement in self.placements)

    @property
    def label(self) -> str:
        return devices_label(self.devices)


@dataclass(frozen=True)
class Rejected:
    """An alternative that the planner did not take, and why."""

    layout: str
    reason: str


@dataclass(frozen=True)
class Alternative:
    """Another way to run the job, which is quicker than the plan or more exact."""

    flags: tuple[str, ...]  # to add to the command
    precision: Precision
    backend: Backend
    layout: Layout
    seconds: float | None  # None for a job with no end
    speedup: float | None  # over the plan; None beside a refusal
    note: str = ""  # what else it takes

    @property
    def label(self) -> str:
        return flags_label(self.flags, self.note)

    def to_json(self) -> dict[str, Any]:
        return {
            "flags": list(self.flags),
            "dtype": self.precision.dtype,
            "quantization": self.precision.method,
            "kv_dtype": kv_dtype_of(self.precision),
            "path": self.backend.name,
            "layout": asdict(self.layout),
            "seconds": self.seconds,
            "speedup": self.speedup,
            "note": self.note,
        }


@dataclass(frozen=True)
class Plan:
    """How a model will run, or why it cannot. It is immutable, and is sent between processes.

    Either it has replicas, each of whose budgets fits its device's free memory, or it has a refusal.
    """

    shape: ModelShape = field(repr=False)
    workload: Workload
    precision: Precision
    backend: Backend
    replicas: tuple[Replica, ...]  # none, if nothing fits
    seconds: float = 0.0  # predicted for the whole job, loading included
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    refusal: str | None = None
    uncertainty: float = 1.0  # the factor, either way, within which the real speed should lie
    seconds_at_limit: float = 0.0  # if every answer ran to its limit
    alternatives: tuple[Alternative, ...] = ()
    host_rows_per_second: float | None = None  # the most that the host can feed, if that has a limit

    @property
    def seconds_range(self) -> tuple[float, float]:
        return self.seconds / self.uncertainty, max(self.seconds, self.seconds_at_limit) * self.uncertainty

    @property
    def new_tokens_per_second(self) -> float:
        return self.rows_per_second * (self.workload.expected_new_tokens or self.workload.new_tokens)

    @property
    def fits(self) -> bool:
        return bool(self.replicas)

    @property
    def layout(self) -> Layout:
        if not self.replicas:
            return Layout(0, 0, 0)
        return Layout(len(self.replicas), self.replicas[0].pipeline, self.replicas[0].tensor)

    @property
    def batch(self) -> BatchLimits:
        """The limits of the replica with the smallest batch."""
        return min((r.batch for r in self.replicas), key=lambda b: b.sequences, default=BatchLimits(0, 0, 0))

    @property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(placement for replica in self.replicas for placement in replica.placements)

    @property
    def host_bytes(self) -> int:
        return host_bytes(self.placements, self.backend)

    @property
    def rows_per_second(self) -> float:
        by_replicas = sum(replica.rows_per_second for replica in self.replicas)
        return min(by_replicas, self.host_rows_per_second or by_replicas)

    def to_json(self) -> dict[str, Any]:
        has_end = self.fits and self.workload.rows is not None
        seconds_low, seconds_high = self.seconds_range if has_end else (None, None)
        return {
            "fits": self.fits,
            "dtype": self.precision.dtype,
            "quantization": self.precision.method,
            "fp8_activations": self.precision.fp8_activations,
            "kv_dtype": kv_dtype_of(self.precision),
            "host_bytes": self.host_bytes,
            "path": self.backend.name,
            "layout": asdict(self.layout),
            "batch": asdict(self.batch),
            "model": {
                "name": self.shape.name,
                "parameters": self.shape.parameters,
                "weight_bytes": weight_bytes(self.shape, self.precision).total,
                "kv_bytes_per_token": sum(layer.kv_width for layer in self.shape.layers)
                * self.precision.cache_itemsize,
            },
            "workload": asdict(self.workload),
            "devices": [
                _placement_json(placement) | {"replica": number, "batch": asdict(replica.batch)}
                for number, replica in enumerate(self.replicas)
                for placement in replica.placements
            ],
            "predicted": {
                "rows_per_second": self.rows_per_second,
                "new_tokens_per_second": self.new_tokens_per_second,
                "load_seconds": max((replica.load_seconds for replica in self.replicas), default=None),
                "seconds": self.seconds if has_end else None,
                "seconds_low": seconds_low,
                "seconds_high": seconds_high,
            },
            "alternatives": [alternative.to_json() for alternative in self.alternatives],
            "reasons": list(self.reasons),
            "warnings": list(self.warnings),
            "rejected": [asdict(rejected) for rejected in self.rejected],
            "refusal": self.refusal,
        }


def _placement_json(placement: Placement) -> dict[str, Any]:
    device = placement.device
    return {
        "index": device.index,
        "node": device.node,
        "uuid": device.uuid,
        "name": device.name,
        "kind": device.kind,
        "free_bytes": device.free_bytes,
        "headroom_bytes": device.headroom_bytes,
        "stage": placement.stage,
        "layers": [placement.layers.start, placement.layers.stop],
        "offloaded_layers": len(placement.offload.layers),
        "host_bytes": placement.offload.host_bytes,
        "pinned_bytes": distinct_bytes(placement.offload.pinned),
    } | asdict(placement.footprint)


def kv_dtype_of(precision: Precision) -> str:
    return "fp8" if precision.fp8_cache else precision.dtype


def host_bytes(placements: Sequence[Placement], backend: Backend) -> int:
    """The weights that these keep in host memory. On one machine, replicas that stream them share a copy."""
    if not backend.streams_weights:
        return sum(placement.offload.host_bytes for placement in placements)
    copies = {(placement.device.node, part) for placement in placements for part in placement.offload.parts}
    return sum(part.n_bytes for _, part in copies)


def by_stage(placements: Sequence[Placement], tensor: int) -> list[Sequence[Placement]]:
    """A replica's placements, grouped into the ranks of each stage."""
    return [placements[i : i + tensor] for i in range(0, len(placements), tensor)]


def flags_label(flags: Sequence[str], note: str) -> str:
    """`--quantize int8`, or `--hardware 4xa6000 (one more card)`."""
    return f"{shlex.join(flags)} ({note})" if note else shlex.join(flags)


def devices_label(devices: Sequence[Device]) -> str:
    """`GPU 4`, or `GPUs 3,4,5`."""
    if len(devices) == 1:
        return devices[0].label
    nodes = dict.fromkeys(device.node for device in devices)
    if len(nodes) > 1:
        return "; ".join(devices_label([device for device in devices if device.node == node]) for node in nodes)
    where = f" on {devices[0].node}" if devices[0].node else ""
    ordered = sorted(devices, key=lambda device: (device.index, device.mig_slice or 0))
    noun = devices[0].label.split()[0]
    numbers = ",".join(device.number for device in ordered)
    return f"{noun}s {numbers}{where}"
