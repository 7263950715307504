"""The warm-up trials reject copies of the C kernels with a planted bug."""

from pathlib import Path

import pytest

from gpuplan.launcher.engine.attention.compiled import CompiledBackend
from gpuplan.launcher.engine.cpu_kernels import build
from gpuplan.launcher.engine.cpu_kernels.scan import compiled_scan
from gpuplan.launcher.engine.fast_paths.attention_trial import try_attention
from gpuplan.launcher.engine.fast_paths.trials import try_scan
from tests.support.engines import Local


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("attention", "; first_key <= last_key;", "; first_key <= last_key && first_key < 1024;"),
        ("attention", "* args->scale;", "* args->scale * 1.05f;"),
        ("attention", "softmax->sum * shrink", "softmax->sum"),
        ("scan", "token < segment[0] + segment[1];", "token < segment[0] + segment[1] && token < segment[0] + 64;"),
        ("scan", "args->beta[own_head] *", "1.05f * args->beta[own_head] *"),
        ("scan", "(segment[3] * args->heads", "(segment[2] * args->heads"),
    ],
)
def test_a_planted_bug_is_rejected(kernel, right, wrong, tiny, tmp_path, monkeypatch, request):
    local = Local(tiny("qwen3_5_text"), fast_paths=False)
    source = Path(build.__file__).with_name(f"{kernel}.c").read_text()
    assert source.count(right) == 1
    (tmp_path / f"{kernel}.c").write_text(source.replace(right, wrong))
    monkeypatch.setattr(build, "__file__", str(tmp_path / "build.py"))
    monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-O0"))  # it compiles in a tenth of the time
    build.load_library.cache_clear()
    request.addfinalizer(build.load_library.cache_clear)
    if kernel == "scan":
        status = try_scan(kernel, lambda: compiled_scan, local.runner, local.calls.scans)
    else:
        status = try_attention(kernel, lambda: CompiledBackend, local.runner, local.calls.attention)
    assert (status.used, status.detail.startswith("it differs")) == (False, True), status.detail
