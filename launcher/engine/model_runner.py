"""Run one pipeline stage of a model on one device."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams, NewBackend
from gpuplan.launcher.engine.attention.image_blocks import ImageBlock, attend_in_block, image_blocks
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.forward_batch import DISCARDED_STATE, ZERO_STATE, ForwardBatch, StepInputs
from gpuplan.launcher.engine.hf import attention_interface, patches
from gpuplan.launcher.engine.hf.scaled_rope import row_wise_ropes
from gpuplan.launcher.engine.images import ImageSplicer
from gpuplan.launcher.engine.kv_cache import CacheSize, KVCache, LayerCache
from gpuplan.launcher.engine.recurrent.convolution import RunConvolution, convolve
from gpuplan.launcher.engine.recurrent.scan import RunScan, portable_scan
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.launcher.engine.scheduling.image_layout import NUM_AXES
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.engine.transfers import upload
from gpuplan.planner.model.hf import recurrent_ops
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention
from gpuplan.planner.model.hf.recurrent_ops import Convolution, Scan
from gpuplan.planner.model.spec import ModelShape

# A layer that attends by itself would see the packed sequences as one text, with no cache.
_BYPASSED = "its layers do not each call the engine's attention once"
_OTHER_STATES = "its recurrent layers do not keep the states that were planned"


@dataclass(frozen=True)
class DeviceBatch:
    """A batch on the device, with what all of its layers share."""

    inputs: StepInputs
    attention: object  # the backend's metadata
    window_attention: object  # the same, for windowed layers
    segments: StateSegments | None
    rope_tokens: Tensor | int = 0  # for each token, the least length by which its RoPE is scaled
    grid_shifts: Tensor | None = None  # as in `ForwardBatch`
    image_blocks: tuple[ImageBlock, ...] = ()


class ModelRunner:
    """Owns a stage's layers, their KV cache and states, the slot tables and the kernels. Each rank has one.

    It calls the model's own forward, so that the embedding scale, norms and soft caps all apply, and each layer's
    attention and recurrent functions call back here. The cache is always in the layout of the current backend.
    """

    def __init__(
        self,
        model: Any,
        shape: ModelShape,
        layers: range,
        device: torch.device,
        scratch_bytes: int,
        tensor_parallel: int = 1,
        fp8_cache: bool = False,
    ) -> None:
        self.model = model
        self.shape = shape
        self.layers = layers
        self.device = device
        self.dtype: torch.dtype = model.config.dtype
        self.scratch_bytes = scratch_bytes
        self.is_first_stage = layers.start == 0
        self.is_last_stage = layers.stop == len(shape.layers)
        self.kv_cache = KVCache(shape, layers, self.dtype, tensor_parallel)
        self.kv_cache.use_fp8(fp8_cache)
        self.slot_table = SlotTable(0, 0, device)
        self.window_table: SlotTable | None = None  # where windowed layers have slots of their own
        self.attention: AttentionBackend[Any] = SdpaBackend(device, scratch_bytes)
        self.convolve: RunConvolution = convolve
        self.scan: RunScan = partial(portable_scan, scratch_bytes=scratch_bytes)
        self.blocks = [model.get_submodule(layer.name) for layer in shape.layers]
        # Only in a plain family is `mlp` known to treat each token alone, and to return one tensor.
        self._last_mlp = getattr(self.blocks[-1], "mlp", None) if self.is_last_stage and not shape.traced else None
        self._splicer: ImageSplicer | None = None
        self._has_grids = bool(shape.spliced_tower and shape.spliced_tower.has_grids)
        self._has_image_blocks = bool(shape.spliced_tower and shape.spliced_tower.block_tokens)
        self._ropes = row_wise_ropes(model)
        patches.use_engine_attention(model, self.blocks, layers, device)
        patches.skip_padding_check(model)
        patches.restrict_to_stage(model, shape, layers, device)

    def use_images(self, image_processor: Any, cached_tokens: int) -> None:
        """Take batches with images from now on. Call it last: it sets the vision tower's attention apart."""
        assert self.shape.tower is not None
        if self.is_first_stage:
            self._splicer = ImageSplicer(
                self.model, self.blocks, image_processor, self.shape.tower, cached_tokens, self.device
            )

    def use_attention(self, backend: NewBackend) -> None:
        """Change the attention backend. This frees the KV cache, whose layout was the old one's."""
        self.kv_cache.free()
        self.attention = backend(self.device, self.scratch_bytes)

    def allocate_kv_cache(self, size: CacheSize) -> None:
        self.kv_cache.allocate(size, self.attention.allocate, self.device)
        self.slot_table = SlotTable(size.max_num_seqs, size.max_seq_len, self.device, spare_slot=size.num_slots)
        self.window_table = None
        if size.num_window_slots:
            self.window_table = SlotTable(size.max_num_seqs, size.max_seq_len, self.device, size.num_window_slots)

    def upload(self, batch: ForwardBatch) -> Tensor:
        """Enter the batch into the slot tables, and return what the device needs of it, as [fields, tokens].

        The first four fields are `StepInputs`. Where the model has them, there follow the same for the windows' table,
        M-RoPE's three shifts, and the states' two rows.
        """
        fields = [self.slot_table.update(batch)]
        if self.window_table:
            fields.append(self.window_table.update(batch.for_windows()))
        if self._has_grids:
            shifts = batch.grid_shifts
            if shifts is None:
                shifts = np.zeros((NUM_AXES, len(batch.tokens)), dtype=np.int64)
            fields.append(upload(shifts, self.device))
        if self.kv_cache.states and batch.is_decode:  # only a graph reads them from here
            assert batch.state_indices is not None
            fields.append(upload(np.ascontiguousarray(batch.state_indices.T), self.device))
        return torch.cat(fields) if len(fields) > 1 else fields[0]

    def padding(self) -> Tensor:
        """A column of `upload`'s result, for a token that changes no sequence's cache."""
        fields = self.slot_table.padding()
        if self.window_table:
            fields += self.window_table.padding()
        if self._has_grids:
            fields += [0] * NUM_AXES
        if self.kv_cache.states:
            fields += [ZERO_STATE, DISCARDED_STATE]
        return upload(np.array(fields), self.device)

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch, packed: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Hidden states [1, tokens, size] for the next stage or, from the last, logits [sequences, vocabulary].

        `packed` is what `upload` returned for this batch. `hidden` is the previous stage's output.
        """
        fields = packed.unbind()
        inputs = StepInputs(*fields[:4])
        attention = window_attention = self.attention.prepare(batch, inputs, self.slot_table)
        if self.window_table:
            window_attention = self.attention.prepare(batch.for_windows(), StepInputs(*fields[4:8]), self.window_table)
        segments = StateSegments.of_batch(batch, self.device) if self.kv_cache.states else None
        blocks = tuple(image_blocks(batch)) if self._has_image_blocks else ()
        step = DeviceBatch(inputs, attention, window_attention, segments, 0, self._grid_shifts(packed), blocks)
        if batch.rope_tokens is not None:
            step = replace(step, rope_tokens=upload(np.repeat(batch.rope_tokens, batch.query_lens), self.device))
        with ExitStack() as hooks:
            if batch.images and self.is_first_stage:
                assert self._splicer is not None
                self._splicer.splice(batch.images, hooks)
            return self._run_step(step, upload(batch.logits_indices, self.device), hidden)

    def forward_in_graph(self, packed: Tensor, num_keys: int, hidden: Tensor | None) -> Tensor:
        """`forward` for a decode step within a capture, where nothing may be read on the host."""
        fields = packed.unbind()
        inputs = StepInputs(*fields[:4])
        attention = window_attention = self.attention.prepare_graph(inputs, self.slot_table, num_keys)
        if self.window_table:
            window_attention = self.attention.prepare_graph(StepInputs(*fields[4:8]), self.window_table, num_keys)
        segments = StateSegments.of_graph(*fields[-2:]) if self.kv_cache.states else None
        every_row = torch.arange(len(inputs.tokens), device=self.device)
        step = DeviceBatch(inputs, attention, window_attention, segments, grid_shifts=self._grid_shifts(packed))
        return self._run_step(step, every_row, hidden)

    def run_stage(self, tokens: Tensor, hidden: Tensor | None, **arguments: Any) -> Tensor:
        """Call the model's forward, from this stage's input to its output."""
        with ExitStack() as hooks:
            if hidden is not None:
                patches.change_input(self.blocks[self.layers.start], lambda _: hidden, hooks)
            try:
                return self.model(input_ids=tokens[None], use_cache=False, **arguments).logits[0]
            except patches.StageOutput as stage_output:
                return stage_output.hidden

    def _grid_shifts(self, packed: Tensor) -> Tensor | None:
        return packed[8 if self.window_table else 4 :][:NUM_AXES] if self._has_grids else None

    def _run_step(self, step: DeviceBatch, logits_indices: Tensor, hidden: Tensor | None) -> Tensor:
        """Run the stage, and check that its layers use each cache and each state once."""
        caches = iter(self.kv_cache.layers.values())
        states = iter(self.kv_cache.states)
        num_tokens = len(step.inputs.tokens)
        with ExitStack() as hooks:
            hooks.enter_context(attention_interface.attending(partial(self._attend, step, caches)))
            hooks.enter_context(recurrent_ops.running_ops(partial(self._run_recurrent_op, step, states)))
            for rope in self._ropes:
                rope.min_lengths = step.rope_tokens
                hooks.callback(setattr, rope, "min_lengths", None)
            if self._last_mlp is not None and len(logits_indices) < num_tokens:
                # Nothing attends to the last MLP's output, so it is needed only where logits are.
                patches.restrict_to_tokens(self._last_mlp, logits_indices, num_tokens, hooks)
            positions = step.inputs.positions[None]
            if step.grid_shifts is not None:
                positions = positions + step.grid_shifts[:, None]
            output = self.run_stage(step.inputs.tokens, hidden, position_ids=positions, logits_to_keep=logits_indices)
        if next(caches, None) is not None:
            raise UnknownAttention(_BYPASSED)
        if next(states, None) is not None:
            raise UnknownAttention(_OTHER_STATES)
        return output

    def _attend(
        self,
        step: DeviceBatch,
        caches: Iterator[LayerCache],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        cache = next(caches, None)
        if cache is None:
            raise UnknownAttention(_BYPASSED)
        spec = cache.spec
        if not key.shape[1:] == value.shape[1:] == (spec.kv_heads, spec.head_dim):
            raise UnknownAttention("its keys and values are not of the size that its config states")
        if params.window != spec.window or spec.chunked:
            if not self.shape.traced:  # a trace has seen the mask, which is what transformers itself obeys
                raise UnknownAttention("its attention window is not the one that its config states")
            params = replace(params, window=spec.window, chunked=spec.chunked)
        metadata = step.window_attention if spec.window else step.attention
        if params.expansion:
            return self.attention.forward_latent(cache, query, key, params, metadata)
        output = self.attention.forward(cache, query, key, value, params, metadata)
        table = self.window_table if spec.window and self.window_table else self.slot_table
        for block in step.image_blocks:
            output[block.tokens] = attend_in_block(self.attention, cache, table, block, query, params)
        return output

    def _run_recurrent_op(self, step: DeviceBatch, remaining: Iterator[Tensor], op: Convolution | Scan) -> Tensor:
        states = next(remaining, None)
        if states is None or step.segments is None or states.shape[1:] != op.state_shape:
            raise UnknownAttention(_OTHER_STATES)
        if isinstance(op, Convolution):
            return self.convolve(op, states, step.segments)
        return self.scan(op, states, step.segments)
