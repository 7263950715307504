"""The kernels round the matrix products, and the experts', equal plain torch over a seeded sweep of shapes."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from gpuplan.launcher.engine.experts import Experts, looped_mixture
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, widen
from tests.launcher.engine.kernels.setting import DEVICE, DTYPES, assert_close, normal
from tests.support.scans import assert_scan_follows_its_formula

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


@pytest.fixture(params=range(12))
def case(request):
    torch.manual_seed(request.param)
    return random.Random(request.param), DTYPES[request.param % 2]


def test_rms_norm(case):
    from gpuplan.launcher.engine.kernels.pointwise import rms_norm

    rng, dtype = case
    width, offset = rng.choice([12, 128, 576, 5120]), rng.choice([0.0, 1.0])
    wide = 30 * normal(1, rng.choice([1, 7]), 5, width, dtype=dtype)
    weight = normal(width, dtype=dtype)
    for inputs in (wide[:, :, 0], wide[:, :, 1:4], wide[:, :, :3].transpose(1, 2), wide[0, :, 0]):
        expected = F.rms_norm(inputs.float(), [width], weight.float() + offset, 0.5)
        assert_close(rms_norm(inputs, weight, 0.5, offset), expected)


def test_rope(case):
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

    from gpuplan.launcher.engine.kernels.pointwise import rope

    rng, dtype = case
    head_dim, rotary_dim = rng.choice([(12, 12), (64, 64), (64, 16), (96, 96), (128, 96), (256, 256)])
    heads, kv_heads, tokens = rng.choice([1, 4]), rng.choice([1, 3]), rng.choice([1, 6])
    merged = normal(1, tokens, heads + 2 * kv_heads, head_dim, dtype=dtype).transpose(1, 2)
    query, key, _ = merged.split([heads, kv_heads, kv_heads], dim=1)
    inputs = (query, key, *normal(2, 1, tokens, rotary_dim, dtype=rng.choice([dtype, torch.float32])))
    for ours, theirs in zip(rope(*inputs), apply_rotary_pos_emb(*(x.float() for x in inputs)), strict=True):
        assert_close(ours, theirs)


def test_gated_activation(case):
    from gpuplan.launcher.engine.kernels.pointwise import gated_activation

    rng, dtype = case
    gate, up = (3 * normal(1, rng.choice([1, 5]), 2 * rng.choice([7, 1024, 2500]), dtype=dtype)).chunk(2, dim=-1)
    for name, activation in ACTIVATIONS.items():
        assert_close(gated_activation(gate, up, name), activation(gate.float()) * up.float())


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
    assert_close(mixture(hidden, index, weights, layer), expected)


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def random_packed(rng, stack, rows, columns):
    encoding, bits = rng.choice([("integer", 4), ("integer", 8), ("e4m3", 8), ("e2m1", 4), ("nf4", 4)])
    group_size, block_rows = rng.choice([16, 32, 24, 128, columns]), rng.choice([1, 1, 16])
    blocks = (stack, math.ceil(rows / block_rows), math.ceil(columns / group_size))
    codes = torch.randint(256, (stack, rows, math.ceil(columns * bits / 8)), dtype=torch.uint8)
    largest = {"integer": 2 ** (bits - 1), "e4m3": 100, "e2m1": 6, "nf4": 1}[encoding]
    tensors = {"codes": codes, "scales": (0.5 + torch.rand(blocks)) / largest / 8}
    if encoding == "e4m3":
        codes[codes % 128 == 127] = 0  # its NaN
    if encoding == "e2m1":
        tensors["scales"] = torch.randint(120, 123, blocks, dtype=torch.uint8)
    if encoding == "integer" and rng.random() < 0.6:
        tensors["zeros"] = torch.randint(2**bits, blocks, dtype=torch.uint8)
    if rng.random() < 0.3:
        tensors["group_index"] = torch.randint(blocks[-1], (stack, columns), dtype=torch.int32)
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
    assert_close(mixture(*inputs, layer), looped_mixture(*inputs, layer).float())


def test_scan(case):
    from gpuplan.launcher.engine.kernels.scan import fused_scan

    assert_scan_follows_its_formula(fused_scan, case[0], DEVICE)
