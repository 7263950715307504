"""transformers' `generate`, for models that the step loop does not cover."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.ending import Decode, ending
from gpuplan.launcher.engine.sampler import Draw, choose
from gpuplan.launcher.messages import Request, Resized, Result
from gpuplan.planner.plan import Batch

LEAST_FILL = 0.5  # a batch ends before a prompt that would be mostly padding


class GenerateEngine(Engine):
    """Tokens are still chosen by our sampler, so seeds, stops and the NaN check mean the same here."""

    def __init__(
        self,
        model: Any,
        planned: Batch,
        decode: Decode,
        report: Callable[[Resized], None],
        finished: Callable[[list[Result]], None],
        scratch_bytes: int,
        halvings: int = 0,
        recurrent: bool = False,
    ) -> None:
        """`finished` is called after every token, with the rows that it ended: a batch can take minutes."""
        super().__init__(planned, report, halvings)
        self.model, self.decode, self.finished, self.scratch_bytes = model, decode, finished, scratch_bytes
        self.recurrent = recurrent
        self.waiting: dict[int, Request] = {}
        self._usage = (0, 0.0)
        own = model.generation_config
        self.pad = own.pad_token_id if isinstance(own.pad_token_id, int) and own.pad_token_id >= 0 else 0
        # The model's own beams, penalties and lengths are dropped; only its way to start an answer stays.
        model.generation_config = GenerationConfig(
            pad_token_id=self.pad,
            bos_token_id=own.bos_token_id,
            decoder_start_token_id=own.decoder_start_token_id,
            forced_bos_token_id=own.forced_bos_token_id,
        )

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def cancel(self, ids: Collection[int]) -> None:
        self.waiting = {id: request for id, request in self.waiting.items() if id not in ids}

    def resized(self) -> None:
        """Nothing is held between batches."""

    def held(self) -> int:
        return len(self.waiting)

    def wanted(self) -> int:
        return self.batch.sequences - len(self.waiting)

    def usage(self) -> tuple[int, float]:
        return self._usage

    @torch.no_grad()
    def step(self) -> list[Result]:
        requests = self._next_batch()
        answers: list[list[int]] = [[] for _ in requests]
        new_tokens = max(request.max_new_tokens for request in requests)
        tokens, mask = self._padded(requests)
        self._usage = (
            len(requests),
            min(1.0, len(requests) * (tokens.shape[1] + new_tokens) / self.batch.kv_tokens),
        )

        def ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([request.id not in self.waiting for request in requests], device=ids.device)

        self.model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=new_tokens,
            logits_processor=LogitsProcessorList([lambda _, scores: self._decide(requests, answers, scores)]),
            stopping_criteria=StoppingCriteriaList([ended]),
        )
        self._usage = (0, 0.0)
        return []

    def _decide(self, requests: list[Request], answers: list[list[int]], scores: Tensor) -> Tensor:
        """Scores that leave `generate` no choice but ours."""
        echo = not self.model.config.is_encoder_decoder
        draws = [
            Draw(request.sampling, [*(request.prompt if echo else [self.pad]), *answer], len(answer))
            for request, answer in zip(requests, answers, strict=True)
        ]
        tokens = choose(scores, draws, self.scratch_bytes)
        results = []
        for request, answer, token in zip(requests, answers, tokens.tolist(), strict=True):
            if request.id in self.waiting:
                answer.append(token)
                self.new_tokens += 1
                if result := ending(request, answer, self.decode):
                    results.append(result)
                    del self.waiting[request.id]
        self.finished(results)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.clamp(min=0)[:, None], 0.0)

    def _next_batch(self) -> list[Request]:
        first, *others = sorted(self.waiting.values(), key=lambda request: -len(request.prompt))
        # Recurrent state would absorb padding, and a row must not be run past its own last position.
        fill = 1.0 if self.recurrent else LEAST_FILL
        alike = [
            r for r in others if len(r.prompt) >= fill * len(first.prompt) and r.max_new_tokens <= first.max_new_tokens
        ]
        return [first, *alike][: max(1, min(self.batch.sequences, self.batch.kv_tokens // first.most_tokens))]

    def _padded(self, requests: list[Request]) -> tuple[Tensor, Tensor]:
        """A decoder continues from the last position, so its padding goes in front."""
        width = len(requests[0].prompt)
        tokens = torch.full((len(requests), width), self.pad)
        mask = torch.zeros_like(tokens)
        for row, request in enumerate(requests):
            n = len(request.prompt)
            span = slice(0, n) if self.model.config.is_encoder_decoder else slice(width - n, width)
            tokens[row, span], mask[row, span] = torch.tensor(request.prompt), 1
        device = self.model.get_input_embeddings().weight.device
        return tokens.to(device), mask.to(device)
