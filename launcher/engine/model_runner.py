"""A range of a model's layers on one device, with their share of the KV pool."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.attention.sdpa import AttentionParams, StepAttention
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.hf import attention_interface
from gpuplan.planner.model.spec import ModelShape

# A layer that attends by itself would see the packed rows as one text, with no cache.
_BYPASSED = "its layers do not each call the engine's attention once"


class _Handoff(Exception):
    """Leaves the model's forward after this stage's last layer."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class ModelRunner:
    """Runs the model's own forward, so that its embedding scale, norms and soft caps all apply.

    Layers before this stage's pass their input on untouched, and the first of its own is given the
    previous stage's output instead.
    """

    def __init__(
        self, model: Any, shape: ModelShape, layers: range, device: torch.device, scratch_bytes: int, tensor: int = 1
    ) -> None:
        self.model, self.shape, self.layers, self.device = model, shape, layers, device
        self.dtype: torch.dtype = model.config.dtype
        self.scratch_bytes = scratch_bytes
        self.kv_heads = shape.kv_heads // (tensor if shape.splits_heads else 1)
        self.first, self.last = layers.start == 0, layers.stop == len(shape.layers)
        self.pool: list[Tensor] = []
        self.modules = [model.get_submodule(layer.name) for layer in shape.layers]
        self.attention = StepAttention  # or a quicker one that has passed its check
        self._last_mlp = getattr(self.modules[-1], "mlp", None) if self.last else None
        in_tuples = model.config.model_type == "bloom"
        if in_tuples:
            from gpuplan.launcher.engine.hf import bloom

            bloom.adapt(model, layers, device)
        # It reads the tokens back from the device, which waits for it and rules out a CUDA graph.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        model.set_attn_implementation(attention_interface.NAME)
        for module in self.modules[: layers.start]:
            module.forward = lambda hidden, *_, **__: (hidden,) if in_tuples else hidden
        if not self.last:
            self.modules[layers.stop - 1].register_forward_hook(_hand_off)

    def allocate(self, kv_tokens: int) -> None:
        """Zeroed, so that the memory is really held from now on."""
        self.pool.clear()
        size = (kv_tokens, 2, self.kv_heads, self.shape.head_dim)
        self.pool = [torch.zeros(size, dtype=self.dtype, device=self.device) for _ in self.layers]

    @torch.inference_mode()
    def forward(self, step: ForwardBatch, hidden: Tensor | None = None) -> Tensor:
        """Hidden states [1, tokens, size] for the next stage or, from the last, logits [rows, vocabulary]."""
        tokens, positions, logits_at = (
            torch.from_numpy(array).to(self.device, non_blocking=True)
            for array in (step.tokens[None], step.positions[None], step.logits_at)
        )
        return self.through(tokens, positions, logits_at, self.attention(step, self.device, self.scratch_bytes), hidden)

    def through(
        self,
        tokens: Tensor,
        positions: Tensor,
        logits_at: Tensor,
        attention: StepAttention,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """Run the model's forward over this stage's layers, and prove that each used the engine's attention."""
        expected = iter(self.layers)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scores: AttentionParams) -> Tensor:
            if layer != next(expected, None):
                raise attention_interface.UnknownAttention(_BYPASSED)
            pool = self.pool[layer - self.layers.start]
            if not key.shape[1:] == value.shape[1:] == pool.shape[2:]:
                raise attention_interface.UnknownAttention(
                    "its keys and values are not of the size that its config states"
                )
            if scores.window != self.shape.layers[layer].window:
                raise attention_interface.UnknownAttention("its attention window is not the one that its config states")
            return attention(pool, query, key, value, scores)

        inputs: dict[str, Tensor] = {"input_ids": tokens}
        with ExitStack() as hooks, attention_interface.attending(attend):
            if hidden is not None:
                inputs = {"inputs_embeds": hidden.to(self.dtype)}  # only its shape matters
                entry = self.modules[self.layers.start]
                hooks.enter_context(entry.register_forward_pre_hook(lambda _, args: (hidden, *args[1:])))
            if self._last_mlp is not None and len(logits_at) < tokens.shape[1]:
                _only_at(
                    self._last_mlp, logits_at if len(logits_at) else logits_at.new_zeros(1), tokens.shape[1], hooks
                )
            try:
                result = self.model(**inputs, position_ids=positions, use_cache=False, logits_to_keep=logits_at)
                output = result.logits[0]
            except _Handoff as handoff:
                output = handoff.hidden
        if next(expected, None) is not None:
            raise attention_interface.UnknownAttention(_BYPASSED)
        return output


def _only_at(mlp: Any, places: Tensor, n_tokens: int, hooks: ExitStack) -> None:
    """Nothing attends to what the model's last MLP gives, so it is needed only where logits are."""

    def spread(_module: Any, _args: Any, output: Tensor) -> Tensor:
        return output.new_zeros((1, n_tokens, output.shape[2])).index_copy_(1, places, output)

    hooks.enter_context(mlp.register_forward_pre_hook(lambda _, args: tuple(arg[:, places] for arg in args)))
    hooks.enter_context(mlp.register_forward_hook(spread))


def _hand_off(_module: Any, _args: Any, output: Any) -> None:
    raise _Handoff(output[0] if isinstance(output, tuple) else output)
