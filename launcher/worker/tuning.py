"""Which of the quicker paths a rank tries, by its device, its dtype and its part of the model."""

import torch

from gpuplan.launcher.engine import shortcuts
from gpuplan.launcher.engine.cpu import CpuAttention, quicken
from gpuplan.launcher.engine.graphs import cuda_capture
from gpuplan.launcher.engine.rank import Rank
from gpuplan.launcher.engine.varlen import VarlenAttention
from gpuplan.launcher.messages import IN_PLACE, VARLEN, Assignment
from gpuplan.planner.footprint import suits_graphs
from gpuplan.planner.plan import Placement


def tune(rank: Rank, assignment: Assignment, placement: Placement) -> None:
    stage, shape = rank.stage, assignment.shape
    if stage.device.type == "cpu":
        if stage.dtype == torch.float32:
            widened, work = shape.stored_dtype in ("bfloat16", "float16"), assignment.workload
            quicken(stage.model, stage.modules, widened, work.new_tokens > work.prompt_tokens - work.shared_tokens)
            rank.report(shortcuts.try_attention(IN_PLACE, CpuAttention, stage))
        return
    if stage.dtype != torch.float32 and (placement.device.capability or (0, 0)) >= (8, 0):
        rank.report(shortcuts.try_attention(VARLEN, VarlenAttention, stage))
    # Having run out of memory once, it does without theirs.
    if (
        assignment.ranks == 1
        and suits_graphs(shape, assignment.precision)
        and not placement.offloaded
        and not assignment.halvings
    ):
        verdict, rank.graphs = shortcuts.try_graphs(stage, cuda_capture)
        rank.report(verdict)
