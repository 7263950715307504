"""Cut a model down to one rank's part before its weights are read, and join the parts as it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.distributed.communicator import Communicator
from gpuplan.launcher.engine.experts import use_looped_experts
from gpuplan.planner.model.hf.tp_plan import BY_EXPERT, BY_OUTPUT, split_dimension
from gpuplan.planner.model.spec import ModelShape


def shard_class(
    whole: Any, shape: ModelShape, layers: range, tensor_parallel: int, adjust: Callable[[Any], None] | None
) -> Any:
    """A subclass that `from_pretrained` builds with this rank's parameters only. It skips all others.

    `adjust` gets the model when it has been built.
    """
    if len(layers) == len(shape.layers) and tensor_parallel == 1 and adjust is None:
        return whole

    def __init__(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        first = layers.start == 0
        last = layers.stop == len(shape.layers)
        if not (first or last) or not (shape.tied or shape.encoder_decoder):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        whole.__init__(model, config, *args, **kwargs)
        if tensor_parallel > 1:
            _narrow(model, shape, tensor_parallel)
        for name in absent_modules(shape, layers):
            _empty(model.get_submodule(name))
        if adjust:
            adjust(model)

    # transformers finds a model's conversions and abilities by its class's name and module.
    return type(whole.__name__, (whole,), {"__init__": __init__, "__module__": whole.__module__})


class _Absent(nn.Module):
    """A part of the model that another stage holds."""


def _empty(module: nn.Module) -> None:
    """Take out all that a module would load. It is not removed: the model counts its layers and reads their attributes.

    Buffers that are computed and not loaded stay too, since the model may fill them for all of its layers at once.
    """
    loaded = module.state_dict(keep_vars=True)
    for name, child in list(module.named_children()):
        if any(f"{name}.{buffer}" not in loaded for buffer, _ in child.named_buffers()):
            _empty(child)
        else:
            delattr(module, name)
    for name in loaded:
        if "." not in name:
            delattr(module, name)
    module.__class__ = _Absent


def absent_modules(shape: ModelShape, layers: range) -> list[str]:
    """The names of the modules that only other stages need."""
    first = layers.start == 0
    last = layers.stop == len(shape.layers)
    absent = [layer.name for i, layer in enumerate(shape.layers) if i not in layers]
    if not first:
        needs_embedding = shape.layers_read_embeddings or (shape.tied and last)
        absent += [name for name in shape.front if not (name == shape.embedding and needs_embedding)]
    if not last and not (shape.tied and first):
        absent.append(shape.head_name)
    return absent


def _narrow(model: Any, shape: ModelShape, tensor_parallel: int) -> None:
    """Shrink each split parameter to one rank's share."""
    for path, style in shape.splits.items():
        module = model.get_submodule(path)
        for name, parameter in list(module.named_parameters()):
            dimension = split_dimension(style, name)
            if dimension is not None:
                size = [n // tensor_parallel if i == dimension else n for i, n in enumerate(parameter.shape)]
                setattr(module, name, nn.Parameter(parameter.new_empty(size)))
        if isinstance(module, nn.Embedding):
            module.padding_idx = None
    if shape.tied and shape.embedding in shape.splits:
        model.get_submodule(shape.head_name).weight = model.get_submodule(shape.embedding).weight


def add_collectives(model: Any, shape: ModelShape, communicator: Communicator) -> None:
    """Add the all-reduces and all-gathers that the model's tensor-parallel plan calls for."""
    modules = dict(model.named_modules())
    for path, style in shape.splits.items():
        module = modules.get(path)
        if module is not None and style == BY_EXPERT:
            rank = communicator.rank % communicator.tensor_parallel
            vars(module).update(first_expert=rank * len(module.down_proj))
            use_looped_experts(model, path)
            module.register_forward_hook(lambda _, __, output: communicator.all_reduce(output))
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_vocab_parallel_embedding, module, module.forward, communicator)  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear) and style not in BY_OUTPUT:
            module.forward = partial(_row_parallel_linear, module, communicator)  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear) and style != "colwise":
            module.register_forward_hook(
                lambda _, __, output: communicator.all_gather(output) if output.numel() else output
            )


def _vocab_parallel_embedding(
    module: nn.Embedding, own_forward: Any, communicator: Communicator, tokens: Tensor
) -> Tensor:
    rows = len(module.weight)
    local = tokens - communicator.rank % communicator.tensor_parallel * rows
    is_local = (local >= 0) & (local < rows)
    return communicator.all_reduce(torch.where(is_local[..., None], own_forward(torch.where(is_local, local, 0)), 0))


def _row_parallel_linear(module: nn.Linear, communicator: Communicator, inputs: Tensor) -> Tensor:
    if inputs.shape[-1] != module.weight.shape[1]:  # what came before was gathered
        inputs = inputs.chunk(communicator.tensor_parallel, dim=-1)[communicator.rank % communicator.tensor_parallel]
    total = communicator.all_reduce(F.linear(inputs, module.weight))
    return total if module.bias is None else total + module.bias
