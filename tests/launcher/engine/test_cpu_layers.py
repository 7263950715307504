"""The C kernels for a layer's products and what surrounds them equal plain torch, and lose no accuracy in bfloat16."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from gpuplan.launcher.engine.cpu_kernels import pointwise
from gpuplan.launcher.engine.cpu_kernels.build import has_bfloat16_products
from gpuplan.launcher.engine.cpu_kernels.products import CompiledProduct
from gpuplan.launcher.engine.cpu_kernels.widening import compiled_widen
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.fusion.mlp import ACTIVATIONS
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.packed.matrix import PackedMatrix, as_words, widen
from tests.support.commands import SMOL
from tests.support.engines import Local

needs_instructions = pytest.mark.skipif(not has_bfloat16_products(), reason="needs a CPU with AVX512-BF16")


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed), (torch.float32, torch.bfloat16)[seed % 2]


def assert_rounded_once(ours, exact):
    torch.testing.assert_close(ours.float(), exact, atol=1e-4, rtol=2**-8 if ours.dtype == torch.bfloat16 else 1e-5)


def test_rms_norm(two_threads):
    for rng, dtype in cases(16):
        width, offset = rng.choice([3, 64, 100, 5120]), rng.choice([0.0, 1.0])
        wide, weight = (30 * torch.randn(1, rng.choice([1, 7]), 5, width)).to(dtype), torch.randn(width).to(dtype)
        for inputs in (wide[:, :, 0], wide[:, :, 1:4], wide[:, :, :3].transpose(1, 2), wide[0, :, 0]):
            gate = rng.choice([None, torch.randn(inputs.shape).to(dtype)])
            expected = F.rms_norm(inputs.float(), [width], weight.float() + offset, 0.5)
            expected *= 1 if gate is None else F.silu(gate.float())
            assert_rounded_once(
                pointwise.rms_norm(inputs, gate, weight=weight, eps=0.5, weight_offset=offset), expected
            )


def test_rope(two_threads):
    for rng, dtype in cases(24):
        head_dim, rotary_dim = rng.choice([(12, 12), (64, 64), (64, 16), (128, 96)])
        heads, kv_heads, tokens = rng.choice([1, 4]), rng.choice([1, 3]), rng.choice([1, 60])
        merged = torch.randn(1, tokens, heads + 2 * kv_heads, head_dim).to(dtype).transpose(1, 2)
        query, key, _ = merged.split([heads, kv_heads, kv_heads], dim=1)
        is_shared = rng.random() < 0.3
        angles = torch.randn(2, 1, tokens, rotary_dim // (1 + is_shared)).to(rng.choice([dtype, torch.float32]))
        expected = apply_rotary_pos_emb(query.float(), key.float(), *angles.float().repeat(1, 1, 1, 1 + is_shared))
        for ours, exact in zip(pointwise.rope(query, key, *angles, shared_angles=is_shared), expected, strict=True):
            assert ours.dtype == dtype
            assert_rounded_once(ours, exact)


def test_gated_activation(two_threads):
    for rng, dtype in cases(12):
        spread = rng.choice([3, 300])
        gate, up = (spread * torch.randn(1, rng.choice([1, 9]), 2 * rng.choice([7, 64, 2500]))).to(dtype).chunk(2, -1)
        up = up / spread
        for name, activation in ACTIVATIONS.items():
            assert_rounded_once(pointwise.gated_activation(gate, up, name), activation(gate.float()) * up.float())
    assert pointwise.gated_activation(torch.full((1, 1), torch.nan, dtype=dtype), up[0, :1, :1], "silu").isnan()


def test_widening(two_threads):
    for rng, dtype in cases(24):
        bits, rows, columns = rng.choice([4, 8]), rng.choice([1, 9]), rng.choice([7, 64, 150])
        group_size = rng.choice([16, 48, 128, columns])
        groups = (1, rows, math.ceil(columns / group_size))
        matrix = PackedMatrix(
            encoding="integer",
            bits=bits,
            columns=columns,
            words=as_words(torch.randint(2**bits, (1, rows, columns), dtype=torch.uint8), bits),
            scales=torch.rand(groups).to(rng.choice([torch.float16, torch.float32])),
            group_size=group_size,
            zeros=rng.choice([None, torch.randint(2**bits, groups, dtype=torch.uint8)]),
        )
        assert torch.equal(compiled_widen(matrix, dtype), widen(matrix, dtype))


@needs_instructions
@torch.no_grad()
def test_products_for_every_number_of_tokens(two_threads):
    for num_tokens, (rng, _) in enumerate(cases(115)):
        columns = rng.choice([2, 30, 64, 200])
        sizes = rng.choices([1, 5, 32, 70], k=rng.choice([1, 3]))
        linears = [nn.Linear(columns, rows, rng.random() < 0.5, dtype=torch.bfloat16) for rows in sizes]
        inputs = torch.randn(1, num_tokens, columns + 2).bfloat16()[..., 2:]
        for linear, output in zip(linears, CompiledProduct(linears)(inputs), strict=True):
            bias = None if linear.bias is None else linear.bias.float()
            assert_rounded_once(output, F.linear(inputs.float(), linear.weight.float(), bias))


@needs_instructions
@torch.no_grad()
def test_in_bfloat16_a_real_models_logits_are_no_further_from_float32s_than_transformers_own():
    local = Local(SMOL, dtype="bfloat16")
    text = "The ferry left at dawn, and by noon the island was only a grey line. Nobody on board had slept. " * 2
    tokens = np.array(local.model.tokenizer.encode(text))
    local.rank.allocate(CacheSize(len(tokens), 1, len(tokens)))
    slots, prompt = np.arange(len(tokens)), len(tokens) - 12
    ours = [local.rank.run(ForwardBatch.of([Segment(prompt, slots[:prompt])], tokens[:prompt], all_logits=True))]
    ours += [local.rank.run(ForwardBatch.of([Segment(1, slots[: n + 1])], tokens[n : n + 1])) for n in slots[prompt:]]

    def plain(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)(torch.tensor(tokens)[None]).logits[
            0
        ]

    exact = plain(torch.float32)
    our_error, their_error = (
        (logits.float() - exact).square().mean().sqrt() for logits in (torch.cat(ours), plain(torch.bfloat16))
    )
    print(f"RMS errors: ours {our_error:.3f}, transformers' {their_error:.3f}")  # for `pytest -rP`
    assert our_error <= their_error
