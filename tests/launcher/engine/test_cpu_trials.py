"""The warm-up trials reject copies of the C kernels with a planted bug."""

import shutil
from pathlib import Path

import pytest

from gpuplan.launcher.engine.cpu_kernels import build, pointwise
from gpuplan.launcher.engine.fast_paths.select import enable_fast_paths, use_lean_kernels
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.fusion.compiled_products import suits_this_cpu
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.worker.engine_factory import engine_config
from gpuplan.planner.fast_paths import COMPILED, COMPILED_LAYERS, COMPILED_PRODUCTS, COMPILED_SCAN, COMPILED_WIDENING
from tests.support.engines import CPU, Local

BUGS = [
    ("attention", "return MIN(all->last - first + 1, KEY_BLOCK);", "return MIN(all->last - first + 1, KEY_BLOCK - 1);"),
    ("attention", "* args->scale;", "* args->scale * 1.05f;"),
    ("attention", "softmax->sum * shrink", "softmax->sum"),
    ("attention", "sums[index] *= shrink[index];", ""),
    ("scan", "token < segment[0] + segment[1];", "token < segment[0] + segment[1] && token < segment[0] + 64;"),
    ("scan", "args->beta[own_head] *", "1.05f * args->beta[own_head] *"),
    ("scan", "(segment[3] * args->heads", "(segment[2] * args->heads"),
    ("pointwise", " + (float)eps)", ")"),
    ("pointwise", "row / inner * outer_stride + row % inner * inner_stride", "row * width"),
    ("pointwise", "normalized *= gates * sigmoid(gates)", "normalized *= gates"),
    ("pointwise", "early = token * angles + d", "early = d"),
    ("pointwise", "- second * load_some(sin", "- 1.05f * second * load_some(sin"),
    ("pointwise", "(head_dim - rotary_dim) * sizeof *x", "head_dim * sizeof *x"),
    ("pointwise", "product = x *", "product = 1.05f * x *"),
    ("pointwise", "up + row * up_stride", "up + row * width"),
    ("pointwise", "floats exponent = x;", "floats exponent = -x;"),
    ("products", "for (int64_t u = 0; u < num_units; u++) {", "for (int64_t u = 0; u < num_units - 1; u++) {"),
    ("products", "if (token < num_tokens) _mm512", "_mm512"),
    ("products", "if (matrix->bias) sums +=", "if (0) sums +="),
    ("products", "matrix->bias && row <", "0 && row <"),
    ("widening", "floats) * scale;", "floats) * scale * 1.001f;"),
    ("widening", "if (shift == 0) run += RUN_WORDS;", ""),
    ("widening", "row < rows;", "row < rows - 1;"),
]
PATHS = {
    "attention": COMPILED,
    "scan": COMPILED_SCAN,
    "pointwise": COMPILED_LAYERS,
    "products": COMPILED_PRODUCTS,
    "widening": COMPILED_WIDENING,
}


@pytest.mark.parametrize(("kernel", "right", "wrong"), [*BUGS, *((kernel, "", "") for kernel in PATHS)])
def test_a_planted_bug_is_rejected_and_the_right_kernel_is_not(
    kernel, right, wrong, tiny, tmp_path, monkeypatch, request
):
    if kernel == "products" and not suits_this_cpu():
        pytest.skip("needs a CPU with AVX512-BF16, and without AMX")
    model = tiny("qwen3_5_text", head_dim=64) if kernel == "attention" else tiny("qwen3_5_text")
    local = Local(
        model,
        fast_paths=False,
        dtype="bfloat16" if kernel == "products" else "float32",
        quantize="int8" if kernel == "widening" else "never",
    )
    if right:
        source = Path(build.__file__).with_name(f"{kernel}.c").read_text()
        assert source.count(right) == 1
        (tmp_path / f"{kernel}.c").write_text(source.replace(right, wrong))
        shutil.copy(build.HEADER, tmp_path)
        monkeypatch.setattr(build, "__file__", str(tmp_path / "build.py"))
        monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-O0"))  # it compiles in a tenth of the time
    for cached in (build.load_library, pointwise._function):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    sent = []
    trials = TrialRunner(CPU, {PATHS[kernel]}, sent.append)
    use_lean_kernels(local.module, engine_config(local.assignment, 0), trials)
    enable_fast_paths(local.rank, engine_config(local.assignment, 0), local.calls, trials)
    (status,) = (message for message in sent if isinstance(message, FastPathStatus))
    assert (status.used, status.detail.startswith(("it differs", "StrayWrite"))) == (not right, True), status.detail
