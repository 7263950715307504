"""Packed linear layers that multiply by their weights as they lie, in steps for which that is the quicker."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import Pairs
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fast_paths.race import Racer, Run
from gpuplan.launcher.engine.fusion.projections import SharedProduct, joined_bias, linear_groups
from gpuplan.launcher.engine.fusion.replacement import Replacement, random
from gpuplan.launcher.engine.kernels import candidates, fp8
from gpuplan.launcher.engine.kernels.candidates import Schedule
from gpuplan.launcher.engine.kernels.packed import Tile, fused_product
from gpuplan.launcher.engine.packed.linear import PackedLinear, rounded_to_fp8
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widened_pieces
from gpuplan.planner.cost.sizing import MAX_UNWIDENED_TOKENS

WIDENED = None  # in place of a schedule: each layer widens its matrix, for cuBLAS
MAX_SPLITS = 16
MIN_SPLIT_PASSES = 2  # of the kernel's loop
Kernel = Callable[[Tensor, PackedMatrix, Tensor | None, Tile, int], Tensor]


class Product:
    """The product of one layer, or of several whose matrices the loader has merged."""

    def __init__(self, linears: Sequence[PackedLinear], kernel: Kernel) -> None:
        first = linears[0]
        self.linears = linears
        self.kernel = kernel
        self.matrix = first.merged if first.merged and len(linears) > 1 else first.matrix
        self.bias = joined_bias(linears)
        self.schedules: Mapping[int, Schedule | None] = {}  # by the most tokens. The last takes any more, too
        self._sorted_matrix = replace(self.matrix, order=None)  # for inputs that have been put in its order
        self._sizes = [linear.out_features for linear in linears]
        device = self.matrix.words.device
        self._multiprocessors = (
            torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        )

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        """Each layer's output."""
        limits = list(self.schedules)
        num_tokens = inputs.numel() // self.matrix.columns
        schedule = self.schedules[limits[bisect_left(limits, num_tokens, hi=len(limits) - 1)]]
        if schedule is WIDENED:
            return self.widened(inputs)
        output = self.multiply(inputs.reshape(num_tokens, self.matrix.columns), schedule)
        output = output.view(*inputs.shape[:-1], output.shape[-1])
        return output.split_with_sizes(self._sizes, dim=-1) if len(self._sizes) > 1 else (output,)

    def widened(self, inputs: Tensor) -> list[Tensor]:
        return [PackedLinear.forward(linear, inputs) for linear in self.linears]

    def multiply(self, inputs: Tensor, schedule: Schedule, min_splits: int = 1) -> Tensor:
        """All the outputs side by side, for inputs of [tokens, columns]."""
        _, rows, columns = self.matrix.shape
        tile = schedule.tile
        programs = max(1, math.ceil(len(inputs) / tile.tokens)) * math.ceil(rows / tile.rows)
        wanted = int(schedule.waves * self._multiprocessors / programs)
        splits = max(min_splits, min(wanted, MAX_SPLITS, columns // tile.columns // MIN_SPLIT_PASSES))
        if self.linears[0].has_fp8_inputs and self.kernel is fused_product:
            inputs = rounded_to_fp8(inputs).to(inputs.dtype)
        if self.matrix.order is not None:
            inputs = inputs.index_select(1, self.matrix.order[0])
        return self.kernel(inputs.contiguous(), self._sorted_matrix, self.bias, tile, splits)


def product_replacements(model: nn.Module, racer: Racer, *, in_fp8: bool, merges: bool) -> Iterator[Replacement]:
    """Replace the layers that can take FP8 products, or without `in_fp8` all that have not been replaced yet.

    `merges`: the model is known to take an output that is a slice of a wider one.
    """
    alike: dict[Hashable, list[Product]] = defaultdict(list)
    for linears in linear_groups(model, PackedLinear, lambda group: merges and group[0].merged is not None):
        if not in_fp8 or (linears[0].has_fp8_inputs and fp8.takes(linears[0].matrix)):
            product = Product(linears, fp8.fp8_product if in_fp8 else fused_product)
            alike[
                product.matrix.layout, product.bias is None, linears[0].dtype, linears[0].has_fp8_inputs, in_fp8
            ].append(product)
    for variant, products in alike.items():
        schedules = {
            tokens: racer.choose(f"{tokens} tokens by {variant}", choices, partial(_race, products, tokens))
            for tokens, choices in _candidates(in_fp8).items()
        }
        for product in products:
            product.schedules = schedules
            shared = SharedProduct(product)
            for index, linear in enumerate(product.linears):
                yield Replacement(linear, "forward", partial(shared.forward, index), partial(_trial, product), variant)


def _candidates(in_fp8: bool) -> Mapping[int, Sequence[Schedule | None]]:
    """Widening is no rival of FP8 products, and the plan has no room for it in a graph."""
    if in_fp8:
        return candidates.FP8_PRODUCTS
    return {
        tokens: (first, WIDENED, *others) if tokens > MAX_UNWIDENED_TOKENS else (first, *others)
        for tokens, (first, *others) in candidates.PRODUCTS.items()
    }


def _race(products: Sequence[Product], num_tokens: int) -> Run[Schedule | None]:
    first = products[0]
    inputs = first.matrix.words.new_empty((num_tokens, first.matrix.columns), dtype=first.linears[0].dtype).normal_()

    def run(schedule: Schedule | None, turn: int) -> Tensor:
        product = products[turn % len(products)]
        if schedule is WIDENED:
            return product.widened(inputs)[-1]
        return product.multiply(inputs, schedule)[:, -product.linears[-1].out_features :]

    return run


def _trial(product: Product) -> Pairs:
    """Try each tile that was chosen: on more tokens than it holds, and on a few with the columns split."""
    linear = product.linears[0]
    by_tile = {schedule.tile: schedule._replace(waves=0) for schedule in product.schedules.values() if schedule}
    inputs = random(max(tile.tokens for tile in by_tile) + 3, product.matrix.columns)
    inputs = inputs.to(product.matrix.words.device, linear.dtype)
    exact = rounded_to_fp8(inputs) if linear.has_fp8_inputs else inputs.float()
    expected = torch.cat([F.linear(exact, piece) for _, piece in widened_pieces(product.matrix)], dim=1)
    if product.bias is not None:
        expected += product.bias
    for tile, schedule in by_tile.items():
        for num_tokens, splits in ((tile.tokens + 3, 1), (3, 9)):
            yield fenced(product.multiply, inputs[:num_tokens], schedule, splits), expected[:num_tokens]
