"""Choose a rank's fast paths by its device and dtype. Each must agree with the portable path before it is used."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpuplan.errors import first_line
from gpuplan.launcher.engine.attention.base import AttentionBackend, AttentionParams
from gpuplan.launcher.engine.attention.cpu import CpuBackend
from gpuplan.launcher.engine.attention.flash import FlashBackend
from gpuplan.launcher.engine.attention.sdpa import SdpaBackend
from gpuplan.launcher.engine.config import EngineConfig
from gpuplan.launcher.engine.cpu_linear import can_prepack, prepack_linears
from gpuplan.launcher.engine.cuda_graphs import Capture, DecodeGraphs, cuda_capture
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.hf import lean_kernels
from gpuplan.launcher.engine.kv_cache import LayerCache
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import GRAPHS, IN_PLACE, PACKED, VARLEN, FastPathStatus
from gpuplan.planner.cost.memory import suits_graphs

logger = logging.getLogger(__name__)

# Relative error. Rounding stays far below it, and a wrong mask or a stale input far above.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
TRIAL_SLOTS = 256


def use_lean_kernels(model: Any, config: EngineConfig) -> None:
    """On CUDA, hold transformers to the kernels whose memory the plan counts. This is for `generate` too."""
    if config.placements[0].device.kind != "cuda":
        return
    if not config.shape.stored_quantization:  # packed experts have implementations of their own
        lean_kernels.use_grouped_experts(model)
    if not _has_flash(config):
        lean_kernels.use_ungrouped_sdpa()


def enable_fast_paths(rank: Rank, config: EngineConfig) -> None:
    """Try each fast path that could suit this rank, turn on those that pass, and report on each."""
    runner = rank.runner
    if runner.device.type == "cpu":
        if runner.dtype == torch.float32:
            _prepack_weights(rank, config)
            rank.report(try_attention(IN_PLACE, CpuBackend, runner))
        return
    if _has_flash(config):
        rank.report(try_attention(VARLEN, FlashBackend, runner))
    if (
        config.world_size == 1
        and suits_graphs(config.shape, config.precision)
        and not config.placements[0].offloaded
        and not config.oom_backoff  # a replica that has run out of memory has none to spare for graphs
    ):
        status, rank.graphs = try_graphs(runner, cuda_capture)
        rank.report(status)


def _has_flash(config: EngineConfig) -> bool:
    capabilities = [placement.device.capability or (0, 0) for placement in config.placements]
    return config.precision.dtype != "float32" and min(capabilities) >= (8, 0)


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


def try_attention(name: str, backend: type[AttentionBackend[Any]], runner: ModelRunner) -> FastPathStatus:
    """Compare a backend with SDPA on random numbers of the model's sizes, and make it the runner's if they agree."""
    spec = replace(runner.kv_cache.specs[runner.layers.start], window=None)
    heads = runner.shape.heads * spec.kv_heads // runner.shape.kv_heads
    params = AttentionParams(scale=2 * spec.head_dim**-0.5)
    one, other = np.split(np.random.default_rng(0).permutation(TRIAL_SLOTS), [160])
    steps = [
        (Segment(80, one[:80]),),  # prefill
        (Segment(70, one[:150]), Segment(5, other[:5])),  # its second chunk, beside another prompt
        (Segment(1, one[:151]), Segment(1, other[:6])),  # decode
    ]

    def outputs(backend: type[AttentionBackend[Any]]) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        attention = backend(runner.device, runner.scratch_bytes)
        cache = LayerCache(spec, attention.allocate(spec, TRIAL_SLOTS))
        pieces = []
        for segments in steps:
            num_tokens = sum(segment.num_tokens for segment in segments)
            batch = ForwardBatch(np.zeros(num_tokens, dtype=np.int64), segments, np.zeros(0, dtype=np.int64))
            query, key, value = (
                torch.randn((num_tokens, num_heads, spec.head_dim), generator=generator).to(cache.tensor)
                for num_heads in (heads, spec.kv_heads, spec.kv_heads)
            )
            pieces.append(attention.forward(cache, query, key, value, params, attention.prepare(batch)).flatten(1))
        return torch.cat(pieces)

    status = _compare(name, runner.dtype, lambda: (outputs(backend), outputs(SdpaBackend)))
    if status.used:
        runner.use_attention(backend)
    return status


def try_graphs(runner: ModelRunner, new_capture: Callable[[], Capture]) -> tuple[FastPathStatus, DecodeGraphs | None]:
    """Compare a graph with the eager forward, also on other tokens, lengths and slots than it was captured with."""
    graphs = DecodeGraphs(runner, 4, new_capture)
    rng = random.Random(0)

    def random_batch(segments: list[Segment]) -> ForwardBatch:
        ends = np.cumsum([segment.num_tokens for segment in segments])
        tokens = np.array(rng.choices(range(runner.shape.vocab_size), k=ends[-1]))
        return ForwardBatch(tokens, tuple(segments), ends - 1)

    def run_both() -> tuple[Tensor, Tensor]:
        runner.allocate_kv_cache(TRIAL_SLOTS)
        replayed = []
        eager = []
        for first_slots in ((0, 20, 40), (100, 120, 140)):
            rows = [np.arange(first, first + rng.randint(3, 12)) for first in first_slots]
            runner.forward(random_batch([Segment(len(slots) - 1, slots[:-1]) for slots in rows]))
            decode = random_batch([Segment(1, slots) for slots in rows])
            logits = graphs.run(decode)
            if logits is None:
                raise ValueError("the model's cache is too wide for them")
            replayed.append(logits.clone())
            eager.append(runner.forward(decode))
        return torch.cat(replayed), torch.cat(eager)

    status = _compare(GRAPHS, runner.dtype, run_both)
    graphs.reset(0)
    return status, graphs if status.used else None


def try_prepacking() -> FastPathStatus:
    """Compare each product that `prepack_linears` can choose with the plain one, on a small random layer."""
    inputs = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))

    def run_both() -> tuple[Tensor, Tensor]:
        packed = []
        plain = []
        for may_repack, mostly_decoding in ((False, False), (True, False), (True, True)):
            layer = nn.Linear(64, 48).bfloat16().float().requires_grad_(False)  # as a 16-bit checkpoint's
            plain.append(layer(inputs)[0])
            prepack_linears(layer, [layer], may_repack, mostly_decoding)
            packed.append(layer(inputs)[0])
        return torch.cat(packed), torch.cat(plain)

    return _compare(PACKED, torch.float32, run_both)


@torch.inference_mode()
def _compare(name: str, dtype: torch.dtype, run_both: Callable[[], tuple[Tensor, Tensor]]) -> FastPathStatus:
    """Judge a fast path by its worst row. `run_both` returns its result, then the portable path's."""
    try:
        fast, portable = (tensor.float() for tensor in run_both())
        error = float(((fast - portable).norm(dim=1) / portable.norm(dim=1)).max())
    except Exception as failure:  # an older torch, a kernel that is not built in, a forward with a host sync
        status = FastPathStatus(name, False, f"{type(failure).__name__}: {first_line(failure)}")
    else:
        status = FastPathStatus(name, error <= TOLERANCE[dtype], f"it differs from the portable path by {error:.1e}")
    logger.debug("%s: %s (%s)", name, "on" if status.used else "off", status.detail)
    return status
