"""The fast paths that need Triton. Each imports its kernels within its trial, so that a failure is only reported."""

from collections.abc import Iterator
from typing import Any

import torch

from gpuplan.launcher.engine.attention.base import AttentionBackend
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.trials import try_attention, try_draw, try_replacements
from gpuplan.launcher.engine.fusion.projections import projection_replacements
from gpuplan.launcher.engine.fusion.replacement import Replacement
from gpuplan.launcher.engine.recurrent.scan import RunScan
from gpuplan.launcher.engine.sampling.draw import Draw
from gpuplan.launcher.ipc.messages import FUSED_EXPERTS, FUSED_LAYERS, FUSED_WIDENING, PAGED, FastPathStatus


def enable_triton_paths(rank: Rank, *, samples: bool) -> list[FastPathStatus]:
    """Turn on each path that passes its trial. `samples`: this rank may be the driver.

    If attention fails the rest are not tried: with no C compiler, each would fail with the same message.
    """
    runner = rank.runner
    attention = try_attention(PAGED, _paged_backend, runner)
    if not attention.used:
        return [attention]
    blocks = [runner.blocks[index] for index in runner.layers]
    like = torch.empty(0, dtype=runner.dtype, device=runner.device)

    def layer_replacements() -> Iterator[Replacement]:
        from gpuplan.launcher.engine.fusion.mlp import mlp_replacements
        from gpuplan.launcher.engine.fusion.norms import norm_replacements
        from gpuplan.launcher.engine.fusion.rope import rope_replacements

        spec = next(iter(runner.kv_cache.specs.values()), None)
        yield from norm_replacements(blocks, runner.dtype)
        if spec and not spec.latent_dim:
            yield from rope_replacements(blocks, spec.heads, spec.kv_heads, like.new_empty(spec.head_dim))
        yield from mlp_replacements(blocks, like)
        yield from projection_replacements(blocks)

    def experts() -> Iterator[Replacement]:
        from gpuplan.launcher.engine.fusion.experts import expert_replacements

        return expert_replacements(blocks, like)

    statuses = [
        attention,
        try_replacements(FUSED_LAYERS, runner.dtype, layer_replacements),
        try_replacements(FUSED_EXPERTS, runner.dtype, experts),
    ]
    if samples:
        sampling = try_draw(_fused_draw, runner)
        statuses.append(sampling)
        if sampling.used:
            rank.draw = _fused_draw()
    return [status for status in statuses if status]


def try_fused_widening(model: Any) -> FastPathStatus | None:
    """Widen packed linear layers in one kernel. It needs no tensor cores, so it suits any card, and `generate` too."""

    def replacements() -> Iterator[Replacement]:
        from gpuplan.launcher.engine.fusion.experts import widen_replacements

        return widen_replacements(model)

    return try_replacements(FUSED_WIDENING, model.config.dtype, replacements)


def _paged_backend() -> type[AttentionBackend[Any]]:
    from gpuplan.launcher.engine.attention.paged import PagedBackend

    return PagedBackend


def fused_scan() -> RunScan:
    from gpuplan.launcher.engine.kernels import scan

    return scan.fused_scan


def _fused_draw() -> Draw:
    from gpuplan.launcher.engine.kernels.sampling import FUSED_DRAW

    return FUSED_DRAW
