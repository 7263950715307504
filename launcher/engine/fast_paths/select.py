"""Choose a rank's fast paths by its device and dtype. Each must agree with the portable path before it is used."""

from collections.abc import Callable
from typing import Any

import torch

from gpuplan.launcher.engine.attention.compiled import CompiledBackend
from gpuplan.launcher.engine.attention.cpu import CpuBackend
from gpuplan.launcher.engine.attention.flash import FlashBackend
from gpuplan.launcher.engine.config import EngineConfig
from gpuplan.launcher.engine.cpu_kernels.scan import compiled_scan
from gpuplan.launcher.engine.cuda_graphs import cuda_capture
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.cpu_linear import can_prepack, prepack_linears
from gpuplan.launcher.engine.fast_paths.trials import try_attention, try_graphs, try_overlap, try_prepacking, try_scan
from gpuplan.launcher.engine.fast_paths.triton_paths import enable_triton_paths, fused_scan, try_fused_widening
from gpuplan.launcher.engine.hf import lean_kernels
from gpuplan.launcher.ipc.messages import (
    COMPILED,
    COMPILED_SCAN,
    FUSED_EXPERTS,
    FUSED_SCAN,
    IN_PLACE,
    VARLEN,
    FastPathStatus,
)
from gpuplan.planner.cost.memory import has_triton_paths, suits_graphs


def use_lean_kernels(model: Any, config: EngineConfig, report: Callable[[FastPathStatus], None]) -> None:
    """On CUDA, hold transformers to the kernels whose memory the plan counts. This is for `generate` too."""
    if config.placements[0].device.kind != "cuda":
        return
    stored = config.shape.stored_quantization
    if stored is None or stored.loader == "gpuplan":  # transformers' packed experts have implementations of their own
        lean_kernels.use_grouped_experts(model)
    is_on_one_card = len(config.placements) == 1  # Triton launches on the current one
    if stored and stored.loader == "gpuplan" and is_on_one_card and (status := try_fused_widening(model)):
        report(status)
    if not _has_flash(config):
        lean_kernels.use_ungrouped_sdpa()


def enable_fast_paths(rank: Rank, config: EngineConfig) -> None:
    """Try each fast path that could suit this rank, turn on those that pass, and report on each."""
    runner = rank.runner
    if rank.num_stages == 1:
        overlap = try_overlap(runner)
        rank.can_overlap = overlap.used
        rank.report(overlap)
    is_cuda = runner.device.type == "cuda"
    # A scan is in float32 whatever the model's dtype, and needs no tensor cores.
    scan = (
        try_scan(FUSED_SCAN, fused_scan, runner) if is_cuda else try_scan(COMPILED_SCAN, lambda: compiled_scan, runner)
    )
    if scan:
        rank.report(scan)
    if is_cuda:
        _enable_cuda_paths(rank, config)
    elif runner.dtype == torch.float32:
        _prepack_weights(rank, config)
        compiled = try_attention(COMPILED, lambda: CompiledBackend, runner)
        rank.report(compiled)
        if not compiled.used:
            rank.report(try_attention(IN_PLACE, lambda: CpuBackend, runner))


def _enable_cuda_paths(rank: Rank, config: EngineConfig) -> None:
    runner = rank.runner
    statuses = []
    if _has_flash(config):
        statuses.append(try_attention(VARLEN, lambda: FlashBackend, runner))  # for a node with no C compiler
        statuses += enable_triton_paths(rank, samples=runner.is_last_stage)
    for status in statuses:
        rank.report(status)
    has_fused_experts = any(status.used and status.name == FUSED_EXPERTS for status in statuses)
    if (
        config.tensor_parallel == 1
        and suits_graphs(config.precision)
        and (has_fused_experts or not config.shape.has_experts)  # transformers' own sync with the host
        and not config.placements[0].offloaded
        and not config.oom_backoff  # a replica that has run out of memory has none to spare for graphs
    ):
        status, rank.graphs = try_graphs(runner, cuda_capture)
        rank.report(status)


def _has_flash(config: EngineConfig) -> bool:
    return all(has_triton_paths(placement.device, config.precision) for placement in config.placements)


def _prepack_weights(rank: Rank, config: EngineConfig) -> None:
    if not can_prepack():
        return
    status = try_prepacking()
    rank.report(status)
    if status.used:
        workload = config.workload
        prepack_linears(
            rank.runner.model,
            rank.runner.blocks,
            may_repack=config.shape.stored_dtype in ("bfloat16", "float16"),
            mostly_decoding=workload.new_tokens > workload.prefill_tokens,
        )
