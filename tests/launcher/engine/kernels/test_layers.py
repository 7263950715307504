"""The kernels round the matrix products equal plain torch over a seeded sweep of shapes."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from gpuplan.launcher.engine.recurrent.convolution import convolve
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf.recurrent_ops import Convolution, Scan
from tests.launcher.engine.kernels.setting import DEVICE, INTERPRETED, assert_close, normal
from tests.support.scans import assert_scan_follows_its_formula

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def test_rms_norm(case):
    from gpuplan.launcher.engine.kernels.pointwise import rms_norm

    rng, dtype = case
    width, offset = rng.choice([12, 128, 576, 5120]), rng.choice([0.0, 1.0])
    wide = 30 * normal(1, rng.choice([1, 7]), 5, width, dtype=dtype)
    weight = normal(width, dtype=dtype)
    for inputs in (wide[:, :, 0], wide[:, :, 1:4], wide[:, :, :3].transpose(1, 2), wide[0, :, 0]):
        expected = F.rms_norm(inputs.float(), [width], weight.float() + offset, 0.5)
        norm = partial(rms_norm, weight=weight, eps=0.5, weight_offset=offset)
        assert_close(norm(inputs), expected)
    gate = normal(*inputs.shape, dtype=dtype)
    assert_close(norm(inputs, gate), expected * F.silu(gate.float()))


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
    halves = [angles[..., : rotary_dim // 2] for angles in inputs[2:]]
    doubled = [half.repeat(1, 1, 2) for half in halves]
    torch.testing.assert_close(rope(query, key, *halves, shared_angles=True), rope(query, key, *doubled))


def test_gated_activation(case):
    from gpuplan.launcher.engine.kernels.pointwise import gated_activation

    rng, dtype = case
    gate, up = (3 * normal(1, rng.choice([1, 5]), 2 * rng.choice([7, 1024, 2500]), dtype=dtype)).chunk(2, dim=-1)
    for name, activation in ACTIVATIONS.items():
        assert_close(gated_activation(gate, up, name), activation(gate.float()) * up.float())


def test_clamped_swiglu(case):
    from gpuplan.launcher.engine.kernels.pointwise import clamped_swiglu

    rng, dtype = case
    gate_up = 5 * normal(rng.choice([1, 5]), 2 * rng.choice([7, 1024, 2880]), dtype=dtype)
    gate, up = gate_up[:, ::2].float().clamp(max=7), gate_up[:, 1::2].float().clamp(-7, 7)
    assert_close(clamped_swiglu(gate_up, 1.702, 7.0), (up + 1) * gate * (1.702 * gate).sigmoid())


def test_scan(case):
    from gpuplan.launcher.engine.kernels.scan import fused_scan

    assert_scan_follows_its_formula(fused_scan, case[0], DEVICE)


def test_chunked_scan(case):
    from gpuplan.launcher.engine.kernels.candidates import CHUNKS
    from gpuplan.launcher.engine.kernels.scan import fused_scan

    rng, _ = case
    scan = partial(fused_scan, chunk=rng.choice(CHUNKS))
    assert_scan_follows_its_formula(scan, rng, DEVICE, has_one_decay=True, rounding=1 if INTERPRETED else 30)


def test_a_chunk_of_one_repeated_key_that_never_decays_stays_right():
    from gpuplan.launcher.engine.kernels.candidates import CHUNKS
    from gpuplan.launcher.engine.kernels.scan import fused_scan

    torch.manual_seed(0)
    key = normal(1, 1, 32, dtype=torch.float32).repeat(100, 1, 1)
    ones = torch.ones((100, 1), device=DEVICE)
    value = normal(100, 1, 32, dtype=torch.float32)
    op = Scan(query=key, key=key, value=value, log_decay=0 * ones[..., None], beta=ones, normalizes=True)
    rows = np.array([[0, 100, 0, 0]])
    segments = StateSegments(torch.from_numpy(rows).to(DEVICE), 100, rows)
    output = fused_scan(op, torch.zeros((1, 1, 32, 32), device=DEVICE), segments, CHUNKS[0])
    torch.testing.assert_close(output, value, atol=0.05, rtol=0)  # each token replaces all that the key has stored


def test_convolution(case):
    from gpuplan.launcher.engine.kernels.convolution import fused_convolution

    rng, dtype = case
    channels, taps = rng.choice([5, 256, 300]), rng.choice([2, 3, 4, 12])
    counts = np.array([1, 1, 1] if rng.random() < 0.3 else [rng.choice([1, 2, 8, 21]) for _ in range(3)])
    rows = np.column_stack((np.cumsum(counts) - counts, counts, [2, 4, 4], [2, 3, 1]))  # two start from a snapshot
    segments = StateSegments(torch.from_numpy(rows).to(DEVICE), int(counts.sum()), None if counts.max() == 1 else rows)
    op = Convolution(
        inputs=normal(segments.num_tokens, channels + 3, dtype=dtype)[:, 3:],
        weight=normal(channels, taps, dtype=dtype),
        bias=rng.choice([None, normal(channels, dtype=dtype)]),
        activation=rng.choice([None, "silu"]),
    )
    ours = normal(5, taps - 1, channels, dtype=torch.float32)
    theirs = ours.clone()
    assert_close(fused_convolution(op, ours, segments), convolve(op, theirs, segments))
    assert torch.equal(ours, theirs)
