"""Attention where Triton has no tensor cores: decoding reads the cache in place, and prompts take torch's SDPA."""

from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.attention.paged import PagedBackend, PagedMetadata, for_kernel
from gpuplan.launcher.engine.attention.sdpa import EagerMetadata, SdpaBackend
from gpuplan.launcher.engine.forward_batch import ForwardBatch, StepInputs
from gpuplan.launcher.engine.kernels import attention as kernels
from gpuplan.launcher.engine.kv_cache import LayerCache
from gpuplan.launcher.engine.slot_table import SlotTable


class MixedMetadata(PagedMetadata):
    """That of a step with prompts in it."""

    portable: EagerMetadata


class PagedDecodeBackend(PagedBackend):
    """It shares its cache with the portable backend, whose layout is the same."""

    def prepare(self, batch: ForwardBatch, inputs: StepInputs, table: SlotTable) -> PagedMetadata:
        paged = super().prepare(batch, inputs, table)
        if not paged.prefills:
            return paged
        mixed = MixedMetadata(inputs, table, paged.decode_tiles, paged.prefills)
        mixed.portable = EagerMetadata(batch, inputs, table, decodes=False)
        return mixed

    def forward(
        self,
        cache: LayerCache,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: PagedMetadata,
    ) -> Tensor:
        spec = cache.spec
        value_dim = spec.latent_dim or spec.head_dim
        query, key, value = (for_kernel(tensor, spec.dtype) for tensor in (query, key, value))
        if isinstance(metadata, MixedMetadata):
            portable = SdpaBackend(self.device, self.scratch_bytes)
            output = portable.forward(cache, query, key, value, params, metadata.portable)[..., :value_dim].contiguous()
        else:
            kernels.store(cache.tensor, spec.to_cache(key), spec.to_cache(value), metadata.inputs.new_slots)
            output = query.new_empty((*query.shape[:2], value_dim))
        if metadata.decode_tiles is not None:
            blocks = kernels.plain_decode_blocks(query.shape[1] // spec.kv_heads, value_dim)
            tensors = (query, cache.tensor, output, metadata.table)
            kernels.attend(*tensors, metadata.inputs, metadata.decode_tiles, params, blocks, is_decode=True)
        return output
