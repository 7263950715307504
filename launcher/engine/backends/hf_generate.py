"""transformers' `generate`, for models that the step loop does not cover."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from gpuplan.launcher.engine.backends.static_batch import BatchedEngine, padded
from gpuplan.launcher.engine.decoding import Decode, DecodeState
from gpuplan.launcher.engine.sampler import sample
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import DecodeRequest, Result
from gpuplan.planner.plan import BatchLimits

MIN_FILL = 0.5  # a batch ends before a prompt that would be mostly padding


class _BatchEnded(Exception):
    """Leaves `generate`. The host knows when every row has ended, so that need not be read back from the device."""


@dataclass
class _Row:
    writer: DecodeState
    fed: int  # how many of the writer's tokens `generate` has
    active: bool = True


class GenerateEngine(BatchedEngine[DecodeRequest]):
    """Our writers and sampler still choose the tokens, so seeds, stops, fields and the NaN check hold here too."""

    def __init__(
        self,
        model: Any,
        planned: BatchLimits,
        decode: Decode,
        report: Callable[[Resized], None],
        finished: Callable[[list[Result]], None],
        scratch_bytes: int,
        oom_backoff: int = 0,
        recurrent: bool = False,
    ) -> None:
        """`finished` is called after every token, with the rows that it ended: a batch can take minutes."""
        super().__init__(planned, report, oom_backoff)
        self.model, self.decode, self.finished, self.scratch_bytes = model, decode, finished, scratch_bytes
        self.fill = 1.0 if recurrent else MIN_FILL  # recurrent state would absorb the padding
        own = model.generation_config
        self.pad = own.pad_token_id if isinstance(own.pad_token_id, int) and own.pad_token_id >= 0 else 0
        # The model's own beams, penalties and lengths are dropped; only its way to start an answer stays.
        model.generation_config = GenerationConfig(
            pad_token_id=self.pad,
            bos_token_id=own.bos_token_id,
            decoder_start_token_id=own.decoder_start_token_id,
            forced_bos_token_id=own.forced_bos_token_id,
        )

    def add(self, request: DecodeRequest) -> None:
        super().add(request)
        self.writers[request.id] = DecodeState(request, self.decode)

    def cancel(self, ids: Collection[int]) -> None:
        super().cancel(ids)
        self.writers = {id: self.writers[id] for id in self.waiting}

    @torch.no_grad()
    def step(self) -> list[Result]:
        requests = self.next_batch(self._alike)
        rows = [_Row(self.writers[request.id], len(request.prompt)) for request in requests]
        device = self.model.get_input_embeddings().weight.device
        # A decoder continues from the last position, so its padding goes in front.
        tokens, mask = padded([r.prompt for r in requests], self.pad, not self.model.config.is_encoder_decoder, device)

        def decided(_: Tensor, scores: Tensor) -> Tensor:
            """Scores that leave `generate` no choice but the writers'."""
            self._extend(rows, scores)
            if not any(row.active for row in rows):
                raise _BatchEnded
            forced = [[row.writer.tokens[row.fed] if row.active else self.pad] for row in rows]
            for row in rows:
                row.fed += 1
            return torch.full_like(scores, -torch.inf).scatter_(1, torch.tensor(forced, device=scores.device), 0.0)

        with suppress(_BatchEnded):
            self.model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=requests[0].max_new_tokens + (rows[0].writer.form is not None),
                logits_processor=LogitsProcessorList([decided]),
            )
        return []

    def _extend(self, rows: list[_Row], scores: Tensor) -> None:
        results = []
        # A writer may ask twice of the same scores, if it has no use for the token that it got first.
        while due := [at for at, row in enumerate(rows) if row.active and row.fed == len(row.writer.tokens)]:
            draws = [rows[at].writer.draw for at in due]
            if self.model.config.is_encoder_decoder:  # its repetition penalty does not count the prompt
                starts = (len(rows[at].writer.request.prompt) for at in due)
                draws = [replace(d, seen=[self.pad, *d.seen[n:]]) for d, n in zip(draws, starts, strict=True)]
            for at, choice in zip(due, sample(scores[due], draws, self.scratch_bytes), strict=True):
                row = rows[at]
                self.new_tokens += 1
                if result := row.writer.take(*choice):
                    results.append(result)
                    del self.waiting[result.id], self.writers[result.id]
                # `generate` cannot take tokens back: such a row starts again in the next batch.
                row.active = result is None and row.writer.unchanged >= row.fed
        self.finished(results)

    def _alike(self, first: DecodeRequest, other: DecodeRequest) -> bool:
        """No row may be run past its own last position."""
        return len(other.prompt) >= self.fill * len(first.prompt) and other.max_new_tokens <= first.max_new_tokens
