"""Patches that let a transformers model's own forward run a packed batch, and one pipeline stage of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.hf import attention_interface, llama4
from gpuplan.planner.model.hf import recurrent_ops
from gpuplan.planner.model.hf.attention_arguments import is_latent_attention
from gpuplan.planner.model.spec import ModelShape


class StageOutput(Exception):
    """Leaves the model's forward after a stage's last layer."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def use_engine_attention(model: Any, blocks: Sequence[nn.Module], layers: range, device: torch.device) -> None:
    """Make these layers' attention call `attention_interface.attend`, and intercept their recurrent functions."""
    if model.config.model_type == "bloom":
        from gpuplan.launcher.engine.hf import bloom

        bloom.use_engine_attention(model, layers, device)
    for module in [module for index in layers for module in blocks[index].modules()]:
        if is_latent_attention(module):
            vars(module).update(expand_kv=attention_interface.LatentAttention(module, model.config.dtype, device))
    if model.config.get_text_config().model_type == "llama4_text":
        llama4.scale_queries_by_position(model, blocks[layers.start : layers.stop])
    recurrent_ops.intercept(model)
    model.set_attn_implementation(attention_interface.NAME)


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give a module another forward, inside any wrapper with which accelerate places or offloads it."""
    setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", forward)


def skip_padding_check(model: Any) -> None:
    """Turn off the warning about padding. It reads the tokens on the host, which rules out a CUDA graph."""
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None


def restrict_to_stage(model: Any, shape: ModelShape, layers: range, device: torch.device) -> None:
    """Make the modules before `layers` do nothing, and raise `StageOutput` before any that come after."""
    if layers.start and not shape.layers_read_embeddings:
        embedding = model.get_submodule(shape.embedding)
        like = torch.empty(0, dtype=model.config.dtype, device=device)
        embedding.forward = lambda tokens: like.new_zeros((*tokens.shape, shape.hidden_size))
        if not hasattr(embedding, "weight"):  # some models read its device
            embedding.weight = like
    for layer in shape.layers[: layers.start]:
        model.get_submodule(layer.name).forward = partial(_pass_on, shape.layer_results)
    if layers.stop < len(shape.layers):
        model.get_submodule(shape.layers[layers.stop - 1].name).register_forward_hook(_raise_stage_output)


def _pass_on(num_results: int, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor | tuple[Tensor | None, ...]:
    return (hidden_states, *[None] * (num_results - 1)) if num_results else hidden_states


def change_input(block: nn.Module, change: Callable[[Tensor], Tensor], hooks: ExitStack) -> None:
    """Until `hooks` closes, the hidden states that the model passes to the block go through `change`."""

    def changed(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return (), kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    hooks.enter_context(block.register_forward_pre_hook(changed, with_kwargs=True))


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
