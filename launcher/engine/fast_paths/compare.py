"""Judge a fast path against the portable one."""

import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.ipc.messages import FastPathStatus

logger = logging.getLogger(__name__)

# Relative error. Rounding stays far below it, and a wrong mask or a stale input far above.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


@torch.no_grad()
def compare(name: str, dtype: torch.dtype, run_both: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> FastPathStatus:
    """Judge by the worst row. `run_both` gives pairs of results: the fast path's, and then the portable path's."""
    try:
        errors = [row_errors(fast, portable).max() for fast, portable in run_both()]
        error = float(torch.stack(errors).max()) if errors else 0.0
    except Exception as failure:  # an older torch, no C compiler for Triton, a forward with a host sync
        status = FastPathStatus(name, False, f"{type(failure).__name__}: {first_line(failure)}")
    else:
        status = FastPathStatus(name, error <= TOLERANCE[dtype], f"it differs from the portable path by {error:.1e}")
    logger.debug("%s: %s (%s)", name, "on" if status.used else "off", status.detail)
    return status


def row_errors(fast: Tensor, portable: Tensor) -> Tensor:
    """The relative error along the last dimension."""
    portable = portable.float()
    norms = portable.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return (fast.float() - portable).norm(dim=-1) / norms
