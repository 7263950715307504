"""BERTScore's F1. The bert-score package fails on an empty text under transformers 5, and places no model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.backends.static_batch import BatchedEngine, padded
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import Result
from gpuplan.planner.plan import BatchLimits


class SimilarityEngine(BatchedEngine):
    """A request's prompt is a prediction's tokens and then a reference's, each with its opening and closing one."""

    def __init__(
        self, model: Any, planned: BatchLimits, report: Callable[[Resized], None], oom_backoff: int = 0
    ) -> None:
        super().__init__(planned, report, oom_backoff)
        self.model = model

    @torch.inference_mode()
    def step(self) -> list[Result]:
        requests = self.next_batch(lambda first, other: True)
        texts = [side for r in requests for side in (r.prompt[: r.compare_at], r.prompt[r.compare_at :])]
        vectors: dict[int, Tensor] = {}
        order = sorted(range(len(texts)), key=lambda at: -len(texts[at]))
        while order:  # in groups of like length, so that little of the work is padding
            longest = len(texts[order[0]])
            group = [at for at in order[: max(1, self.batch.step_tokens // longest)] if len(texts[at]) >= 0.8 * longest]
            order = order[len(group) :]
            tokens, mask = padded(
                [texts[at] for at in group], self.model.config.pad_token_id or 0, False, self.model.device
            )
            states = torch.nn.functional.normalize(self.model(tokens, attention_mask=mask)[0].float(), dim=-1)
            vectors |= {at: state[: len(texts[at])] for at, state in zip(group, states, strict=True)}
        scores = torch.stack([_f1(vectors[at], vectors[at + 1]) for at in range(0, len(texts), 2)]).tolist()
        for request in requests:
            del self.waiting[request.id]
        return [
            Result(r.id, (), "stop", score=score)
            if score == score
            else Result(r.id, (), "not_finite", "BERTScore was NaN")
            for r, score in zip(requests, scores, strict=True)
        ]


def _f1(prediction: Tensor, reference: Tensor) -> Tensor:
    """The framing tokens can be matched, but carry no weight. An empty text scores 0."""
    if min(len(prediction), len(reference)) <= 2:
        return prediction.new_zeros(())
    similarity = prediction @ reference.T
    precision, recall = similarity[1:-1].amax(1).mean(), similarity[:, 1:-1].amax(0).mean()
    return 2 * precision * recall / (precision + recall)
