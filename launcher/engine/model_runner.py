"""Run one pipeline stage of a model on one device."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.hf import attention_interface, patches
from gpuplan.launcher.engine.hf.attention_interface import UnknownAttention
from gpuplan.launcher.engine.kv_cache import KVCache, layer_specs
from gpuplan.planner.model.spec import ModelShape

# A layer that attends by itself would see the packed sequences as one text, with no cache.
_BYPASSED = "its layers do not each call the engine's attention once"


class ModelRunner:
    """Owns a stage's layers, their KV cache and the attention backend. Each rank has one, on its main thread.

    It calls the model's own forward, so that the embedding scale, norms and soft caps all apply, and each layer's
    attention calls back into the backend. The cache is always in the layout of the current backend.
    """

    def __init__(
        self,
        model: Any,
        shape: ModelShape,
        layers: range,
        device: torch.device,
        scratch_bytes: int,
        tensor_parallel: int = 1,
    ) -> None:
        self.model = model
        self.shape = shape
        self.layers = layers
        self.device = device
        self.dtype: torch.dtype = model.config.dtype
        self.scratch_bytes = scratch_bytes
        self.is_first_stage = layers.start == 0
        self.is_last_stage = layers.stop == len(shape.layers)
        self.kv_cache = KVCache(layer_specs(shape, self.dtype, tensor_parallel), layers)
        self.attention: AttentionBackend[Any] = SdpaBackend(device, scratch_bytes)
        self.blocks = [model.get_submodule(layer.name) for layer in shape.layers]
        self._last_mlp = getattr(self.blocks[-1], "mlp", None) if self.is_last_stage else None
        patches.use_engine_attention(model, layers, device)
        patches.skip_padding_check(model)
        patches.restrict_to_stage(model, self.blocks, layers)

    def use_attention(self, backend: type[AttentionBackend[Any]]) -> None:
        """Change the attention backend. This frees the KV cache, whose layout was the old one's."""
        self.kv_cache.free()
        self.attention = backend(self.device, self.scratch_bytes)

    def allocate_kv_cache(self, num_slots: int) -> None:
        self.kv_cache.allocate(num_slots, self.attention.allocate)

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch, hidden: Tensor | None = None) -> Tensor:
        """Hidden states [1, tokens, size] for the next stage or, from the last, logits [sequences, vocabulary].

        `hidden` is the previous stage's output.
        """
        tokens, positions, logits_indices = (
            torch.from_numpy(array).to(self.device, non_blocking=True)
            for array in (batch.tokens[None], batch.positions[None], batch.logits_indices)
        )
        return self.run_model(tokens, positions, logits_indices, self.attention.prepare(batch), hidden)

    def run_model(
        self, tokens: Tensor, positions: Tensor, logits_indices: Tensor, metadata: object, hidden: Tensor | None = None
    ) -> Tensor:
        """`forward` from tensors on the device. It checks that each layer attends once, and as its spec says."""
        expected_layers = iter(self.layers)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            if layer != next(expected_layers, None):
                raise UnknownAttention(_BYPASSED)
            cache = self.kv_cache.layers[layer]
            spec = cache.spec
            if not key.shape[1:] == value.shape[1:] == (spec.kv_heads, spec.head_dim):
                raise UnknownAttention("its keys and values are not of the size that its config states")
            if params.window != spec.window:
                raise UnknownAttention("its attention window is not the one that its config states")
            return self.attention.forward(cache, query, key, value, params, metadata)

        inputs = {"input_ids": tokens}
        num_tokens = tokens.shape[1]
        with ExitStack() as hooks, attention_interface.attending(attend):
            if hidden is not None:
                inputs = {"inputs_embeds": hidden.to(self.dtype)}  # only its shape matters
                patches.replace_input(self.blocks[self.layers.start], hidden, hooks)
            if self._last_mlp is not None and len(logits_indices) < num_tokens:
                # Nothing attends to the last MLP's output, so it is needed only where logits are.
                patches.restrict_to_tokens(self._last_mlp, logits_indices, num_tokens, hooks)
            try:
                result = self.model(**inputs, position_ids=positions, use_cache=False, logits_to_keep=logits_indices)
                output = result.logits[0]
            except patches.StageOutput as stage_output:
                output = stage_output.hidden
        if next(expected_layers, None) is not None:
            raise UnknownAttention(_BYPASSED)
        return output
