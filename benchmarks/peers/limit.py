"""The least time that a job could take on this machine, from its arithmetic and its reads of memory."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from gpuplan.job.decoding.answer_format import shared_length
from gpuplan.planner.model.spec import ITEMSIZE, ModelShape


def rates(dtype: str) -> tuple[float, float]:
    """FLOP/s of a large matrix product, and bytes a second of a long read: the best of many tries."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    side = 8192 if device == "cuda" else 1536
    square, long = torch.ones(side, side, dtype=getattr(torch, dtype), device=device), torch.ones(2**27, device=device)

    def min_seconds(work: Callable[[], torch.Tensor]) -> float:
        seconds = []
        for _ in range(40):
            started = time.perf_counter()
            work().flatten()[0].item()
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    seconds = min_seconds(lambda: square @ square)
    if device == "cpu" and dtype == "float32" and torch.backends.mkldnn.is_available():
        onednn = torch.ops.mkldnn  # the default is MKL, which is far from an AMD processor's best
        packed = onednn._reorder_linear_weight(square, side)
        seconds = min(seconds, min_seconds(lambda: onednn._linear_pointwise(square, packed, None, "none", [], "")))
    return 2 * side**3 / seconds, long.nbytes / min_seconds(long.sum)


def distinct_prefix_tokens(prompts: Sequence[tuple[int, ...]]) -> int:
    """The prompt tokens that a perfect prefix cache would compute."""
    return sum(len(prompt) - shared_length([previous, prompt]) for previous, prompt in pairwise([(), *sorted(prompts)]))


def work(
    shape: ModelShape, dtype: str, prompts: Sequence[tuple[int, ...]], answers: Sequence[int], choices: int | None
) -> tuple[float, float]:
    """FLOPs and bytes, with all rows in one batch and each distinct prefix computed once.

    `answers` are lengths in tokens. With fields, a row takes only `choices` steps, whatever its length.
    """
    body = sum(layer.active_parameters for layer in shape.layers)
    head, attending = shape.vocab_size * shape.hidden_size, 2 * len(shape.layers) * shape.heads * shape.head_dim
    flops = cached = 0.0
    previous: tuple[int, ...] = ()
    for prompt, written in sorted(zip(prompts, answers, strict=True)):
        shared = shared_length([previous, prompt])
        previous = prompt
        end, steps = len(prompt) + written - 1, choices or written
        flops += 2 * ((end - shared) * body + attending * (end**2 - shared**2) / 2 + steps * head)
        cached += (steps - 1) * ((len(prompt) + end) / 2 - shared)
    return flops, (choices or max(answers)) * (body + head) * ITEMSIZE[dtype] + cached * shape.kv_bytes_per_token(dtype)
