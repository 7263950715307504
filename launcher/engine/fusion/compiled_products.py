"""A CPU's bfloat16 linear layers, through the C kernel."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from gpuplan.launcher.engine.cpu_kernels.build import has_bfloat16_products
from gpuplan.launcher.engine.cpu_kernels.products import CompiledProduct
from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fusion.projections import SharedProduct, linear_groups
from gpuplan.launcher.engine.fusion.replacement import Replacement, random
from gpuplan.planner.hardware.host import cpu_model


def suits_this_cpu() -> bool:
    """False with AMX, whose tiles oneDNN uses and this kernel does not."""
    return has_bfloat16_products() and "amx_bf16" not in cpu_model()[1]


def compiled_product_replacements(model: nn.Module) -> Iterator[Replacement]:
    for linears in linear_groups(model, nn.Linear, lambda group: all(map(CompiledProduct.takes, group))):
        if CompiledProduct.takes(linears[0]):
            shared = SharedProduct(CompiledProduct(linears))
            for index, linear in enumerate(linears):
                yield Replacement(linear, "forward", partial(shared.forward, index), _trial, variant=CompiledProduct)


def _trial() -> Pairs:
    """One binary serves every size. These leave each of its blocks part full, with panels of every width."""
    linears = [nn.Linear(90, rows, bias, dtype=torch.bfloat16) for rows, bias in ((75, True), (32, False), (13, True))]
    for num_tokens in (7, 62, 85):
        inputs = random(1, num_tokens, 90).bfloat16()
        for linear, output in zip(linears, fenced(CompiledProduct(linears), inputs), strict=True):
            bias = None if linear.bias is None else linear.bias.float()
            yield output, F.linear(inputs.float(), linear.weight.float(), bias)
