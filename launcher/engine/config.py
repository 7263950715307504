"""The part of a plan by which one process's engine chooses its kernels."""

from dataclasses import dataclass

from gpuplan.planner.model.spec import ModelShape, Precision
from gpuplan.planner.plan import Placement, Workload


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    shape: ModelShape
    precision: Precision
    workload: Workload
    placements: tuple[Placement, ...]  # this process's
    tensor_parallel: int
    fast_paths: frozenset[str]  # that it may try
