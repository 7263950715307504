"""The warm-up trials of recurrent layers' kernels, against the portable ones. They compare every state too."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.fast_paths.compare import KERNEL_TOLERANCE, Pairs, compare
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.fast_paths.model_calls import ConvolutionCall, Like, ScanCall
from gpuplan.launcher.engine.fast_paths.race import Racer, Run
from gpuplan.launcher.engine.forward_batch import FIRST_STATE, ForwardBatch, Segment
from gpuplan.launcher.engine.fusion.replacement import random
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.recurrent.convolution import convolve
from gpuplan.launcher.engine.recurrent.scan import RunScan, portable_scan
from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.planner.fast_paths import CHUNKED_SCAN, FUSED_CONVOLUTION
from gpuplan.planner.model.hf.recurrent_ops import Convolution, Scan

# A new sequence, a decoding one, one that is shorter than a convolution, and one that goes on for more than a chunk.
SEQUENCES = (Segment(9, np.arange(9)), Segment(1, np.arange(5)), Segment(2, np.arange(6)), Segment(70, np.arange(80)))
RACE_SEQUENCES = (Segment(512, np.arange(512)),) * 2
NUM_STATES = FIRST_STATE + len(SEQUENCES) + 1  # some must not change


def try_scan(
    name: str,
    load_scan: Callable[[], RunScan],
    runner: ModelRunner,
    calls: Collection[ScanCall],
    min_tolerance: float = 0.0,
) -> FastPathStatus | None:
    """Make a scan kernel the runner's, if it agrees with the portable scan. None if the stage has no scans."""
    if not calls:
        return None
    segments = _segments(SEQUENCES, runner.device)

    def run_both() -> Pairs:
        for call in calls:
            op = _random_scan(call, segments.num_tokens, runner.device)
            ours = random(NUM_STATES, *op.state_shape).to(runner.device)
            theirs = ours.clone()
            expected = portable_scan(replace(op, value=op.value.float()), theirs, segments, runner.scratch_bytes)
            yield fenced(load_scan(), op, ours, segments).flatten(1), expected.flatten(1)
            yield ours.flatten(2), theirs.flatten(2)

    status = compare(name, max(min_tolerance, *(KERNEL_TOLERANCE[call.value.dtype] for call in calls)), run_both)
    if status.used:
        runner.scan = load_scan()
    return status


def try_chunked_scan(runner: ModelRunner, calls: Collection[ScanCall], racer: Racer) -> FastPathStatus | None:
    """None unless every scan has one decay for a whole head."""
    if any(call.log_decay.shape[-1] > 1 for call in calls):
        return None

    @cache
    def load_scan() -> RunScan:
        from gpuplan.launcher.engine.kernels import candidates, scan

        call = min(calls, key=repr)

        def prepare() -> Run[scan.Chunk]:
            segments = _segments(RACE_SEQUENCES, runner.device)
            op = _random_scan(call, segments.num_tokens, runner.device)
            states = torch.zeros((NUM_STATES, *op.state_shape), device=runner.device)
            return lambda chunk, _: scan.fused_scan(op, states, segments, chunk).flatten(1)

        return partial(scan.fused_scan, chunk=racer.choose(repr(call), candidates.CHUNKS, prepare))

    return try_scan(CHUNKED_SCAN, load_scan, runner, calls, KERNEL_TOLERANCE[torch.bfloat16])


def try_convolution(runner: ModelRunner, calls: Collection[ConvolutionCall]) -> FastPathStatus | None:
    """Make the fused convolution the runner's. None if the stage has none, or an activation other than SiLU."""
    if not calls or any(call.activation not in (None, "silu", "swish") for call in calls):
        return None
    segments = _segments(SEQUENCES, runner.device)

    def run_both() -> Pairs:
        from gpuplan.launcher.engine.kernels.convolution import fused_convolution

        for call in calls:
            inputs = random(segments.num_tokens, 2, call.inputs.shape[1]).to(runner.device, call.inputs.dtype)
            op = Convolution(
                inputs=inputs[:, 0],  # a slice, as Mamba's projection gives it
                weight=random(*call.weight.shape, seed=1).to(runner.device, call.weight.dtype),
                bias=call.bias and random(*call.bias.shape, seed=2).to(runner.device, call.bias.dtype),
                activation=call.activation,
            )
            ours = random(NUM_STATES, *op.state_shape, seed=3).to(runner.device)
            theirs = ours.clone()
            expected = convolve(replace(op, inputs=op.inputs.float()), theirs, segments)
            yield fenced(fused_convolution, op, ours, segments), expected
            yield ours, theirs

    status = compare(FUSED_CONVOLUTION, max(KERNEL_TOLERANCE[call.inputs.dtype] for call in calls), run_both)
    if status.used:
        from gpuplan.launcher.engine.kernels.convolution import fused_convolution

        runner.convolve = fused_convolution
    return status


def _segments(sequences: Sequence[Segment], device: torch.device) -> StateSegments:
    tokens = np.zeros(sum(sequence.num_tokens for sequence in sequences), dtype=np.int64)
    return StateSegments.of_batch(ForwardBatch.of(list(sequences), tokens), device)


def _random_scan(call: ScanCall, num_tokens: int, device: torch.device) -> Scan:
    def drawn(like: Like, seed: int, shaped: Callable[[Tensor], Tensor]) -> Tensor:
        return shaped(random(num_tokens, *like.shape[1:], seed=seed)).to(device, like.dtype)

    def alike(values: Tensor) -> Tensor:
        """Keys with something in common, so that the delta rule's corrections matter."""
        return F.normalize(values + values[:1], dim=-1) * (3 if call.normalizes else 1)

    return Scan(
        query=drawn(call.query, 1, lambda values: F.normalize(values, dim=-1) * 3),
        key=drawn(call.key, 2, alike),
        value=drawn(call.value, 3, lambda values: values),
        log_decay=drawn(call.log_decay, 4, lambda values: -values.sigmoid() / 8),
        beta=call.beta and drawn(call.beta, 5, torch.sigmoid),
        normalizes=call.normalizes,
        query_scale=0.5,
    )
