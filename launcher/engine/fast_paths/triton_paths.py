"""The fast paths that need Triton. Each imports its kernels within its trial, so that a failure is only reported."""

from collections.abc import Iterator
from typing import Any

import torch

from gpuplan.launcher.engine.attention.base import AttentionBackend
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.attention_trial import try_attention
from gpuplan.launcher.engine.fast_paths.compare import EXACT, KERNEL_TOLERANCE
from gpuplan.launcher.engine.fast_paths.model_calls import ModelCalls
from gpuplan.launcher.engine.fast_paths.trial_runner import Trial, TrialRunner
from gpuplan.launcher.engine.fast_paths.trials import try_draw, try_replacements, try_scan
from gpuplan.launcher.engine.fusion.projections import projection_replacements
from gpuplan.launcher.engine.fusion.replacement import Replacement
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.recurrent.scan import RunScan
from gpuplan.launcher.engine.sampling.draw import Draw
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.planner.fast_paths import FUSED_EXPERTS, FUSED_LAYERS, FUSED_SAMPLING, FUSED_SCAN, FUSED_WIDENING, PAGED


def enable_triton_paths(rank: Rank, calls: ModelCalls, trials: TrialRunner) -> set[str]:
    """Turn on each path that passes its trial, and return their names."""
    runner = rank.runner
    tolerance = KERNEL_TOLERANCE[runner.dtype]
    by_path: dict[str, Trial] = {
        PAGED: lambda: try_attention(PAGED, _paged_backend, runner, calls.attention),
        FUSED_LAYERS: lambda: try_replacements(FUSED_LAYERS, tolerance, lambda: _layer_replacements(runner, calls)),
        FUSED_EXPERTS: lambda: try_replacements(FUSED_EXPERTS, tolerance, lambda: _expert_replacements(runner, calls)),
        FUSED_SCAN: lambda: try_scan(FUSED_SCAN, _fused_scan, runner, calls.scans),
        FUSED_SAMPLING: lambda: try_draw(_fused_draw, runner) if runner.is_last_stage else None,
    }
    in_use = {path for path, trial in by_path.items() if trials.passes(path, trial)}
    if FUSED_SAMPLING in in_use:
        rank.draw = _fused_draw()
    return in_use


def try_fused_widening(model: Any) -> FastPathStatus | None:
    """Widen packed linear layers in one kernel. It needs no tensor cores, so it suits any card, and `generate` too."""

    def replacements() -> Iterator[Replacement]:
        from gpuplan.launcher.engine.fusion.widening import widen_replacements

        return widen_replacements(model)

    return try_replacements(FUSED_WIDENING, EXACT, replacements)


def _layer_replacements(runner: ModelRunner, calls: ModelCalls) -> Iterator[Replacement]:
    from gpuplan.launcher.engine.fusion.mlp import mlp_replacements
    from gpuplan.launcher.engine.fusion.norms import norm_replacements
    from gpuplan.launcher.engine.fusion.rope import rope_replacements

    blocks = [runner.blocks[index] for index in runner.layers]
    yield from norm_replacements(blocks, runner.dtype)
    if not any(call.spec.latent_dim for call in calls.attention):
        yield from rope_replacements(calls.ropes, runner.device)
    yield from mlp_replacements(blocks, torch.empty(0, dtype=runner.dtype, device=runner.device))
    yield from projection_replacements(blocks)


def _expert_replacements(runner: ModelRunner, calls: ModelCalls) -> Iterator[Replacement]:
    if calls.experts:
        from gpuplan.launcher.engine.fusion.experts import expert_replacements

        yield from expert_replacements(calls.experts, runner.device)


def _paged_backend() -> type[AttentionBackend[Any]]:
    from gpuplan.launcher.engine.attention.paged import PagedBackend

    return PagedBackend


def _fused_scan() -> RunScan:
    from gpuplan.launcher.engine.kernels import scan

    return scan.fused_scan


def _fused_draw() -> Draw:
    from gpuplan.launcher.engine.kernels.sampling import FUSED_DRAW

    return FUSED_DRAW
