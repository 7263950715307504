"""What each backend can do. Its memory and speed are in `cost/backends/`."""

from dataclasses import dataclass
from typing import Literal

from gpuplan.planner.model.spec import ModelShape

BackendName = Literal["tuned", "generate", "vllm"]


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: BackendName  # as `--engine` and stored plans spell it
    label: str  # in messages
    package: str | None = None  # what must be installed beside gpuplan

    # Processes. With neither of the first two, one process drives all of a replica's devices.
    process_per_device: bool  # the launcher starts a worker for each rank
    spawns_workers: bool  # the launcher starts one worker, which starts ranks of its own
    manages_memory: bool  # it loads the weights and sizes its cache by itself, and the launcher does not cap it

    # Scheduling.
    continuous_batching: bool  # over a preallocated cache; otherwise static padded batches, whose cache grows
    prefix_caching: bool  # a prefix that prompts share is prefilled and stored once
    admits_by_cache_use: bool  # it uses `extra_sequences`: for more rows while answers are short, and for forks
    overlaps_stages: bool  # a pipeline's stages work on different micro-batches at once

    # What it runs.
    multiplies_packed: bool = False  # as they are stored, with no widening first
    splits_every_matrix: bool = False  # by rules of its own, and not by transformers' tensor-parallel plan
    needs_native_support: bool  # it runs only models whose `native_obstacle` is None
    supports_encoders: bool  # encoder-decoder and encoder-only models
    supports_tensor_parallel: bool
    supports_load_quantization: bool  # of a checkpoint that is not quantized
    supports_offload: bool
    streams_weights: bool = False  # ahead of their use, from pinned memory. Otherwise accelerate offloads whole layers
    supports_fp8_cache: bool = True
    supports_adapters: bool
    supports_images: bool = True

    @property
    def multiprocess(self) -> bool:
        """True if a split replica's devices are in separate processes, which need communication buffers."""
        return self.process_per_device or self.spawns_workers

    def obstacle(
        self,
        shape: ModelShape,
        *,
        quantize: str | None = None,
        offload: bool | None = None,
        kv_dtype: str | None = None,
    ) -> str | None:
        """Why this backend cannot run the model in this way, or None if it can."""
        if self.needs_native_support and shape.native_obstacle:
            return shape.native_obstacle
        if not self.supports_encoders and (shape.encoder_decoder or not shape.generates):
            return "it runs only decoders that generate or score"
        if not self.supports_load_quantization and quantize in ("int8", "nf4") and not shape.stored_quantization:
            return "gpuplan does not have it quantize at load, though a checkpoint that is already quantized will do"
        if not self.supports_offload and offload:
            return "it is not given layers to offload"
        if not self.supports_fp8_cache and kv_dtype == "fp8" and shape.generates:
            return "it has no FP8 cache"
        if not self.supports_adapters and shape.has_adapter:
            return "it is not given adapters"
        if not self.supports_images and shape.reads_images:
            return "it is not given images"
        return None


NATIVE = Backend(
    name="tuned",
    label="the native engine",
    process_per_device=True,
    spawns_workers=False,
    manages_memory=False,
    continuous_batching=True,
    prefix_caching=True,
    admits_by_cache_use=True,
    overlaps_stages=True,
    needs_native_support=True,
    supports_encoders=False,
    supports_tensor_parallel=True,
    supports_load_quantization=True,
    supports_offload=True,
    streams_weights=True,
    supports_adapters=True,
)

HF_GENERATE = Backend(
    name="generate",
    label="the `generate` backend",
    process_per_device=False,
    spawns_workers=False,
    manages_memory=False,
    continuous_batching=False,
    prefix_caching=False,
    admits_by_cache_use=False,
    overlaps_stages=False,  # accelerate keeps one device busy at a time
    needs_native_support=False,
    supports_encoders=True,
    supports_tensor_parallel=False,
    supports_fp8_cache=False,
    supports_load_quantization=True,
    supports_offload=True,
    supports_adapters=True,
)

VLLM = Backend(
    name="vllm",
    label="vLLM",
    package="vllm",
    process_per_device=False,
    spawns_workers=True,
    manages_memory=True,
    continuous_batching=True,
    prefix_caching=True,
    admits_by_cache_use=False,  # it would fill its cache with prompts, and preempt them as answers grow
    overlaps_stages=True,
    multiplies_packed=True,
    splits_every_matrix=True,
    needs_native_support=False,
    supports_encoders=False,
    supports_tensor_parallel=True,
    supports_load_quantization=False,
    supports_offload=False,
    supports_adapters=False,
    supports_images=False,
)

BACKENDS: dict[BackendName, Backend] = {backend.name: backend for backend in (NATIVE, HF_GENERATE, VLLM)}
