"""Cut a model down to one rank's part before its weights are read, and join the parts as it runs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.distributed.communicator import Communicator
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.model.tp_plan import BY_OUTPUT, split_dimension


def part_class(whole: Any, shape: ModelShape, layers: range, tensor: int) -> Any:
    """A subclass that `from_pretrained` builds with this rank's parameters only. It skips all others."""
    if len(layers) == len(shape.layers) and tensor == 1:
        return whole

    def __init__(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        first, last = layers.start == 0, layers.stop == len(shape.layers)
        if not first and not last:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        whole.__init__(model, config, *args, **kwargs)
        if tensor > 1:
            _narrow(model, shape, tensor)
        for name in absent_modules(shape, layers):
            # Emptied rather than removed: the model's forward counts its layers and reads their attributes.
            module = model.get_submodule(name)
            members = (
                *module.named_children(),
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
            for member, _ in members:
                delattr(module, member)
            module.__class__ = _Absent

    # transformers finds a model's conversions and abilities by its class's name and module.
    return type(whole.__name__, (whole,), {"__init__": __init__, "__module__": whole.__module__})


class _Absent(nn.Module):
    """A part of the model that another stage holds."""


def absent_modules(shape: ModelShape, layers: range) -> list[str]:
    first, last = layers.start == 0, layers.stop == len(shape.layers)
    absent = [layer.name for at, layer in enumerate(shape.layers) if at not in layers]
    if not first:
        absent += [name for name in shape.front if not (name == shape.embedding and shape.tied and last)]
    if not last and not (shape.tied and first):
        absent.append(shape.head_name)
    return absent


def _narrow(model: Any, shape: ModelShape, tensor: int) -> None:
    for path, style in shape.splits.items():
        module = model.get_submodule(path)
        for name, parameter in list(module.named_parameters()):
            if (dimension := split_dimension(style, name)) is not None:
                size = [n // tensor if at == dimension else n for at, n in enumerate(parameter.shape)]
                setattr(module, name, nn.Parameter(parameter.new_empty(size)))
        if isinstance(module, nn.Embedding):
            module.padding_idx = None
    if shape.tied and shape.embedding in shape.splits:
        model.get_submodule(shape.head_name).weight = model.get_submodule(shape.embedding).weight


def join_ranks(model: Any, shape: ModelShape, links: Communicator) -> None:
    """Add the sums and gathers that the model's tensor-parallel plan calls for."""
    modules = dict(model.named_modules())
    for path, style in shape.splits.items():
        module = modules.get(path)
        if isinstance(module, nn.Embedding):
            module.forward = partial(_embed, module, module.forward, links)  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear) and style not in BY_OUTPUT:
            module.forward = partial(_sum_products, module, links)  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear) and style != "colwise":
            module.register_forward_hook(lambda _, __, output: links.gather(output) if output.numel() else output)


def _embed(module: nn.Embedding, own_forward: Any, links: Communicator, tokens: Tensor) -> Tensor:
    rows = len(module.weight)
    local = tokens - links.rank % links.tensor * rows
    here = (local >= 0) & (local < rows)
    return links.sum(torch.where(here[..., None], own_forward(local * here), 0))


def _sum_products(module: nn.Linear, links: Communicator, inputs: Tensor) -> Tensor:
    if inputs.shape[-1] != module.weight.shape[1]:  # what came before was gathered
        inputs = inputs.chunk(links.tensor, dim=-1)[links.rank % links.tensor]
    total = links.sum(F.linear(inputs, module.weight))
    return total if module.bias is None else total + module.bias
