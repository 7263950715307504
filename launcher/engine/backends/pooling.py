"""Run an encoder over each request's texts, and pool the hidden states."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.backends.static_batch import StaticBatchEngine, padded
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import FailedResult, Pooler, PoolRequest, PoolResult, Result, Tokens
from gpuplan.planner.plan import BatchLimits

MIN_FILL = 0.8  # texts share a forward pass while the shortest is this share of the longest


def bertscore(prediction: Tensor, reference: Tensor) -> Tensor:
    """BERTScore's F1, as a vector of one. The tokens that frame a text can be matched, but carry no weight.

    The bert-score package fails on an empty text under transformers 5. Here that scores 0.
    """
    if min(len(prediction), len(reference)) <= 2:
        return prediction.new_zeros(1)
    similarity = F.normalize(prediction, dim=-1) @ F.normalize(reference, dim=-1).T
    precision = similarity[1:-1].amax(1).mean()
    recall = similarity[:, 1:-1].amax(0).mean()
    return (2 * precision * recall / (precision + recall))[None]


# Each takes the hidden states [tokens, hidden] of a request's texts, and returns a vector.
POOLERS: dict[Pooler, Callable[..., Tensor]] = {"bertscore": bertscore}


class PoolingEngine(StaticBatchEngine[PoolRequest]):
    """Answers a whole batch of pooling requests at each step."""

    warm_up_request = PoolRequest(-1, ((0, 0), (0, 0)), "bertscore")

    def __init__(
        self, model: Any, planned: BatchLimits, report: Callable[[Resized], None], oom_backoff: int = 0
    ) -> None:
        super().__init__(planned, report, oom_backoff)
        self.model = model

    @torch.inference_mode()
    def step(self) -> list[Result]:
        requests = self.next_batch(lambda first, other: True)
        states = iter(self._encode([text for request in requests for text in request.texts]))
        vectors = [POOLERS[request.pooler](*[next(states) for _ in request.texts]) for request in requests]
        on_host = torch.cat(vectors).cpu().split([len(vector) for vector in vectors])
        for request in requests:
            del self.waiting[request.id]
        return [_result(request, vector.tolist()) for request, vector in zip(requests, on_host, strict=True)]

    def _encode(self, texts: Sequence[Tokens]) -> list[Tensor]:
        """Each text's hidden states in float32. Texts of like length run together, so that little is padding."""
        states: dict[int, Tensor] = {}
        order = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
        while order:
            longest = len(texts[order[0]])
            room = max(1, self.limits.step_tokens // longest)
            group = [i for i in order[:room] if len(texts[i]) >= MIN_FILL * longest]
            order = order[len(group) :]
            pad = self.model.config.pad_token_id or 0
            tokens, mask = padded([texts[i] for i in group], pad, self.model.device, left=False)
            hidden = self.model(tokens, attention_mask=mask)[0].float()
            for i, row in zip(group, hidden, strict=True):
                states[i] = row[: len(texts[i])]
        return [states[i] for i in range(len(texts))]


def _result(request: PoolRequest, vector: list[float]) -> Result:
    if all(map(math.isfinite, vector)):
        return PoolResult(request.id, tuple(vector))
    return FailedResult(request.id, f"the model's {request.pooler} was NaN or infinite", "not_finite")
