"""Judge a fast path against a reference."""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.engine.faults import is_out_of_memory
from gpuplan.launcher.ipc.messages import FastPathStatus

logger = logging.getLogger(__name__)

# Relative errors. One kernel against float32: in bfloat16 the right ones stay under 0.008, and a scale 5% off is over.
KERNEL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.02}
# A whole model against itself, where rounding adds up from layer to layer.
MODEL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
EXACT = 0.0

Pairs = Iterator[tuple[Tensor, Tensor]]  # each is the fast path's result, and then the reference


@torch.no_grad()
def compare(name: str, tolerance: float, run_both: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> FastPathStatus:
    """Judge by the worst row of all the pairs. Any error fails the path, but running out of memory is raised."""
    try:
        errors = [row_errors(fast, reference).max() for fast, reference in run_both()]
        error = float(torch.stack(errors).max()) if errors else 0.0
    except Exception as failure:  # an older torch, no C compiler for Triton, a forward with a host sync
        if is_out_of_memory(failure):
            raise
        status = FastPathStatus(name, False, f"{type(failure).__name__}: {first_line(failure)}")
    else:
        status = FastPathStatus(name, error <= tolerance, f"it differs from the portable path by {error:.1e}")
    logger.debug("%s: %s (%s)", name, "on" if status.used else "off", status.detail)
    return status


def row_errors(fast: Tensor, reference: Tensor) -> Tensor:
    """The relative error along the last dimension."""
    reference = reference.float()
    norms = reference.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return (fast.float() - reference).norm(dim=-1) / norms
