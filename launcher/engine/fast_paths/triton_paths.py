"""The fast paths that need Triton. Each imports its kernels within its trial, so that a failure is only reported."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gpuplan.launcher.engine.attention.base import NewBackend
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.attention_trial import try_attention, try_expanded_prefill
from gpuplan.launcher.engine.fast_paths.compare import EXACT, KERNEL_TOLERANCE
from gpuplan.launcher.engine.fast_paths.model_calls import ModelCalls
from gpuplan.launcher.engine.fast_paths.race import Racer
from gpuplan.launcher.engine.fast_paths.recurrent_trials import try_chunked_scan, try_convolution, try_scan
from gpuplan.launcher.engine.fast_paths.trial_runner import Trial, TrialRunner
from gpuplan.launcher.engine.fast_paths.trials import try_draw, try_replacements
from gpuplan.launcher.engine.fusion.layers import layer_replacements
from gpuplan.launcher.engine.fusion.replacement import Replacement
from gpuplan.launcher.engine.fusion.widening import widen_replacements
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.packed.linear import PackedLinear
from gpuplan.launcher.engine.recurrent.scan import RunScan
from gpuplan.launcher.engine.sampling.draw import Draw
from gpuplan.planner.fast_paths import (
    CHUNKED_SCAN,
    EXPANDED_MLA,
    FP8_PRODUCTS,
    FUSED_CONVOLUTION,
    FUSED_EXPERTS,
    FUSED_LAYERS,
    FUSED_PRODUCTS,
    FUSED_SAMPLING,
    FUSED_SCAN,
    FUSED_WIDENING,
    PAGED,
    PAGED_DECODE,
)


def enable_triton_paths(rank: Rank, calls: ModelCalls, trials: TrialRunner, longest: int) -> set[str]:
    """Turn on each path that passes its trial, and return their names. `longest` is a sequence's planned length."""
    runner = rank.runner
    tolerance = KERNEL_TOLERANCE[runner.dtype]
    by_path: dict[str, Trial] = {
        PAGED: lambda: try_attention(PAGED, _paged_backend, runner, calls.attention),
        PAGED_DECODE: lambda: try_attention(PAGED_DECODE, _paged_decode_backend, runner, calls.attention),
        EXPANDED_MLA: lambda: try_expanded_prefill(runner, calls, longest) if PAGED in in_use else None,
        FUSED_LAYERS: lambda: try_replacements(FUSED_LAYERS, tolerance, partial(_layers, runner, calls)),
        FUSED_EXPERTS: lambda: try_replacements(
            FUSED_EXPERTS, tolerance, partial(_experts, runner, calls, trials.racer)
        ),
        FUSED_CONVOLUTION: lambda: try_convolution(runner, calls.convolutions),
        FUSED_SCAN: lambda: try_scan(FUSED_SCAN, _fused_scan, runner, calls.scans),
        CHUNKED_SCAN: lambda: try_chunked_scan(runner, calls.scans, trials.racer) if FUSED_SCAN in in_use else None,
        FUSED_SAMPLING: lambda: try_draw(_fused_draw, runner) if runner.is_last_stage else None,
    }
    in_use: set[str] = set()
    for path, trial in by_path.items():
        if trials.passes(path, trial):
            in_use.add(path)
    if FUSED_SAMPLING in in_use:
        rank.draw = _fused_draw()
    return in_use


def enable_packed_paths(model: Any, trials: TrialRunner, merges: bool) -> None:
    """Turn on the paths of packed linear layers, which suit `generate` too. For `merges`, see `products.py`."""
    linear = next((module for module in model.modules() if isinstance(module, PackedLinear)), None)
    if linear is None:
        return
    trials.passes(FUSED_WIDENING, lambda: try_replacements(FUSED_WIDENING, EXACT, partial(_widenings, model)))
    for path in (FP8_PRODUCTS, FUSED_PRODUCTS):
        find = partial(_products, model, trials.racer, in_fp8=path == FP8_PRODUCTS, merges=merges)
        trials.passes(path, partial(try_replacements, path, KERNEL_TOLERANCE[linear.dtype], find))


def _widenings(model: Any) -> Iterator[Replacement]:
    from gpuplan.launcher.engine.kernels.packed import fused_widen

    return widen_replacements(model, fused_widen)


def _products(model: Any, racer: Racer, *, in_fp8: bool, merges: bool) -> Iterator[Replacement]:
    from gpuplan.launcher.engine.fusion.products import product_replacements

    return product_replacements(model, racer, in_fp8=in_fp8, merges=merges)


def _layers(runner: ModelRunner, calls: ModelCalls) -> Iterator[Replacement]:
    from gpuplan.launcher.engine.kernels import pointwise

    return layer_replacements(runner, calls, pointwise)


def _experts(runner: ModelRunner, calls: ModelCalls, racer: Racer) -> Iterator[Replacement]:
    if calls.experts:
        from gpuplan.launcher.engine.fusion.experts import expert_replacements

        yield from expert_replacements(calls.experts, runner.device, racer)


def _paged_backend() -> NewBackend:
    from gpuplan.launcher.engine.attention.paged import PagedBackend

    return PagedBackend


def _paged_decode_backend() -> NewBackend:
    from gpuplan.launcher.engine.attention.paged_decode import PagedDecodeBackend

    return PagedDecodeBackend


def _fused_scan() -> RunScan:
    from gpuplan.launcher.engine.kernels import scan

    return scan.fused_scan


def _fused_draw() -> Draw:
    from gpuplan.launcher.engine.kernels.sampling import FUSED_DRAW

    return FUSED_DRAW
