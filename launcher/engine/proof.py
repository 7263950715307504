"""Prove at warm-up that the native engine computes what a model's own plain forward does.

It is for families, and versions of transformers, that no test covers. Each stage proves its own layers, so a
pipeline's ranks need not meet.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.launcher.engine.fast_paths.compare import MODEL_TOLERANCE, row_errors
from gpuplan.launcher.engine.fast_paths.model_calls import ModelCalls, observe_calls
from gpuplan.launcher.engine.faults import is_kernel_fault
from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.hf import attention_interface
from gpuplan.launcher.engine.kv_cache import CacheSize
from gpuplan.launcher.engine.model_runner import ModelRunner
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention
from gpuplan.planner.model.spec import BITSANDBYTES_INT8, Precision

SEQUENCES = 3
# Each sequence's tokens in each step. They are few, so that most tokens would show any leak between sequences or steps.
CHUNKS = (3, 1, 2, 1, 1, 4)
LENGTH = sum(CHUNKS)
# Of the tokens, the share that must agree. In 16 bits, rounding sends the odd token to another expert.
MIN_AGREEING = 0.75
# Where activations are rounded to 8 bits, the least difference flips some. bitsandbytes also picks the outlying columns
# from all of a step's tokens.
ROUNDED_INPUTS_TOLERANCE = 0.25


class Proof:
    """The plain forward's results for a few random sequences. Make it before any fast path changes the model."""

    def __init__(self, runner: ModelRunner, precision: Precision) -> None:
        self.runner = runner
        self._fp8_cache = precision.fp8_cache
        rounds_inputs = precision.fp8_activations or precision.quantization == BITSANDBYTES_INT8
        self._tolerance = ROUNDED_INPUTS_TOLERANCE if rounds_inputs else MODEL_TOLERANCE[runner.dtype]
        generator = torch.Generator().manual_seed(0)
        size = (SEQUENCES, LENGTH)
        self.tokens = torch.randint(0, runner.shape.vocab_size // 2, size, dtype=torch.long, generator=generator)
        hidden = torch.randn((SEQUENCES, LENGTH, runner.shape.hidden_size), generator=generator)
        self.hidden = None if runner.is_first_stage else hidden.to(runner.device, runner.dtype)
        runner.model.set_attn_implementation("eager")
        with _failure_as_obstacle(), torch.inference_mode():
            self.expected = torch.stack([self._plain(index) for index in range(SEQUENCES)])
        runner.model.set_attn_implementation(attention_interface.NAME)

    def observe_calls(self) -> ModelCalls:
        """Make the model's first pass through the engine, which may show already that it cannot run there."""
        with _failure_as_obstacle():
            return observe_calls(self.runner)

    def check(self) -> None:
        """Raise `UnknownAttention` unless the same sequences give the same results when packed and cut into steps."""
        self.runner.kv_cache.use_fp8(False)  # the plain forward rounds nothing
        self.runner.allocate_kv_cache(CacheSize(SEQUENCES * LENGTH, SEQUENCES, LENGTH))
        with _failure_as_obstacle(), torch.inference_mode():
            steps = [self._step(start, stop) for start, stop in pairwise((0, *accumulate(CHUNKS)))]
            error = float(row_errors(torch.cat(steps, dim=1), self.expected).quantile(MIN_AGREEING))
        self.runner.kv_cache.free()
        self.runner.kv_cache.use_fp8(self._fp8_cache)
        if not error <= self._tolerance:
            raise UnknownAttention(f"its results differ from those of its own plain forward by {error:.1e}")

    def _plain(self, index: int) -> Tensor:
        hidden = None if self.hidden is None else self.hidden[index, None].clone()
        return self.runner.run_stage(self.tokens[index].to(self.runner.device), hidden).reshape(LENGTH, -1)

    def _step(self, start: int, stop: int) -> Tensor:
        segments = [Segment(stop - start, index * LENGTH + np.arange(stop)) for index in range(SEQUENCES)]
        batch = ForwardBatch.of(segments, self.tokens[:, start:stop].flatten().numpy(), all_logits=True)
        hidden = None if self.hidden is None else self.hidden[:, start:stop].flatten(0, 1)[None].clone()
        return self.runner.forward(batch, self.runner.upload(batch), hidden).reshape(SEQUENCES, stop - start, -1)


@contextmanager
def _failure_as_obstacle() -> Iterator[None]:
    try:
        yield
    except UnknownAttention:
        raise
    except Exception as error:  # an unknown model's forward, which `generate` may yet run
        if is_kernel_fault(error):
            raise
        raise UnknownAttention(f"its forward pass fails in the engine ({first_line(error)})") from None
