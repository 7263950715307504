"""Measure a worker's CUDA context from outside, and hold its whole peak to the plan."""

from dataclasses import dataclass

from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Placement
from gpuplan.units import GIB, size

# A larger fall in free memory is more likely a neighbour that a container hides.
MAX_INFERRED_CONTEXT_BYTES = 2 * GIB


def measure_context(before: Device, after: Device, pid: int, reserved_bytes: int) -> int | None:
    """What a worker holds outside torch's allocator, or None if NVML cannot tell.

    `before` and `after` are its card before it started and now. `reserved_bytes` is what its allocator holds now.
    """
    for process in after.processes:
        if process.pid == pid and process.used_bytes and process.used_bytes > reserved_bytes:
            return process.used_bytes - reserved_bytes
    # A container hides pids, and some drivers report no figure for a process.
    computing = [process for process in after.processes if not process.graphics]
    if before.busy or before.computing or len(computing) > 1:
        return None
    inferred_bytes = before.free_bytes - after.free_bytes - reserved_bytes
    return inferred_bytes if 0 < inferred_bytes < MAX_INFERRED_CONTEXT_BYTES else None


@dataclass(frozen=True)
class MemoryUse:
    """One device's peak in a trial."""

    placement: Placement
    reported_bytes: int  # the worker's own figure; on a GPU, the allocator's peak plus the plan's runtime bytes
    context_bytes: int | None  # measured, with any communication buffers

    @property
    def peak_bytes(self) -> int:
        if self.context_bytes is None:
            return self.reported_bytes
        return self.reported_bytes - self.placement.footprint.runtime_bytes + self.context_bytes

    @property
    def within_budget(self) -> bool:
        return self.peak_bytes <= self.placement.footprint.budget_bytes

    def __str__(self) -> str:
        footprint = self.placement.footprint
        excess = self.peak_bytes / footprint.peak_bytes - 1
        text = f"predicted {size(footprint.peak_bytes)}, measured {size(self.peak_bytes)} ({excess:+.0%})"
        if self.placement.device.kind == "cpu":
            return text
        if self.context_bytes is None:
            return f"{text}, with an assumed context of {size(footprint.runtime_bytes)}: it could not be measured"
        return f"{text}, with a measured context of {size(self.context_bytes)}"
