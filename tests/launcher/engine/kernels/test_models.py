"""With every Triton path on, each family gives transformers' logits. The interpreter runs them in float32."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from gpuplan.launcher.engine.fast_paths import attention_trial
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.fast_paths.triton_paths import enable_packed_paths, enable_triton_paths
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.request import Sampling
from gpuplan.launcher.worker.model_loader import Loader
from gpuplan.planner.fast_paths import (
    FUSED_EXPERTS,
    FUSED_LAYERS,
    FUSED_PRODUCTS,
    FUSED_SAMPLING,
    PAGED,
    PAGED_DECODE,
    TRITON_PATHS,
)
from gpuplan.planner.model.architectures import TESTED_FAMILIES
from tests.launcher.engine.kernels.setting import INTERPRETED
from tests.support.engines import CPU, Local, assert_equals_plain, colocating, requests_for
from tests.support.models import Plain, prompts
from tests.support.packing import save_packed

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="on a card, the GPU check compares whole models")
AMPERE_PATHS = TRITON_PATHS - {PAGED_DECODE}


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter runs a grid's programs one by one, in Python."""
    from gpuplan.launcher.engine.attention import expanding
    from gpuplan.launcher.engine.kernels import attention, candidates, experts

    monkeypatch.setattr(attention, "MIN_PROGRAMS", 1)
    monkeypatch.setattr(attention_trial, "MANY_SEQUENCES", 6)
    monkeypatch.setattr(experts, "SORT_PAIRS", 64)
    monkeypatch.setattr(candidates, "EXPERTS", {16: candidates.EXPERTS[16]})
    monkeypatch.setattr(expanding, "MIN_TOKENS", 8)


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(Loader, "_tensors", colocating(Loader._tensors))


@pytest.fixture
def untried_attention(monkeypatch):
    """Its trial is slow here, and has tests of its own."""
    monkeypatch.setattr(attention_trial, "_compare_steps", lambda *_: [])
    monkeypatch.setattr(attention_trial, "_compare_latent_steps", lambda *_: [])


def fused(local, paths=AMPERE_PATHS - {FUSED_SAMPLING}):
    sent = []
    trials = TrialRunner(CPU, paths, sent.append)
    enable_packed_paths(local.module, trials, merges=True)
    enable_triton_paths(local.rank, local.calls, trials, longest=256)
    return local.rank, {status.name: status for status in sent if isinstance(status, FastPathStatus)}


@pytest.mark.parametrize("family", sorted(TESTED_FAMILIES))
def test_logits_equal_transformers_own(family, tiny, untried_attention):
    model = Plain(tiny(family)).model
    tokens = np.random.default_rng(0).integers(8, 200, 12)
    with torch.no_grad():
        expected = model(torch.from_numpy(tokens)[None]).logits[0, -2:]
    rank, statuses = fused(Local(tiny(family), fast_paths=False))
    assert all(status.used for status in statuses.values()), statuses
    assert (FUSED_EXPERTS in statuses) == rank.runner.shape.has_experts
    assert PAGED in statuses
    rank.allocate(CacheSize(num_slots=12, max_num_seqs=1, max_seq_len=12))
    slots = np.arange(12)[::-1].copy()
    prefill = rank.run(ForwardBatch.of([Segment(11, slots[:11])], tokens[:11]))
    decode = rank.run(ForwardBatch.of([Segment(1, slots)], tokens[11:]))
    torch.testing.assert_close(torch.cat([prefill, decode]), expected, atol=3e-4 * float(expected.std()), rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "norms", "mlps", "linears"),
    [("llama", 2, 1, 5), ("qwen3", 4, 1, 5), ("gemma3_text", 6, 1, 5), ("phi3", 2, 1, 0), ("gpt2", 0, 0, 0)],
)
def test_what_is_fused_in_each_layer(family, norms, mlps, linears, tiny, untried_attention):
    rank, _ = fused(Local(tiny(family), fast_paths=False))
    modules = [module for module in rank.runner.blocks[0].modules() if "forward" in vars(module)]
    found = Counter(kind for module in modules for kind in ("Norm", "MLP", "Linear") if kind in type(module).__name__)
    assert (found["Norm"], found["MLP"], found["Linear"]) == (norms, mlps, linears)


@pytest.mark.parametrize("format", ["awq", "gptq act-order", "gptq 8 bits", "fp8 blocks", "W8A8"])
def test_a_packed_model_answers_as_its_plain_twin_through_the_fused_products(format, tiny, tmp_path):
    packed, plain = save_packed(tiny("qwen2", num_hidden_layers=1), tmp_path, format)
    local = Local(packed, fast_paths=False)
    assert fused(local, {FUSED_PRODUCTS})[1][FUSED_PRODUCTS].used
    for linear in (module for module in local.module.modules() if isinstance(module, PackedLinear)):
        linear.widen = None
    assert_equals_plain(local, Plain(plain), prompts(2, longest=8), new_tokens=2)


def test_a_module_that_only_looks_familiar_is_left_alone(tiny, untried_attention):
    local = Local(tiny("llama"), fast_paths=False)
    block = local.runner.blocks[0]
    for module in (block.input_layernorm, block.mlp):
        usual = type(module)
        module.__class__ = type(usual.__name__, (usual,), {"forward": lambda s, x, f=usual.forward: 1.001 * f(s, x)})
    fused(local)
    assert ["forward" in vars(m) for m in (block.input_layernorm, block.mlp, block.post_attention_layernorm)] == [
        False,
        False,
        True,
    ]


def test_a_job_gives_the_portable_paths_answers(tiny, untried_attention):
    local = Local(tiny("gemma2", num_hidden_layers=2, layer_types=None), fast_paths=False)
    local.rank.can_overlap = True
    requests = requests_for(prompts(4, longest=8), 4)
    requests[::2] = [replace(request, sampling=Sampling(1.0, 0.9, seed=request.id)) for request in requests[::2]]
    expected = local.run(requests)
    _, statuses = fused(local, AMPERE_PATHS)
    assert [status.name for status in statuses.values() if status.used] == [PAGED, FUSED_LAYERS, FUSED_SAMPLING]
    assert local.run(requests, sequences=3, step_tokens=16) == expected


@pytest.mark.parametrize(
    ("file", "function", "name"),
    [
        ("kernels.attention", "store", PAGED),
        ("kernels.pointwise", "rms_norm", FUSED_LAYERS),
        ("fusion.experts", "mixture", FUSED_EXPERTS),
        ("kernels.sampling", "upload", FUSED_SAMPLING),
    ],
)
def test_a_kernel_that_is_wrong_steps_aside(file, function, name, tiny, monkeypatch):
    module = pytest.importorskip(f"gpuplan.launcher.engine.{file}")
    right = getattr(module, function)
    monkeypatch.setattr(module, function, lambda first, *args, **kwargs: right(first + 1, *args, **kwargs))
    local = Local(tiny("qwen3_moe", num_hidden_layers=1), fast_paths=False)
    requests = requests_for(prompts(2, longest=4), 2, sampling=Sampling(1.0, 0.9))
    expected = local.run(requests)
    (failed,) = fused(local, {name})[1].values()
    assert not failed.used
    assert (failed.name, "differs from the portable path" in failed.detail) == (name, True)
    assert local.run(requests) == expected
