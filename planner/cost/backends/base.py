"""What a backend tells the memory model and the time model, and the terms that all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from gpuplan.planner.backends import Backend
from gpuplan.planner.cost.rates import Rates
from gpuplan.planner.cost.sizing import INT32_BYTES, SIZING, Sizing
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.fast_paths import FP8_PRODUCTS, FUSED_PRODUCTS, usable_paths
from gpuplan.planner.hardware.types import Device, DeviceKind
from gpuplan.planner.model.spec import Layer, ModelShape, Precision
from gpuplan.planner.model.weights import is_packed, weight_bytes
from gpuplan.planner.plan import BatchLimits, Constraints, Workload


class Phase(NamedTuple):
    """A moment at which a running worker's memory may peak."""

    kv_tokens: int
    activation_bytes: int


class StageRole(NamedTuple):
    """What a stage does besides running its layers."""

    first: bool  # of the pipeline
    last: bool
    offloads: bool = False


class Kernels(NamedTuple):
    """What a backend runs a layer with, on a card."""

    per_layer: int
    is_fused: bool
    groups_experts: bool
    cache_passes: float  # how often a decode step moves the KV cache
    multiplies_packed: bool = False  # by our own kernels
    # Over the fitted rates, which are vLLM's in 16 bits.
    matmul_gain: float = 1.0
    experts_gain: float = 1.0
    prefill_attention_gain: float = 1.0
    reduce_latency: float = 1.0
    packed_experts_bandwidth: float | None = None  # in place of the fitted share
    scan_flops: float = 0.0  # for each element of a state and each token of a prompt, beyond the fitted terms


class StepSeconds(NamedTuple):
    layer: float  # in each layer
    rest: float  # in the head, the sampler and the scheduler


class Host(NamedTuple):
    """The Python that drives a card through one step."""

    rates: Rates
    slowness: float  # its times, over those of the usual host
    paths: frozenset[str]  # the fast paths in use
    loops_experts: bool
    launch_seconds: float  # that nf4 and looped experts add to a layer's launches
    stall_seconds: float  # in each layer, for which int8 makes the card wait


def activation_bytes(shape: ModelShape, precision: Precision, tokens: int, mlp_shards: int = 1) -> int:
    """The activations that are alive at the widest point of a forward pass over `tokens` tokens."""
    mlp_width = max(layer.mlp_width for layer in shape.layers) // mlp_shards
    hidden_width = 4 * shape.hidden_size  # embeddings, the layer's input, the residual and its norm
    return tokens * (mlp_width + hidden_width) * precision.itemsize


