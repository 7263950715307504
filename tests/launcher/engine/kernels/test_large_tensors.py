"""Kernels at offsets beyond 2^31 elements, where 32-bit arithmetic would wrap round.

Only the end of each tensor is touched. So in the interpreter they take address space, and hardly any memory.
"""

import numpy as np
import pytest
import torch

from gpuplan.launcher.engine.attention.base import AttentionParams
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.experts import Experts, looped_mixture
from gpuplan.launcher.engine.forward_batch import Segment
from gpuplan.launcher.engine.kv_cache import LayerCache, LayerSpec
from tests.launcher.engine.kernels.setting import DEVICE, DTYPES, ON_TTSEM, assert_close, normal
from tests.launcher.engine.kernels.test_attention import attend

pytestmark = pytest.mark.skipif(ON_TTSEM, reason="ttsem would copy each whole tensor")
DTYPE = DTYPES[-1]


def ending_in(tail):
    """A tensor whose last rows are `tail`, and lie beyond 2^31 elements. Returns it, and the first of those rows."""
    first = 2**31 // tail[0].numel() + 1
    try:
        whole = torch.empty((first + len(tail), *tail.shape[1:]), dtype=tail.dtype, device=DEVICE)
    except torch.OutOfMemoryError:
        pytest.skip("it needs 4.1 GiB free")
    whole[first:] = tail
    return whole, first


def test_a_kv_cache(monkeypatch):
    from gpuplan.launcher.engine.attention.paged import PagedBackend
    from gpuplan.launcher.engine.kernels import attention

    monkeypatch.setattr(attention, "MIN_PROGRAMS", 4)
    spec = LayerSpec(heads=8, kv_heads=2, head_dim=128, dtype=DTYPE)
    small = normal(200, 2, 2, 128, dtype=DTYPE)
    large, first = ending_in(small)
    tensors = normal(21, 12, 128, dtype=DTYPE).split([8, 2, 2], dim=1)

    def step(backend, cache, first_slot):
        slots = first_slot + np.arange(200)
        segments = [Segment(20, slots[:50]), Segment(1, slots[50:])]
        return attend(backend, LayerCache(spec, cache), segments, tensors, AttentionParams(0.1))

    assert_close(step(PagedBackend, large, first), step(SdpaBackend, small, 0))
    assert torch.equal(large[first:], small)


def test_a_stack_of_experts():
    from gpuplan.launcher.engine.kernels.experts import mixture
    from gpuplan.launcher.engine.kernels.packed import Tile

    size = 512 if DEVICE.type == "cpu" else 4096  # square, so that one stack serves for both matrices
    small = normal(2, size, size, dtype=DTYPE) / size**0.5
    large, first = ending_in(small)
    inputs = normal(3, size, dtype=DTYPE)
    index = torch.tensor([[0, 1], [1, 0], [0, 1]], device=DEVICE)
    weights = torch.full((3, 2), 0.5, device=DEVICE)

    def experts_of(stack):
        return Experts(up=(stack,), down=stack, activate=torch.tanh)

    expected = looped_mixture(inputs.float(), index, weights, experts_of(small.float()))
    assert_close(mixture(inputs, first + index, weights, experts_of(large), Tile(16, 64, 64)), expected)
