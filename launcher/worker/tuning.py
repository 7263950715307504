"""Which of the quicker paths a rank tries, by its device, its dtype and its part of the model."""

from typing import Any

import torch

from gpuplan.launcher.engine import fast_paths
from gpuplan.launcher.engine.attention.cpu import CpuAttention, can_quicken, quicken
from gpuplan.launcher.engine.attention.flash import VarlenAttention
from gpuplan.launcher.engine.cuda_graphs import cuda_capture
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.hf import lean_kernels
from gpuplan.launcher.ipc.messages import IN_PLACE, VARLEN, Assignment
from gpuplan.planner.cost.memory import suits_graphs
from gpuplan.planner.plan import Placement


def bound_memory(model: Any, assignment: Assignment) -> None:
    """On CUDA, hold transformers to the kernels whose memory the plan counts."""
    placements = assignment.replica.placements
    if placements[0].device.kind != "cuda":
        return
    if not assignment.shape.stored_quantization:  # packed experts have implementations of their own
        lean_kernels.use_grouped_experts(model)
    if not all(_has_flash(placement, assignment) for placement in placements):
        lean_kernels.use_ungrouped_sdpa()


def tune(rank: Rank, assignment: Assignment, placement: Placement) -> None:
    stage, shape = rank.stage, assignment.shape
    if stage.device.type == "cpu":
        if stage.dtype == torch.float32:
            _pack_weights(rank, assignment)
            rank.report(fast_paths.try_attention(IN_PLACE, CpuAttention, stage))
        return
    if _has_flash(placement, assignment):
        rank.report(fast_paths.try_attention(VARLEN, VarlenAttention, stage))
    # Having run out of memory once, it does without theirs.
    if (
        assignment.ranks == 1
        and suits_graphs(shape, assignment.precision)
        and not placement.offloaded
        and not assignment.oom_backoff
    ):
        verdict, rank.graphs = fast_paths.try_graphs(stage, cuda_capture)
        rank.report(verdict)


def _has_flash(placement: Placement, assignment: Assignment) -> bool:
    return assignment.precision.dtype != "float32" and (placement.device.capability or (0, 0)) >= (8, 0)


def _pack_weights(rank: Rank, assignment: Assignment) -> None:
    if not can_quicken():
        return
    verdict = fast_paths.try_packed_products()
    rank.report(verdict)
    if verdict.used:
        work = assignment.workload
        quicken(
            rank.stage.model,
            rank.stage.modules,
            may_repack=assignment.shape.stored_dtype in ("bfloat16", "float16"),
            mostly_decoding=work.new_tokens > work.prompt_tokens - work.shared_tokens,
        )