class CostModel(ABC):
    """One model in one precision on one backend. Every figure is for one tensor-parallel rank."""

    sizing: ClassVar[Mapping[str, Sizing]] = SIZING
    runtime_bytes: ClassVar[Mapping[DeviceKind, int]] = {}  # beyond the device's context
    block_tokens: ClassVar[Mapping[DeviceKind, int]] = {}  # of a KV cache that is paged in blocks
    step_tokens: ClassVar[Mapping[DeviceKind, int]] = {}  # where it wants longer steps than usual
    keeps_tied_head_first = False  # a tied head stays on the first stage, and is not copied to the last
    start_seconds = 8.0  # imports, the CUDA context and any compiling
    uncertainty = 1.6  # the factor, either way, within which its real speed should lie on a GPU

    def __init__(
        self,
        shape: ModelShape,
        workload: Workload,
        constraints: Constraints,
        precision: Precision,
        backend: Backend,
        tensor: int,
    ) -> None:
        self.shape = shape
        self.workload = workload
        self.constraints = constraints
        self.precision = precision
        self.backend = backend
        self.tensor = tensor
        self.weights = weight_bytes(shape, precision, tensor, backend.splits_every_matrix)
        self.kv_shards, self.state_shards, mlp_shards = self._shards()
        self.activation_bytes_per_token = activation_bytes(shape, precision, 1, mlp_shards)
        all_weights = [*shape.head, *(weight for layer in shape.layers for weight in layer.weights)]
        packed = [weight.numel for weight in all_weights if weight.kind == "linear" and is_packed(weight)]
        self.max_packed_numel = max(packed, default=0) if precision.quantization else 0
        self.has_experts = shape.has_experts
        self.head_is_on_first = self.keeps_tied_head_first and shape.tied
        self._max_window = shape.max_window
        self._max_kv_width = max(layer.kv_width for layer in shape.layers)

    @abstractmethod
    def cache_bytes(self, layer: Layer, kv_tokens: int, batch: BatchLimits) -> int:
        """One layer's KV cache and recurrent states."""

    @abstractmethod
    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        """The moments at which a stage's memory may peak."""

    @abstractmethod
    def kernels(self, stage: Sequence[Device], paths: frozenset[str], rates: Rates) -> Kernels:
        """The kernels of a stage on these cards, with these fast paths."""

    @abstractmethod
    def with_host_seconds(self, card: StepSeconds, step: StepShape, host: Host) -> StepSeconds:
        """Add the host's part to a step's time on the card."""

    def fast_paths(self, device: Device) -> frozenset[str]:
        return usable_paths(device, self.precision, self.constraints.without)

    def multiplies_packed(self, paths: frozenset[str]) -> bool:
        """True if our kernels multiply by its packed linear layers as they lie."""
        return (
            self.precision.has_own_layout
            and (FP8_PRODUCTS if self.precision.fp8_activations else FUSED_PRODUCTS) in paths
        )

    def _shards(self) -> tuple[int, int, int]:
        """Over how many ranks the KV cache, the recurrent states and the MLP's activations are each divided."""
        head_shards = self.tensor if self.shape.splits_heads else 1
        return head_shards, 1, 1 if self.shape.has_experts else head_shards

    def _tower_bytes(self, device: Device, role: StageRole) -> int:
        """The vision tower's input and activations, for the row with the most pixels."""
        tower = self.shape.tower
        if tower is None or not self.workload.image_values or not role.first:
            return 0
        patches = self.workload.image_values // tower.patch_values
        live = patches * tower.width * self.precision.itemsize + 2 * self.workload.image_bytes
        # Its tensors are so large that each goes back to the system, and the heap's slack does not apply.
        return int(live / (1 + SIZING["cpu"].slack_share)) if device.kind == "cpu" else live

    def _logits_bytes(self, batch: BatchLimits) -> int:
        return batch.logits_rows(self.workload) * self.shape.vocab_size * self.precision.itemsize

    def _portable_step_bytes(self, device: Device, batch: BatchLimits, last: bool) -> int:
        """The activations of a step of continuous batching that gathers its keys and builds masks."""
        itemsize = self.precision.itemsize
        scratch = SIZING[device.kind].scratch_bytes
        longest = self.workload.max_sequence_tokens
        longest_kv = longest * self._max_kv_width * itemsize // self.kv_shards
        gathered_kv = max(scratch, longest_kv)
        masks = batch.step_tokens * longest * itemsize
        body = batch.step_tokens * self.activation_bytes_per_token + gathered_kv + masks + self._dequant_bytes(batch)
        slot_table = self._slot_table_bytes(batch)
        if not last:
            return body + slot_table
        copies = 1 if self.tensor == 1 else 2  # all-gathered, then concatenated
        return max(body, copies * self._logits_bytes(batch) + scratch) + slot_table

    def _slot_table_bytes(self, batch: BatchLimits) -> int:
        copies = 3 if self._max_window else 2  # the table, an upload of all of it, and the windows' table
        return copies * batch.max_sequences * self.workload.max_sequence_tokens * INT32_BYTES

    def _dequant_bytes(self, batch: BatchLimits) -> int:
        """The temporaries of a quantized matmul: the dequantized matrix and, for int8, 32-bit accumulators."""
        quantization = self.precision.quantization
        if quantization is None:
            return 0
        total = self.max_packed_numel * self.precision.itemsize
        if quantization.bits == 8 and quantization.loader != "gpuplan":
            total += batch.step_tokens * self.activation_bytes_per_token
        return total
