"""Where the kernels run: in Triton's interpreter, as Triton's compiled IR under ttsem, or on a card."""

import importlib.util
import os

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_TTSEM = os.environ.get("TTSEM") == "1" and not INTERPRETED
DEVICE = torch.device("cpu" if INTERPRETED or ON_TTSEM else "cuda")
if INTERPRETED:  # it has no bfloat16
    DTYPES = [torch.float32, torch.float16]
elif ON_TTSEM:
    DTYPES = [torch.bfloat16, torch.bfloat16]
else:  # on a card the kernels are used in 16 bits alone
    DTYPES = [torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

OBSTACLE = None
if importlib.util.find_spec("triton") is None:
    OBSTACLE = "it needs Triton, which comes with a CUDA build of torch"
elif DEVICE.type == "cuda" and not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)):
    OBSTACLE = "it needs TRITON_INTERPRET=1, TTSEM=1, or a GPU of compute capability 8.0"

# The interpreter rounds to FP8 wrongly where the mantissa carries.
HAS_FP8 = not OBSTACLE and not INTERPRETED and (ON_TTSEM or torch.cuda.get_device_capability() >= (8, 9))


def normal(*size, dtype):
    return torch.randn(size).to(DEVICE, dtype)


def assert_close(ours, portable):
    """Each row is within the rounding of our dtype, relative to its norm."""
    assert ours.shape == portable.shape
    error = (ours.float() - portable.float()).norm(dim=-1) / portable.float().norm(dim=-1).clamp(min=1e-30)
    assert error.max() <= TOLERANCE[ours.dtype]
