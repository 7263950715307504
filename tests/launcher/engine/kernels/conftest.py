"""These tests need Triton, and a GPU, `TRITON_INTERPRET=1` or `TTSEM=1`. docs/testing.md says what each shows."""

import pytest

from tests.launcher.engine.kernels.setting import OBSTACLE, ON_TTSEM


@pytest.fixture(autouse=True)
def needs_triton(monkeypatch):
    if OBSTACLE:
        pytest.skip(OBSTACLE)
    from gpuplan.launcher.engine.fusion.replacement import Replacement

    # RoPE is replaced in transformers' own files, where the next test's reference would find it.
    monkeypatch.setattr(Replacement, "apply", lambda self: monkeypatch.setattr(self.owner, self.attribute, self.fused))


@pytest.fixture(autouse=True)
def on_compiled_ir(needs_triton, request):
    """Under ttsem a stray access, or a race between programs, fails the test too."""
    if not ON_TTSEM:
        yield
        return
    from ttsem.sanitize import session

    races = "off" if request.node.get_closest_marker("values_alone") else "raise"
    with session(cuda_is_cpu=False, races=races):
        yield
