"""The quicker paths that only some devices can take. Each must agree with the portable one before it is used."""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from gpuplan.errors import first_line
from gpuplan.launcher.engine.attention.cpu import quicken
from gpuplan.launcher.engine.attention.sdpa import AttentionParams, StepAttention
from gpuplan.launcher.engine.cuda_graphs import Capture, DecodeGraphs
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.launcher.ipc.messages import GRAPHS, PACKED, FastPathStatus

# Of the difference to the result. Rounding stays far below it, and a wrong mask or a stale input far above.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
TRIAL_SLOTS = 256


def try_attention(name: str, kind: type[StepAttention], stage: ModelRunner) -> FastPathStatus:
    """On random numbers of the model's sizes: a prompt, then the rest of it beside another, then a token of each."""
    shape, generator = stage.shape, torch.Generator().manual_seed(0)
    heads = shape.heads * stage.kv_heads // shape.kv_heads
    one, other = np.split(np.random.default_rng(0).permutation(TRIAL_SLOTS), [160])

    def outputs(attention: type[StepAttention]) -> Tensor:
        generator.manual_seed(0)
        pool = torch.zeros((TRIAL_SLOTS, 2, stage.kv_heads, shape.head_dim), dtype=stage.dtype, device=stage.device)
        pieces = []
        for rows in ([(80, one[:80])], [(70, one[:150]), (5, other[:5])], [(1, one[:151]), (1, other[:6])]):
            n = sum(count for count, _ in rows)
            step = ForwardBatch(
                np.zeros(n, dtype=np.int64), tuple(Segment(*row) for row in rows), np.zeros(0, dtype=np.int64)
            )
            sizes = ((n, width, shape.head_dim) for width in (heads, stage.kv_heads, stage.kv_heads))
            query, key, value = (torch.randn(size, generator=generator).to(pool) for size in sizes)
            attend = attention(step, stage.device, stage.scratch_bytes)
            pieces.append(attend(pool, query, key, value, AttentionParams(2 * shape.head_dim**-0.5)).flatten(1))
        return torch.cat(pieces)

    verdict = _compared(name, stage.dtype, lambda: (outputs(kind), outputs(StepAttention)))
    if verdict.used:
        stage.attention = kind
    return verdict


def try_graphs(stage: ModelRunner, new_capture: Callable[[], Capture]) -> tuple[FastPathStatus, DecodeGraphs | None]:
    """One graph is replayed with other tokens, lengths and slots than it was recorded with."""
    graphs, rng = DecodeGraphs(stage, 4, new_capture), random.Random(0)

    def step(rows: list[Segment]) -> ForwardBatch:
        ends = np.cumsum([row.n_tokens for row in rows])
        return ForwardBatch(np.array(rng.choices(range(stage.shape.vocab_size), k=ends[-1])), tuple(rows), ends - 1)

    def both() -> tuple[Tensor, Tensor]:
        stage.allocate(TRIAL_SLOTS)
        replayed, plain = [], []
        for first in (0, 100):
            slots = [np.arange(first + 20 * n, first + 20 * n + rng.randint(3, 12)) for n in range(3)]
            stage.forward(step([Segment(len(row) - 1, row[:-1]) for row in slots]))
            decoding = step([Segment(1, row) for row in slots])
            if (logits := graphs.run(decoding)) is None:
                raise ValueError("the model's cache is too wide for them")
            replayed.append(logits.clone())
            plain.append(stage.forward(decoding))
        return torch.cat(replayed), torch.cat(plain)

    verdict = _compared(GRAPHS, stage.dtype, both)
    graphs.reset(0)
    return verdict, graphs if verdict.used else None


def try_packed_products() -> FastPathStatus:
    """Compare each way that `quicken` packs a matrix with the plain product, on a small random layer."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, 5, 64, generator=generator)

    def both() -> tuple[Tensor, Tensor]:
        packed, plain = [], []
        for may_repack, mostly_decoding in ((False, False), (True, False), (True, True)):
            layer = nn.Linear(64, 48).bfloat16().float().requires_grad_(False)  # as a 16-bit checkpoint's
            plain.append(layer(inputs)[0])
            quicken(layer, [layer], may_repack, mostly_decoding)
            packed.append(layer(inputs)[0])
        return torch.cat(packed), torch.cat(plain)

    return _compared(PACKED, torch.float32, both)


@torch.inference_mode()
def _compared(name: str, dtype: torch.dtype, both: Callable[[], tuple[Tensor, Tensor]]) -> FastPathStatus:
    try:
        quick, portable = (tensor.float() for tensor in both())
        error = float(((quick - portable).norm(dim=1) / portable.norm(dim=1)).max())
    except Exception as failure:  # an older torch, a kernel that is not built in, a forward that waits for the device
        return FastPathStatus(name, False, f"{type(failure).__name__}: {first_line(failure)}")
    return FastPathStatus(name, error <= TOLERANCE[dtype], f"it differs from the portable path by {error:.1e}")
