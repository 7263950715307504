"""The paged kernel equals the portable attention, over a seeded sweep of shapes."""

import random

import numpy as np
import pytest
import torch

from gpuplan.launcher.engine.attention.base import AttentionParams, Expansion
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment, StepInputs
from gpuplan.launcher.engine.kv_cache import LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable
from tests.launcher.engine.kernels.setting import DEVICE, DTYPES, assert_close, normal


def attend(backend, cache, segments, tensors, params, graph=False):
    batch = ForwardBatch.of(segments, np.zeros(len(tensors[0]), dtype=np.int64))
    table = SlotTable(len(segments), 1, DEVICE)
    inputs = StepInputs(*table.update(batch).unbind())
    attention = backend(DEVICE, 2**24)
    metadata = attention.prepare_graph(inputs, table, 0) if graph else attention.prepare(batch, inputs, table)
    return attention.forward(cache, *tensors, params, metadata)


@pytest.mark.parametrize("seed", range(44))
def test_a_step_equals_sdpa_in_float32(seed, monkeypatch):
    """The last seeds are for a card without tensor cores."""
    from gpuplan.launcher.engine.attention.paged import PagedBackend
    from gpuplan.launcher.engine.attention.paged_decode import PagedDecodeBackend
    from gpuplan.launcher.engine.kernels import attention as kernels

    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = DTYPES[seed % 2]
    kv_heads, group = rng.choice([(1, 1), (2, 1), (2, 3), (2, 4), (1, 7), (1, 20)])
    heads = kv_heads * group
    head_dim = rng.choice([12, 64, 80, 128, 256, 512])
    latent_dim = head_dim - 8 if seed % 5 == 0 and kv_heads == 1 else 0
    window = rng.choice([None, None, 1, 9, 70])
    params = AttentionParams(
        scale=rng.uniform(1, 2) * head_dim**-0.5,
        window=window,
        chunked=bool(window) and seed % 3 == 0,
        softcap=rng.choice([None, None, 1.5]),
        slopes=rng.choice([None, None, torch.rand(heads, device=DEVICE) / 4]),
        sinks=rng.choice([None, None, 2 * normal(heads, dtype=torch.float32)]),
    )
    monkeypatch.setattr(kernels, "MIN_PROGRAMS", rng.choice([1, 8, 24]))  # no split, and some with no keys

    decode_only = seed % 4 == 3
    query_lens = [1, 1, 1] if decode_only else [rng.choice([1, 1, 2, 33, 140]) for _ in range(3)]
    seq_lens = [n + rng.choice([0, 1, 63, 64, 200]) for n in query_lens]
    slots = np.split(np.random.default_rng(seed).permutation(sum(seq_lens) + 50), np.cumsum(seq_lens))
    segments = list(map(Segment, query_lens, slots))
    cached = normal(sum(seq_lens) + 50, 1 if latent_dim else 2, kv_heads, head_dim, dtype=dtype)
    cached[slots[-1]] = torch.nan  # what an earlier sequence may have left
    merged = normal(sum(query_lens), heads + 2 * kv_heads, head_dim, dtype=dtype)
    tensors = merged.split([heads, kv_heads, kv_heads], dim=1)
    is_fp8 = seed % 7 == 4
    if is_fp8:
        tensors[2][0, 0, :2] = tensors[2].new_tensor([-1000, 2**-9])  # beyond its range, and its least

    def cache_in(dtype):
        spec = LayerSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            window=window,
            chunked=params.chunked,
            latent_dim=latent_dim,
            is_fp8=is_fp8,
        )
        return LayerCache(spec, spec.to_cache(cached.to(dtype, copy=True)))

    ours, theirs = cache_in(dtype), cache_in(torch.float32)
    output = attend(
        PagedBackend if seed < 32 else PagedDecodeBackend, ours, segments, tensors, params, graph=decode_only
    )
    assert_close(output, attend(SdpaBackend, theirs, segments, tensors, params)[..., : latent_dim or None])
    stored = (cache.spec.from_cache(cache.tensor).float() for cache in (ours, theirs))
    torch.testing.assert_close(*stored, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_nan_spoils_its_own_sequence_and_no_other(is_fp8):
    from gpuplan.launcher.engine.attention.paged import PagedBackend

    dtype = DTYPES[0]
    spec = LayerSpec(heads=4, kv_heads=1, head_dim=16, dtype=dtype, is_fp8=is_fp8)
    cached = normal(30, 2, 1, 16, dtype=dtype)
    cached[0, 0] = torch.nan
    cache = LayerCache(spec, spec.to_cache(cached))
    segments = [Segment(1, np.arange(10)), Segment(1, np.arange(10, 20)), Segment(2, np.arange(20, 30))]
    output = attend(PagedBackend, cache, segments, normal(3, 4, 1, 16, dtype=dtype).unbind(), AttentionParams(0.25))
    assert output.isnan().flatten(1).any(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("seed", range(6))
def test_mla_on_expanded_keys_equals_mla_on_the_latents(seed):
    from gpuplan.launcher.engine.attention.expanding import ExpandingBackend, Sizes

    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = DTYPES[seed % 2]
    plain_dim, value_dim = rng.choice([(24, 32), (32, 32), (16, 12)])
    query_lens = [rng.choice([1, 5, 64, 90]) for _ in range(3)] + [70]
    seq_lens = [n + rng.choice([0, 30, 200]) for n in query_lens[:-1]] + [75]
    slots = np.split(np.random.default_rng(seed).permutation(sum(seq_lens)), np.cumsum(seq_lens))
    batch = ForwardBatch.of(list(map(Segment, query_lens, slots)), np.zeros(sum(query_lens), dtype=np.int64))
    table = SlotTable(4, 1, DEVICE)
    inputs = StepInputs(*table.update(batch).unbind())
    tensors = [normal(*size, dtype=dtype) for size in ((sum(query_lens), 4, plain_dim + 8), (sum(query_lens), 1, 48))]
    cached, matrix = normal(sum(seq_lens), 1, 1, 48, dtype=dtype), normal(40, 4, plain_dim + value_dim, dtype=dtype) / 6

    def step(backend, dtype):
        spec = LayerSpec(heads=4, kv_heads=1, head_dim=48, dtype=dtype, latent_dim=40)
        params = AttentionParams(0.2, expansion=Expansion(matrix.to(dtype), plain_dim))
        cache, metadata = LayerCache(spec, cached.to(dtype, copy=True)), backend.prepare(batch, inputs, table)
        return backend.forward_latent(cache, *(tensor.to(dtype) for tensor in tensors), params, metadata)

    sizes = Sizes(heads=rng.choice([1, 2, 4]), keys=rng.choice([130, 2000]), value_dim=value_dim)
    assert_close(step(ExpandingBackend(sizes, DEVICE, 2**24), dtype), step(SdpaBackend(DEVICE, 2**24), torch.float32))
