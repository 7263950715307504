"""The smaller warm-up trials: random inputs of the model's shapes and dtypes, through a fast path and a reference."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.fast_paths.compare import EXACT, KERNEL_TOLERANCE, Pairs, compare
from gpuplan.launcher.engine.fast_paths.cpu_linear import MANY_ROWS, prepack_linears
from gpuplan.launcher.engine.fast_paths.fence import fenced
from gpuplan.launcher.engine.forward_batch import fill_placeholders, placeholder
from gpuplan.launcher.engine.fusion.replacement import Replacement, random
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.engine.sampling.draw import PORTABLE_DRAW, Draw
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.engine.sampling.sampler import start_sampling
from gpuplan.launcher.engine.transfers import upload
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.launcher.request import Sampling
from gpuplan.planner.fast_paths import FUSED_SAMPLING, OVERLAP, PACKED

SAMPLINGS = (
    Sampling(),
    Sampling(3.0),
    Sampling(4.0),
    Sampling(4.0, top_p=0.3),
    Sampling(4.0, top_p=0.9),
    Sampling(3.0, top_k=5),
    Sampling(4.0, top_p=0.5, top_k=40),
)
DRAW_ROUNDS = 24  # of each of those. A temperature that is 5% off changes about one token in thirty


def try_replacements(name: str, tolerance: float, find: Callable[[], Iterable[Replacement]]) -> FastPathStatus | None:
    """Put fused functions into the model, if every one is right. None if the model has no use for any."""
    replacements = []
    tried: set[Hashable] = set()

    def run_both() -> Pairs:
        for replacement in find():
            replacements.append(replacement)
            if replacement.variant not in tried:
                tried.add(replacement.variant)
                yield from replacement.trial()

    status = compare(name, tolerance, run_both)
    if not status.used:
        return status
    for replacement in replacements:
        replacement.apply()
    return status if replacements else None


def try_draw(load_draw: Callable[[], Draw], runner: ModelRunner) -> FastPathStatus:
    """Compare the tokens of a sampler with the portable one's. They have the same noise, and so must be equal."""

    def run_both() -> Pairs:
        logits = (4 * random(len(SAMPLINGS), runner.shape.vocab_size)).to(runner.device, runner.dtype)
        for position in range(DRAW_ROUNDS):
            yield tokens_agree(logits, position)
        logits[::2, -1] = 100  # in the last block, which is padded
        logits[1::2, 0] = 100  # just beyond the padding of the row before
        yield tokens_agree(logits, 0)
        logits[1, -1] = torch.nan
        logits[2] = -torch.inf
        yield tokens_agree(logits, 0)

    def tokens_agree(logits: Tensor, position: int) -> tuple[Tensor, Tensor]:
        first = position * len(SAMPLINGS)  # each row and round has noise of its own
        metadata = [SamplingMetadata(sampling, (), first + row) for row, sampling in enumerate(SAMPLINGS)]
        is_equal = fenced(load_draw().tokens, logits, metadata) == PORTABLE_DRAW.tokens(logits, metadata)
        return is_equal, torch.ones_like(is_equal)

    return compare(FUSED_SAMPLING, EXACT, run_both)


def try_overlap(runner: ModelRunner) -> FastPathStatus:
    """Compare the tokens that the device puts into the next step with those that reach the host."""

    def run_both() -> Pairs:
        logits = torch.eye(8, device=runner.device).flip(1)
        samples = start_sampling(logits, [SamplingMetadata(Sampling(), (), 0)] * len(logits), runner.scratch_bytes)
        tokens = upload(np.array([placeholder(5), 3, placeholder(0)]), runner.device)
        fill_placeholders(tokens, samples.tokens)
        on_host = [sampled.token for sampled in samples.wait()]
        yield tokens, upload(np.array([on_host[5], 3, on_host[0]]), runner.device)

    return compare(OVERLAP, EXACT, run_both)


def try_prepacking() -> FastPathStatus:
    """Compare each product that `prepack_linears` can choose with the plain one, on a small random layer."""

    def run_both() -> Pairs:
        for may_repack, mostly_decoding in ((False, False), (True, False), (True, True)):
            layer = nn.Linear(64, 48).bfloat16().float().requires_grad_(False)  # as a 16-bit checkpoint's
            batches = [random(1, rows, 64) for rows in (5, MANY_ROWS)]
            plain = list(map(layer, batches))
            prepack_linears(layer, [layer], may_repack, mostly_decoding)
            yield from zip(map(layer, batches), plain, strict=True)

    return compare(PACKED, KERNEL_TOLERANCE[torch.float32], run_both)
