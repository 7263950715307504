"""The products by packed weights, and the experts', equal plain torch over a seeded sweep of shapes and formats."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from gpuplan.launcher.engine.experts import Experts, looped_mixture
from gpuplan.launcher.engine.packed.linear import rounded_to_fp8
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, as_words, widen
from tests.launcher.engine.kernels.setting import DEVICE, DTYPES, HAS_FP8, assert_close, normal

ENCODINGS = [("integer", 4), ("integer", 8), ("e4m3", 8), ("e2m1", 4), ("nf4", 4)]


def any_tile(rng):
    from gpuplan.launcher.engine.kernels.candidates import EXPERTS

    return rng.choice([tile for tiles in EXPERTS.values() for tile in tiles])


def test_experts(case):
    from gpuplan.launcher.engine.kernels.experts import mixture

    rng, dtype = case
    experts, top_k = rng.choice([(1, 1), (4, 2), (6, 3), (20, 2)])
    tokens, hidden_size, width = rng.choice([1, 9, 70]), rng.choice([48, 130]), rng.choice([24, 80])
    hidden = normal(tokens, hidden_size, dtype=dtype)
    gate_up = normal(experts, 2 * width, hidden_size, dtype=dtype) / 8
    down = normal(experts, hidden_size, width, dtype=dtype) / 8
    favour = rng.choice([0, 9]) * torch.randn(experts)  # so that some experts get every token, and some none
    weights, index = (torch.randn(tokens, experts) + favour).softmax(-1).to(DEVICE).topk(top_k)

    gate, up = torch.einsum("th,tkwh->tkw", hidden.float(), gate_up.float()[index]).chunk(2, dim=-1)
    expected = torch.einsum("tkw,tkhw,tk->th", F.silu(gate) * up, down.float()[index], weights)
    layer = Experts(up=(gate_up,), down=down, activate=swiglu)
    assert_close(mixture(hidden, index, weights, layer, any_tile(rng)), expected)


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def random_packed(rng, stack, rows, columns, encodings=ENCODINGS, group_sizes=(16, 32, 24, 128)):
    encoding, bits = rng.choice(encodings)
    group_size, block_rows = rng.choice([*group_sizes, columns]), rng.choice([1, 1, 16])
    blocks = (stack, math.ceil(rows / block_rows), math.ceil(columns / group_size))
    codes = torch.randint(2**bits, (stack, rows, columns), dtype=torch.uint8)
    largest = {"integer": 2 ** (bits - 1), "e4m3": 100, "e2m1": 6, "nf4": 1}[encoding]
    tensors = {"scales": (0.5 + torch.rand(blocks)) / largest / 8}
    if encoding == "e4m3":
        codes[codes % 128 == 127] = 0  # its NaN
    if encoding == "e2m1":
        tensors["scales"] = torch.randint(120, 123, blocks, dtype=torch.uint8)
    if encoding == "integer" and rng.random() < 0.6:
        tensors["zeros"] = torch.randint(2**bits, blocks, dtype=torch.uint8)
    if rng.random() < 0.3:
        tensors["order"] = torch.rand(stack, columns).argsort().int()
    tensors["words"] = as_words(codes, bits)
    tensors = {name: tensor.to(DEVICE) for name, tensor in tensors.items()}
    return PackedMatrix(
        encoding=encoding, bits=bits, columns=columns, group_size=group_size, block_rows=block_rows, **tensors
    )


def test_widening(case):
    from gpuplan.launcher.engine.kernels.packed import fused_widen

    rng, dtype = case
    for _ in range(4):
        matrix = random_packed(rng, 1, rng.choice([5, 32, 70]), rng.choice([33, 64, 200]))
        torch.testing.assert_close(fused_widen(matrix, dtype), widen(matrix, dtype), rtol=0, atol=0)


def test_a_product(case):
    from gpuplan.launcher.engine.kernels.candidates import PRODUCTS
    from gpuplan.launcher.engine.kernels.packed import fused_product

    rng, dtype = case
    for _ in range(3):
        rows, columns = rng.choice([5, 64, 150]), rng.choice([33, 256, 320])
        matrix, bias = random_packed(rng, 1, rows, columns), rng.choice([None, normal(rows, dtype=dtype)])
        inputs = normal(rng.choice([1, 7, 16, 37]), columns, dtype=dtype)
        tile = rng.choice([schedule.tile for schedules in PRODUCTS.values() for schedule in schedules])
        expected = inputs.float() @ widen(matrix, torch.float32).T + (0 if bias is None else bias)
        assert_close(fused_product(inputs, matrix, bias, tile, splits=rng.choice([1, 2, 9])), expected)


@pytest.mark.parametrize("dtype", sorted(set(DTYPES), key=str))
@pytest.mark.parametrize(("encoding", "bits"), ENCODINGS[:-1])
def test_a_product_takes_every_code_at_its_exact_value(encoding, bits, dtype):
    from gpuplan.launcher.engine.kernels.packed import Tile, fused_product

    codes = (torch.arange(256)[:, None] + torch.arange(64)) % 2**bits
    codes[(codes % 128 == 127) & (encoding == "e4m3")] = 0
    words, scales = as_words(codes.byte()[None], bits).to(DEVICE), torch.full((1, 256, 2), 4.0, device=DEVICE)
    matrix = PackedMatrix(encoding=encoding, bits=bits, columns=64, words=words, scales=scales, group_size=32)
    product = fused_product(torch.eye(64, dtype=dtype, device=DEVICE), matrix, None, Tile(64, 64, 64), splits=1)
    assert torch.equal(product.T, widen(matrix, dtype))


def test_in_float16_a_scale_too_small_for_it_loses_nothing_and_large_sums_do_not_overflow():
    from gpuplan.launcher.engine.kernels.packed import Tile, fused_product

    torch.manual_seed(0)
    words = as_words(torch.full((1, 8, 256), 0x7E, dtype=torch.uint8), 8).to(DEVICE)  # 448
    inputs = 1000 * normal(2, 256, dtype=torch.float16).abs()
    for group_size in (128, 256):
        scales = torch.full((1, 8, 256 // group_size), 2e-7, device=DEVICE)
        matrix = PackedMatrix(encoding="e4m3", bits=8, columns=256, words=words, scales=scales, group_size=group_size)
        expected = inputs.float() @ widen(matrix, torch.float32).T
        assert_close(fused_product(inputs, matrix, None, Tile(16, 64, 128), splits=2), expected)


@pytest.mark.skipif(not HAS_FP8, reason="it needs FP8 tensor cores")
def test_an_fp8_product(case):
    from gpuplan.launcher.engine.kernels.candidates import FP8_PRODUCTS
    from gpuplan.launcher.engine.kernels.fp8 import fp8_product

    rng, dtype = case
    rows, columns = rng.choice([5, 64, 150]), rng.choice([128, 384])
    matrix = replace(random_packed(rng, 1, rows, columns, [("e4m3", 8)], [128]), order=None)
    bias = rng.choice([None, normal(rows, dtype=dtype)])
    inputs = normal(rng.choice([2, 16, 37]), columns, dtype=dtype)
    inputs[0, :128] = 0
    inputs[-1, -1] = 3000  # an outlier, as real activations have
    tile = rng.choice([schedule.tile for schedules in FP8_PRODUCTS.values() for schedule in schedules])
    expected = rounded_to_fp8(inputs) @ widen(matrix, torch.float32).T + (0 if bias is None else bias)
    assert_close(fp8_product(inputs, matrix, bias, tile, splits=rng.choice([1, 2])), expected)


def test_experts_that_are_packed_transposed_biased_or_one_ranks_share(case):
    from gpuplan.launcher.engine.kernels.experts import mixture

    rng, dtype = case
    tokens, hidden_size, width = rng.choice([1, 9, 40]), rng.choice([48, 130]), rng.choice([24, 80])

    def stack(rows, columns):
        if rng.random() < 0.25:
            return normal(3, columns, rows, dtype=dtype).mT / 8
        return random_packed(rng, 3, rows, columns)

    layer = Experts(
        up=tuple(stack(rows, hidden_size) for rows in rng.choice([[2 * width], [width, width]])),
        down=stack(hidden_size, width),
        activate=swiglu,
        up_bias=rng.choice([None, normal(3, 2 * width, dtype=dtype)]),
        down_bias=rng.choice([None, normal(3, hidden_size, dtype=dtype)]),
        first=rng.choice([None, 0, 3]),
    )
    weights, index = torch.randn(tokens, 3 if layer.first is None else 6).softmax(-1).to(DEVICE).topk(2)
    inputs = (normal(tokens, hidden_size, dtype=dtype), index, weights)
    assert_close(mixture(*inputs, layer, any_tile(rng)), looped_mixture(*inputs, layer).float())
