"""The C kernel equals the portable attention, and a node that cannot build it does without."""

import random

import numpy as np
import pytest
import torch

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.attention.compiled import CompiledBackend
from gpuplan.launcher.engine.attention.cpu import CpuBackend
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.cpu_kernels.build import kernel_folder, load_library
from gpuplan.launcher.engine.fast_paths.attention_trial import try_attention
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment, StepInputs
from gpuplan.launcher.engine.kv_cache import LayerCache, LayerSpec
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.planner.fast_paths import COMPILED
from tests.support.engines import CPU, Local, requests_for
from tests.support.models import prompts

CAPABILITIES = ["DEFAULT", "AVX2", "AVX512"]


@pytest.fixture(autouse=True)
def no_library_loaded(two_threads):
    load_library.cache_clear()
    yield
    load_library.cache_clear()


def attend(backend, cached, segments, tensors, params):
    """One step. `cached` is [slots, key or value, KV heads, head_dim], and so is the cache that is returned."""
    _, planes, kv_heads, head_dim = cached.shape
    spec = LayerSpec(
        heads=tensors[0].shape[1],
        kv_heads=kv_heads,
        head_dim=head_dim,
        dtype=cached.dtype,
        window=params.window,
        chunked=params.chunked,
        latent_dim=head_dim if planes == 1 else 0,
    )
    to_layout, back = ((2, 0, 1, 3), (1, 2, 0, 3)) if backend is CompiledBackend else ((0, 1, 2, 3),) * 2
    cache = LayerCache(spec, cached.permute(to_layout).clone(memory_format=torch.contiguous_format))
    batch = ForwardBatch.of(segments, np.zeros(len(tensors[0]), dtype=np.int64))
    table = SlotTable(len(segments), 1, CPU)
    attention = backend(CPU, 2**24)
    metadata = attention.prepare(batch, StepInputs(*table.update(batch).unbind()), table)
    return attention.forward(cache, *tensors, params, metadata), cache.tensor.permute(back)


def random_step(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group = rng.choice([(1, 1), (2, 1), (3, 3), (2, 4), (1, 7), (1, 20), (1, 71)])
    heads = kv_heads * group
    head_dim = rng.choice([2, 30, 64, 64, 80, 256])
    window = rng.choice([None, None, 1, 9, 70])
    params = AttentionParams(
        scale=rng.choice([1, 2, 10]) * head_dim**-0.5,
        window=window,
        chunked=bool(window) and seed % 3 == 0,
        softcap=rng.choice([None, None, 1.5, 50.0]),
        slopes=rng.choice([None, None, torch.rand(heads) / 4]),
        sinks=rng.choice([None, None, 2 * torch.randn(heads)]),
    )
    query_lens = [rng.choice([1, 1, 2, 7, 33, 100]) for _ in range(3)]
    seq_lens = [n + rng.choice([0, 1, 31, 32, 200]) for n in query_lens]
    slots = np.split(np.random.default_rng(seed).permutation(sum(seq_lens) + 50), np.cumsum(seq_lens))
    cached = torch.randn(sum(seq_lens) + 50, 2 if seed % 5 else 1, kv_heads, head_dim)
    cached[slots[-1]] = torch.nan  # what an earlier sequence may have left
    tensors = torch.randn(sum(query_lens), heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
    return cached, list(map(Segment, query_lens, slots)), tensors, params


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_width_of_vector_equals_sdpa(capability, monkeypatch):
    if capability not in ("DEFAULT", torch.backends.cpu.get_cpu_capability()) and not torch.cpu._is_avx512_supported():
        pytest.skip(f"needs a CPU with {capability}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    for seed in range(60):
        step = random_step(seed)
        (ours, our_cache), (theirs, their_cache) = attend(CompiledBackend, *step), attend(SdpaBackend, *step)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, msg=lambda text, seed=seed: f"{seed}: {text}")
        torch.testing.assert_close(our_cache, their_cache, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("capability", ["DEFAULT", torch.backends.cpu.get_cpu_capability()])
def test_in_bfloat16_it_rounds_only_its_result(capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    for seed in range(60):
        cached, segments, tensors, params = random_step(seed)
        cached, tensors = cached.bfloat16(), [tensor.bfloat16() for tensor in tensors]
        ours, our_cache = attend(CompiledBackend, cached, segments, tensors, params)
        theirs, their_cache = attend(SdpaBackend, cached.float(), segments, tensors, params)
        torch.testing.assert_close(ours.float(), theirs, atol=1e-4, rtol=2**-8)
        torch.testing.assert_close(our_cache.float(), their_cache, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("key_or_value", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_spoils_its_own_sequence_and_no_other(key_or_value, dtype):
    cached = torch.randn(30, 2, 1, 64).to(dtype)
    cached[0, key_or_value] = torch.nan
    segments = [Segment(1, np.arange(10)), Segment(1, np.arange(10, 20)), Segment(2, np.arange(20, 30))]
    output, _ = attend(CompiledBackend, cached, segments, torch.randn(3, 4, 1, 64).unbind(), AttentionParams(0.25))
    assert output.isnan().flatten(1).any(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize(("compiler", "words"), [("no-such-cc", "no C compiler `no-such-cc`"), ("false", "failed")])
def test_a_node_that_cannot_compile_says_so_and_gives_the_same_tokens(compiler, words, tiny, tmp_path, monkeypatch):
    requests = requests_for(prompts(3), 5)
    expected = Local(tiny("llama")).run(requests)
    monkeypatch.setenv("CC", compiler)
    load_library.cache_clear()
    assert type(Local(tiny("llama")).runner.attention) is CompiledBackend  # built before

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load_library.cache_clear()
    local = Local(tiny("llama"))
    assert type(local.runner.attention) is CpuBackend
    assert local.run(requests) == expected
    assert words in try_attention(COMPILED, lambda: CompiledBackend, local.runner, local.calls.attention).detail
    assert not list(kernel_folder().iterdir())
