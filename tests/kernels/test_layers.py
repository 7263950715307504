"""The kernels round the matrix products, and the experts', equal plain torch over a seeded sweep of shapes."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.setting import DEVICE, DTYPES, assert_close, normal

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
    assert_close(mixture(hidden, index, weights, gate_up, down, "silu"), expected)
