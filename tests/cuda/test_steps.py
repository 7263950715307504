"""What one step asks of the card, at batch 256 and 1,000 tokens."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.cuda.jobs import FAST_PATHS, MIB
from tests.support import nullcuda
from tests.support.commands import ROOT

pytestmark = pytest.mark.cuda_stand_in
PACKED_PATHS = {"fused widening", "fused products"}


def script(name, card, *arguments):
    command = [sys.executable, "-m", f"tests.cuda.{name}", *map(str, arguments)]
    as_a_worker = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "HF_DEACTIVATE_ASYNC_LOAD": "1"}
    environment = os.environ | nullcuda.environment(card) | as_a_worker
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)  # for `pytest -rP`
    return json.loads(done.stdout)


def assert_each_is_one_replay(decode_steps):
    assert len(decode_steps) == 5
    for step in decode_steps.values():
        assert step["min_replays"] == step["replays"] == step["syncs"] == 1
        assert step["launches"] <= 40
        assert step["uploaded_bytes"] <= 64 * 1024
        assert step["temporary_bytes"] < MIB  # so no logits are copied or sorted


def test_llama_8b_on_an_h100(hollow):
    layers = 32
    report = script("step_counts", "h100", hollow("llama-3.1-8b"), "never")
    assert set(report["fast_paths"]) == FAST_PATHS
    assert_each_is_one_replay(report["decode"])

    graph = report["graph"]
    assert graph["launches"] <= 15 * layers
    assert graph["gemms"] == 4 * layers + 1
    # No cached key is copied: a layer has only these kernels, and one layer's keys alone would take 500 MiB.
    in_every_layer = {name for name, count in Counter(graph["names"]).items() if count >= layers}
    ours = {f"_{name}_kernel" for name in ("rms_norm", "rope", "store", "attention", "gated_activation")}
    assert {name for name in in_every_layer if "cublas" not in name and "CUDAFunctor_add" not in name} == ours
    assert graph["temporary_bytes"] < 100 * MIB

    for step in report["mixed"]:
        assert 10 * layers < step["launches"] <= 20 * layers
        assert step["syncs"] == 1


@pytest.mark.parametrize(
    ("model", "packing", "quantize", "card", "own_paths", "max_launches"),
    [
        ("qwen3-32b", None, "int8", "a100", PACKED_PATHS, 20),
        ("qwen3-32b", "awq", "never", "a6000", PACKED_PATHS, 20),
        ("qwen3-32b", "fp8", "never", "a6000", PACKED_PATHS, 20),
        ("qwen3-32b", "fp8", "never", "h100", {"fused widening", "FP8 products"}, 20),
        ("qwen3-30b-a3b", None, "never", "a100", {"fused experts"}, 25),
        ("gpt-oss-20b", "mxfp4", "never", "a100", {"fused experts"}, 25),
        ("qwen3.5-9b", None, "never", "a100", {"fused convolution", "fused scan", "chunked scan"}, 30),
    ],
)
def test_a_layer_takes_few_launches_and_never_waits_for_the_host(
    model, packing, quantize, card, own_paths, max_launches, hollow
):
    report = script("step_counts", card, hollow(model, 5 if model == "qwen3.5-9b" else 3, packing), quantize)
    assert set(report["fast_paths"]) == FAST_PATHS | own_paths
    assert_each_is_one_replay(report["decode"])
    assert "_widen_kernel" not in report["graph"]["names"]
    assert report["graph"]["temporary_bytes"] < 140 * MIB  # the logits; Qwen3-32B's widest matrix would take 250
    for step in report["mixed"]:
        assert step["syncs"] == 1
        assert 10 < step["layer_launches"] <= max_launches


@pytest.mark.parametrize(
    ("card", "max_shared_kib"),
    [
        ("h100", 227),
        ("t4", 64),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in (("a100", 163), ("3090", 99), ("4090", 99), ("b200", 227), ("5090", 99))
        ),
    ],
)
def test_every_kernel_compiles_with_no_spills(card, max_shared_kib):
    kernels = script("kernel_resources", card)
    unused = {name for name, variants in kernels.items() if not variants}
    assert (len(kernels), len(unused)) == (18, {"t4": 8, "3090": 2, "a100": 2}.get(card, 0))
    for variant in (variant for variants in kernels.values() for variant in variants):
        assert variant["sm"] == nullcuda.CARDS[card].sm
        assert variant["spilled_bytes"] == 0, variant
        assert variant["shared_bytes"] <= 1024 * max_shared_kib, variant
