"""These tests need Triton, and either a GPU or `TRITON_INTERPRET=1`, which must be set before Triton is imported."""

import pytest

from tests.kernels.setting import OBSTACLE


@pytest.fixture(autouse=True)
def needs_triton(monkeypatch):
    if OBSTACLE:
        pytest.skip(OBSTACLE)
    from gpuplan.launcher.engine.fusion.replacement import Replacement

    # RoPE is replaced in transformers' own files, where the next test's reference would find it.
    monkeypatch.setattr(Replacement, "apply", lambda self: monkeypatch.setattr(self.owner, self.attribute, self.fused))
