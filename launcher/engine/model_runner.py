"""Run one pipeline stage of a model on one device."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.forward_batch import ForwardBatch, StepInputs
from gpuplan.launcher.engine.hf import attention_interface, patches
from gpuplan.launcher.engine.hf.attention_interface import UnknownAttention
from gpuplan.launcher.engine.kv_cache import KVCache, layer_specs
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.engine.transfers import upload
from gpuplan.planner.model.spec import ModelShape

# A layer that attends by itself would see the packed sequences as one text, with no cache.
_BYPASSED = "its layers do not each call the engine's attention once"


class ModelRunner:
    """Owns a stage's layers, their KV cache, the slot table and the attention backend. Each rank has one.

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
        self.num_heads = shape.heads // tensor_parallel if shape.splits_heads else shape.heads  # on this rank
        self.slot_table = SlotTable(0, 0, device)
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

    def allocate_kv_cache(self, num_slots: int, max_num_seqs: int, max_seq_len: int) -> None:
        self.kv_cache.allocate(num_slots, self.attention.allocate)
        self.slot_table = SlotTable(max_num_seqs, max_seq_len, self.device)

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch, packed: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Hidden states [1, tokens, size] for the next stage or, from the last, logits [sequences, vocabulary].

        `packed` is what the slot table's update for this batch returned. `hidden` is the previous stage's output.
        """
        inputs = StepInputs(*packed.unbind())
        metadata = self.attention.prepare(batch, inputs, self.slot_table)
        return self.run_model(inputs, upload(batch.logits_indices, self.device), metadata, hidden)

    def run_model(self, inputs: StepInputs, logits_indices: Tensor, metadata: object, hidden: Tensor | None) -> Tensor:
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

        arguments = {"input_ids": inputs.tokens[None]}
        positions = inputs.positions[None]
        num_tokens = len(inputs.tokens)
        with ExitStack() as hooks, attention_interface.attending(attend):
            if hidden is not None:
                arguments = {"inputs_embeds": hidden.to(self.dtype)}  # only its shape matters
                patches.replace_input(self.blocks[self.layers.start], hidden, hooks)
            if self._last_mlp is not None and len(logits_indices) < num_tokens:
                # Nothing attends to the last MLP's output, so it is needed only where logits are.
                patches.restrict_to_tokens(self._last_mlp, logits_indices, num_tokens, hooks)
            try:
                result = self.model(**arguments, position_ids=positions, use_cache=False, logits_to_keep=logits_indices)
                output = result.logits[0]
            except patches.StageOutput as stage_output:
                output = stage_output.hidden
        if next(expected_layers, None) is not None:
            raise UnknownAttention(_BYPASSED)
        return output
