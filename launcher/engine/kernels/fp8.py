"""A linear layer's product on FP8 tensor cores. `rounded_to_fp8` says how its inputs are rounded."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuplan.launcher.engine.kernels.packed import UNSPECIALIZED, SplitProduct, Tile, split_columns, store_product
from gpuplan.launcher.engine.kernels.tiles import scale_values
from gpuplan.launcher.engine.packed.linear import FP8_GROUP_SIZE, FP8_MAX, MIN_FP8_SCALE
from gpuplan.launcher.engine.packed.matrix import PackedMatrix

ROUND_TOKENS = 16


@triton.jit(do_not_specialize=["num_tokens"])
def _round_kernel(
    inputs: tl.tensor,
    codes: tl.tensor,  # [tokens, columns], laid out as the weights' are
    scales: tl.tensor,  # [groups, scale_stride]
    num_tokens: tl.tensor,
    columns: tl.tensor,
    scale_stride: tl.tensor,
    LARGEST: tl.constexpr,
    MIN_SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    group = tl.program_id(1)
    is_token = (tokens < num_tokens)[:, None]
    offsets = tokens.to(tl.int64)[:, None] * columns + group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    x = tl.load(inputs + offsets, is_token, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1) * (1 / LARGEST), MIN_SCALE)
    x = tl.div_rn(x, scale[:, None]).reshape(BLOCK_M, GROUP_SIZE // 32, 2, 16)
    tl.store(codes + offsets, x.permute(0, 1, 3, 2).reshape(BLOCK_M, GROUP_SIZE).to(tl.float8e4nv), is_token)
    tl.store(scales + group * scale_stride + tokens, scale)


@triton.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=["scales", "bias"])
def _fp8_product_kernel(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    bias: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    columns: tl.tensor,
    input_scale_stride: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    row_groups: tl.tensor,  # one for each group of the inputs, or 1
    block_rows: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,  # given to the loop itself, so that the scales are pipelined too
) -> None:
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    read_rows = tl.minimum(rows, num_rows - 1)
    input_tiles = inputs + tokens.to(tl.int64)[None, :] * columns + tl.arange(0, BLOCK_K)[:, None]
    weight_tiles = weights + read_rows.to(tl.int64)[:, None] * columns + tl.arange(0, BLOCK_K)[None, :]
    scales += read_rows // block_rows * row_groups
    start, stop = split_columns(columns, BLOCK_K)
    product = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    # Each group's sum is added in float32, since an H100's FP8 accumulator keeps only about 14 bits.
    for group in tl.range(start // BLOCK_K, stop // BLOCK_K, num_stages=STAGES):
        x = tl.load(input_tiles + group * BLOCK_K, (tokens < num_tokens)[None, :], other=0.0)
        x_scales = tl.load(input_scales + group * input_scale_stride + tokens, tokens < input_scale_stride, other=0.0)
        weight_scales = scale_values(tl.load(scales + tl.minimum(group, row_groups - 1)))
        sums = tl.dot(tl.load(weight_tiles + group * BLOCK_K), x)
        product += sums * (weight_scales[:, None] * x_scales[None, :])
    store_product(product, rows, tokens, output, partial_sums, bias, num_tokens, num_rows)


def takes(matrix: PackedMatrix) -> bool:
    """True if no scale of the matrix changes within a group of the inputs."""
    is_aligned = matrix.group_size in (FP8_GROUP_SIZE, matrix.columns) and matrix.columns % FP8_GROUP_SIZE == 0
    return matrix.encoding == "e4m3" and is_aligned


def fp8_product(inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, tile: Tile, splits: int) -> Tensor:
    """A linear layer's result for contiguous inputs of [tokens, columns], which are first rounded to FP8."""
    _, rows, columns = matrix.shape
    num_tokens = len(inputs)
    grid = (math.ceil(num_tokens / ROUND_TOKENS), columns // FP8_GROUP_SIZE)
    scale_stride = grid[0] * ROUND_TOKENS
    codes = matrix.words.new_empty((num_tokens, columns // 2)).view(torch.float8_e4m3fn)
    scales = inputs.new_empty((grid[1], scale_stride), dtype=torch.float32)
    _round_kernel[grid](
        inputs, codes, scales, num_tokens, columns, scale_stride, FP8_MAX, MIN_FP8_SCALE, ROUND_TOKENS, FP8_GROUP_SIZE
    )
    product = SplitProduct(inputs, rows, tile, splits)
    _fp8_product_kernel[product.grid](
        codes,
        scales,
        product.output,
        product.partial_sums,
        bias,
        num_tokens,
        rows,
        columns,
        scale_stride,
        matrix.words.view(torch.float8_e4m3fn),
        matrix.scales,
        matrix.scales.shape[2],
        matrix.block_rows,
        BLOCK_M=tile.tokens,
        BLOCK_N=tile.rows,
        BLOCK_K=FP8_GROUP_SIZE,
        num_warps=tile.warps,
        STAGES=tile.stages,
    )
    return product.result()
