"""These tests need Triton, and a GPU, `TRITON_INTERPRET=1` or `TTSEM=1`. docs/testing.md says what each shows."""

import random

import pytest
import torch

from tests.launcher.engine.kernels import bit_field
from tests.launcher.engine.kernels.setting import DTYPES, INTERPRETED, OBSTACLE, ON_TTSEM


@pytest.fixture(autouse=True)
def needs_triton(monkeypatch):
    if OBSTACLE:
        pytest.skip(OBSTACLE)
    if INTERPRETED:
        bit_field.teach_interpreter(monkeypatch)
    elif ON_TTSEM:
        bit_field.teach_ttsem(monkeypatch)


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


@pytest.fixture(params=range(12))
def case(request):
    """A source of shapes, and a dtype."""
    torch.manual_seed(request.param)
    return random.Random(request.param), DTYPES[request.param % 2]
