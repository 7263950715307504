"""Turn on a rank's fast paths. Each must pass its trial before it is used."""

from functools import partial
from typing import Any

from gpuplan.launcher.engine.attention.compiled import CompiledBackend
from gpuplan.launcher.engine.attention.cpu import CpuBackend
from gpuplan.launcher.engine.attention.flash import FlashBackend
from gpuplan.launcher.engine.config import EngineConfig
from gpuplan.launcher.engine.cpu_kernels import pointwise, widening
from gpuplan.launcher.engine.cpu_kernels.scan import compiled_scan
from gpuplan.launcher.engine.cuda_graphs import cuda_capture
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.fast_paths.attention_trial import try_attention
from gpuplan.launcher.engine.fast_paths.compare import EXACT, KERNEL_TOLERANCE
from gpuplan.launcher.engine.fast_paths.cpu_linear import can_prepack, prepack_linears
from gpuplan.launcher.engine.fast_paths.graph_trial import GraphTrial
from gpuplan.launcher.engine.fast_paths.model_calls import ModelCalls
from gpuplan.launcher.engine.fast_paths.recurrent_trials import try_scan
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.fast_paths.trials import try_overlap, try_prepacking, try_replacements
from gpuplan.launcher.engine.fast_paths.triton_paths import enable_packed_paths, enable_triton_paths
from gpuplan.launcher.engine.fusion.compiled_products import compiled_product_replacements, suits_this_cpu
from gpuplan.launcher.engine.fusion.layers import layer_replacements
from gpuplan.launcher.engine.fusion.widening import widen_replacements
from gpuplan.launcher.engine.hf import lean_kernels
from gpuplan.planner.fast_paths import (
    COMPILED,
    COMPILED_LAYERS,
    COMPILED_PRODUCTS,
    COMPILED_SCAN,
    COMPILED_WIDENING,
    FUSED_EXPERTS,
    GRAPHS,
    IN_PLACE,
    OVERLAP,
    PACKED,
    PAGED,
    VARLEN,
    has_tensor_cores,
    suits_graphs,
)


def use_lean_kernels(model: Any, config: EngineConfig, trials: TrialRunner) -> None:
    """Turn on what `generate` has too: the packed layers' paths, and on CUDA the kernels that the plan counts on."""
    if config.placements[0].device.kind != "cuda":
        widenings = partial(widen_replacements, model, widening.compiled_widen, widening.takes)
        trials.passes(COMPILED_WIDENING, lambda: try_replacements(COMPILED_WIDENING, EXACT, widenings))
        return
    stored = config.shape.stored_quantization
    if stored is None or stored.loader == "gpuplan":  # transformers' packed experts have implementations of their own
        lean_kernels.use_grouped_experts(model)
    is_on_one_card = len(config.placements) == 1  # Triton launches on the current one
    if is_on_one_card:
        enable_packed_paths(model, trials, merges=config.shape.native_obstacle is None)
    if not all(has_tensor_cores(placement.device, config.precision) for placement in config.placements):
        lean_kernels.use_ungrouped_sdpa()


def enable_fast_paths(rank: Rank, config: EngineConfig, calls: ModelCalls, trials: TrialRunner) -> None:
    """Try each fast path that could suit this rank, and turn on those that pass."""
    if rank.num_stages == 1:
        rank.can_overlap = trials.passes(OVERLAP, lambda: try_overlap(rank.runner))
    if rank.runner.device.type == "cuda":
        _enable_cuda_paths(rank, config, calls, trials)
    else:
        _enable_cpu_paths(rank, config, calls, trials)


def _enable_cuda_paths(rank: Rank, config: EngineConfig, calls: ModelCalls, trials: TrialRunner) -> None:
    runner = rank.runner
    in_use = enable_triton_paths(rank, calls, trials, config.workload.max_sequence_tokens)
    if PAGED not in in_use:
        plain_calls = [call for call in calls.attention if FlashBackend.takes(call.spec) and call.is_fusable]
        trials.passes(VARLEN, lambda: try_attention(VARLEN, lambda: FlashBackend, runner, plain_calls))
    if (
        GRAPHS in trials.allowed
        and config.tensor_parallel == 1
        and suits_graphs(config.precision)
        and (FUSED_EXPERTS in in_use or not config.shape.has_experts)  # transformers' own sync with the host
        and not config.placements[0].offload
    ):
        trial = GraphTrial(runner)
        trials.passes(GRAPHS, lambda: trial.run(cuda_capture))
        rank.graphs = trial.graphs


def _enable_cpu_paths(rank: Rank, config: EngineConfig, calls: ModelCalls, trials: TrialRunner) -> None:
    runner = rank.runner
    trials.passes(COMPILED_SCAN, lambda: try_scan(COMPILED_SCAN, lambda: compiled_scan, runner, calls.scans))
    tolerance = KERNEL_TOLERANCE[runner.dtype]
    layers = partial(layer_replacements, runner, calls, pointwise)
    trials.passes(COMPILED_LAYERS, lambda: try_replacements(COMPILED_LAYERS, tolerance, layers))
    if suits_this_cpu():
        products = partial(compiled_product_replacements, runner.model)
        trials.passes(COMPILED_PRODUCTS, lambda: try_replacements(COMPILED_PRODUCTS, tolerance, products))
    if can_prepack() and trials.passes(PACKED, try_prepacking):
        prepack_linears(
            runner.model,
            runner.blocks,
            may_repack=config.shape.stored_dtype in ("bfloat16", "float16") and not config.placements[0].offload,
            mostly_decoding=config.workload.new_tokens > config.workload.prefill_tokens,
        )
    if not trials.passes(COMPILED, lambda: try_attention(COMPILED, lambda: CompiledBackend, runner, calls.attention)):
        trials.passes(IN_PLACE, lambda: try_attention(IN_PLACE, lambda: CpuBackend, runner, calls.attention))
