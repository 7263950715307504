"""Run a model over images, or over windows of sound. Files are decoded and preprocessed here, in each replica."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.backends.pooling import in_float32
from gpuplan.launcher.engine.backends.static_batch import StaticBatchEngine
from gpuplan.launcher.ipc.messages import Assignment, Resized
from gpuplan.launcher.request import FailedResult, MediaRequest, Result
from gpuplan.planner.cost.sizing import media_pass_items
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.model.media import load_preprocessor


class MediaEngine(StaticBatchEngine[MediaRequest]):
    """Answers a batch of requests at each step, in as many passes as the plan has room for."""

    def __init__(self, model: Any, assignment: Assignment, report: Callable[[Resized], None], may_widen: bool) -> None:
        """With `may_widen`, a request that overflows float16 is run again in float32."""
        super().__init__(assignment.replica.batch, report, assignment.oom_backoff)
        assert assignment.shape.media is not None
        self.model = model
        self.output = assignment.shape.output
        self.checkpoint = assignment.checkpoint
        self.preprocessor = load_preprocessor(assignment.checkpoint, self.output)
        self.device = torch.device(assignment.replica.devices[0].kind)
        self._item_tokens = assignment.shape.media.tokens
        self._may_widen = may_widen
        self.warm_up_request = MediaRequest(-1, self._item_tokens, self._sample())

    @abstractmethod
    def _sample(self) -> bytes:
        """Any input, to warm up with."""

    @abstractmethod
    def _run(self, requests: Sequence[MediaRequest]) -> list[Result]:
        """One pass. The requests have the same settings."""

    @property
    def pass_items(self) -> int:
        return media_pass_items(self.device.type, self.limits.step_tokens, self._item_tokens, self.output)

    def num_wanted(self) -> int:
        """Twice a batch, so that the next is here when this one ends."""
        return 2 * self.limits.max_sequences - len(self.waiting)

    @torch.inference_mode()
    def step(self) -> list[Result]:
        requests = self.next_batch(lambda first, other: _settings(first) == _settings(other))
        results = self._run_all(requests)
        for index, result in enumerate(results):
            if self._may_widen and isinstance(result, FailedResult) and result.finish_reason == "not_finite":
                with in_float32(self.model):
                    (results[index],) = self._run([requests[index]])
        num_tokens = sum(request.num_prompt_tokens for request in requests)
        self.step_log.record(StepShape(num_tokens, len(requests), num_tokens / len(requests) / 2, is_decode=False))
        self.num_generated_tokens += num_tokens
        for request in requests:
            del self.waiting[request.id]
        return results

    def _run_all(self, requests: Sequence[MediaRequest]) -> list[Result]:
        size = self.pass_items
        return [
            result for start in range(0, len(requests), size) for result in self._run(requests[start : start + size])
        ]

    def _on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        dtype = self.model.dtype
        return {name: one.to(self.device, dtype if one.is_floating_point() else None) for name, one in inputs.items()}


def _settings(request: MediaRequest) -> object:
    return request.texts, request.language, request.wants_times
