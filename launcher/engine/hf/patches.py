"""Patches that let a transformers model's own forward run a packed batch, and one pipeline stage of it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.hf import attention_interface


class StageOutput(Exception):
    """Leaves the model's forward after a stage's last layer."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def use_engine_attention(model: Any, layers: range, device: torch.device) -> None:
    """Make these layers' attention call `attention_interface.attend`."""
    if model.config.model_type == "bloom":
        from gpuplan.launcher.engine.hf import bloom

        bloom.use_engine_attention(model, layers, device)
    model.set_attn_implementation(attention_interface.NAME)


def skip_padding_check(model: Any) -> None:
    """Turn off the warning about padding. It reads the tokens on the host, which rules out a CUDA graph."""
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None


def restrict_to_stage(model: Any, blocks: Sequence[nn.Module], layers: range) -> None:
    """Make the blocks before `layers` pass their input on, and raise `StageOutput` before any that come after."""
    returns_tuples = model.config.model_type == "bloom"
    for block in blocks[: layers.start]:
        block.forward = lambda hidden, *_, **__: (hidden,) if returns_tuples else hidden
    if layers.stop < len(blocks):
        blocks[layers.stop - 1].register_forward_hook(_raise_stage_output)


def replace_input(block: nn.Module, hidden: Tensor, hooks: ExitStack) -> None:
    """Until `hooks` closes, give the block these hidden states, whatever the model passes."""
    hooks.enter_context(block.register_forward_pre_hook(lambda _, args: (hidden, *args[1:])))


def restrict_to_tokens(mlp: nn.Module, indices: Tensor, num_tokens: int, hooks: ExitStack) -> None:
    """Until `hooks` closes, run the MLP on these tokens alone, and give zeros for the others."""
    if not len(indices):
        indices = indices.new_zeros(1)  # not every MLP takes an empty input

    def scatter(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
        return output.new_zeros((1, num_tokens, output.shape[2])).index_copy_(1, indices, output)

    hooks.enter_context(mlp.register_forward_pre_hook(lambda _, args: tuple(arg[:, indices] for arg in args)))
    hooks.enter_context(mlp.register_forward_hook(scatter))


def _raise_stage_output(_module: nn.Module, _args: object, output: Tensor | tuple[Tensor, ...]) -> None:
    raise StageOutput(output[0] if isinstance(output, tuple) else output)
