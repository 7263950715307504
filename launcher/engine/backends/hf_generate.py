"""transformers' `generate`, for models that the native engine does not cover."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.engine.backends.hf_scoring import score
from gpuplan.launcher.engine.backends.static_batch import StaticBatchEngine, padded
from gpuplan.launcher.engine.decoding.decode_state import DecodeState
from gpuplan.launcher.engine.decoding.states import ScoreState, new_decode_state
from gpuplan.launcher.engine.images import inputs_beside, model_inputs
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.engine.sampling.sampler import start_sampling
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import DecodeRequest, GenerateRequest, Result, ScoreRequest
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.model.spec import ScaledRope
from gpuplan.planner.plan import BatchLimits, Workload

MIN_FILL = 0.5  # a batch ends before a prompt that would be mostly padding


class _BatchEnded(Exception):
    """Leaves `generate`. The host knows when every row has ended, so that need not be read back from the device."""


@dataclass
class _Row:
    state: DecodeState
    num_fed_tokens: int  # how many of the state's tokens `generate` has
    active: bool = True


class GenerateEngine(StaticBatchEngine[DecodeRequest]):
    """Runs `generate`, but forces on it the tokens of our own sampler, so seeds, stops and fields hold here too."""

    def __init__(
        self,
        model: Any,
        planned: BatchLimits,
        tokenizer: Tokenizer,
        report: Callable[[Resized], None],
        *,
        on_results: Callable[[list[Result]], None],
        scratch_bytes: int,
        oom_backoff: int = 0,
        recurrent: bool = False,
        workload: Workload,
        image_processor: Any = None,
        rope: ScaledRope | None = None,
    ) -> None:
        """`on_results` is called after every token, with what has finished: a batch can take minutes.

        `image_processor` is the model's own.
        """
        super().__init__(planned, report, oom_backoff)
        self.model = model
        self.workload = workload
        self.image_processor = image_processor
        self.rope = rope
        self.tokenizer = tokenizer
        self.on_results = on_results
        self.scratch_bytes = scratch_bytes
        self.min_fill = 1.0 if recurrent else MIN_FILL  # recurrent state would absorb the padding
        own = model.generation_config
        self.pad_token_id = own.pad_token_id if isinstance(own.pad_token_id, int) and own.pad_token_id >= 0 else 0
        # The model's own beams, penalties and lengths are dropped; only its way to start an answer stays.
        model.generation_config = GenerationConfig(
            pad_token_id=self.pad_token_id,
            bos_token_id=own.bos_token_id,
            decoder_start_token_id=own.decoder_start_token_id,
            forced_bos_token_id=own.forced_bos_token_id,
        )

    def add_request(self, request: DecodeRequest) -> None:
        super().add_request(request)
        self.states[request.id] = new_decode_state(request, self.tokenizer)

    def abort(self, ids: Collection[int]) -> None:
        super().abort(ids)
        self.states = {id: self.states[id] for id in self.waiting}

    @torch.no_grad()
    def step(self) -> list[Result]:
        requests = self.next_batch(self._alike)
        longest = requests[0]
        if isinstance(longest, ScoreRequest):
            return [self._score(longest)]
        rows = [_Row(self.states[request.id], len(request.prompt)) for request in requests]
        for row in rows:
            row.state.computed_prompt_tokens += row.num_fed_tokens
        device = self.model.get_input_embeddings().weight.device
        # A decoder continues from the last position, so it is padded on the left.
        prompts = [request.prompt for request in requests]
        tokens, mask = padded(prompts, self.pad_token_id, device, left=not self.model.config.is_encoder_decoder)

        width = tokens.shape[1]
        decode_steps = (StepShape(len(rows), len(rows), context, is_decode=True) for context in count(width))
        steps = chain([StepShape(tokens.numel(), len(rows), width / 2, is_decode=False)], decode_steps)

        def force_tokens(_: Tensor, logits: Tensor) -> Tensor:
            """Return logits that leave `generate` no choice but each state's next token."""
            self._advance(rows, logits)
            self.step_log.record(next(steps))
            if not any(row.active for row in rows):
                raise _BatchEnded
            forced = [[row.state.tokens[row.num_fed_tokens] if row.active else self.pad_token_id] for row in rows]
            for row in rows:
                row.num_fed_tokens += 1
            return torch.full_like(logits, -torch.inf).scatter_(1, torch.tensor(forced, device=logits.device), 0.0)

        images = [request.images for request in requests if isinstance(request, GenerateRequest) and request.images]
        image_inputs = (
            inputs_beside(tokens, model_inputs(self.image_processor, images, device, self.model.dtype))
            if images
            else {}
        )
        max_steps = longest.max_new_tokens
        if longest.answer_format is not None:
            max_steps += 1  # a form may read the logits after its last token
        with suppress(_BatchEnded):
            self.model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=max_steps,
                logits_processor=LogitsProcessorList([force_tokens]),
                **image_inputs,
            )
        return []

    def _score(self, request: ScoreRequest) -> Result:
        state = self.states[request.id]
        assert isinstance(state, ScoreState)
        state.computed_prompt_tokens = len(request.prompt)
        result = score(self.model, state, self.limits.logits_rows(self.workload), self.scratch_bytes)
        self.step_log.record(StepShape(request.max_tokens, len(request.continuation), request.max_tokens / 2, False))
        del self.waiting[request.id], self.states[request.id]
        return result

    def _advance(self, rows: list[_Row], logits: Tensor) -> None:
        """Sample for each row that `generate` has caught up with, until every active row has a token to feed."""
        results = []
        # A state may ask twice of the same logits, if it has no use for the token that it got first.
        while indices := [
            i for i, row in enumerate(rows) if row.active and row.num_fed_tokens == len(row.state.tokens)
        ]:
            metadata = [self._sampling_metadata(rows[i].state) for i in indices]
            samples = start_sampling(logits[indices], metadata, self.scratch_bytes)
            for i, sampled in zip(indices, samples.wait(), strict=True):
                row = rows[i]
                self.num_generated_tokens += 1
                result = row.state.advance(*sampled)
                if result:
                    results.append(result)
                    del self.waiting[result.id], self.states[result.id]
                # `generate` cannot rewind its cache: such a row starts again in the next batch.
                row.active = result is None and row.state.num_unchanged_tokens >= row.num_fed_tokens
        self.on_results(results)

    def _sampling_metadata(self, state: DecodeState) -> SamplingMetadata:
        metadata = state.sampling_metadata
        if not self.model.config.is_encoder_decoder:
            return metadata
        # An encoder-decoder's repetition penalty does not count the prompt.
        seen = [self.pad_token_id, *metadata.seen[len(state.request.prompt) :]]
        return replace(metadata, seen=seen, num_prompt_tokens=1)

    def _alike(self, first: DecodeRequest, other: DecodeRequest) -> bool:
        """True if `other` needs little padding, no more steps than `first`, and the same kind of inputs."""
        if isinstance(first, ScoreRequest) or isinstance(other, ScoreRequest):
            return False
        if (first.images and [first.images.arguments]) != (other.images and [other.images.arguments]):
            return False
        if self.rope and self.rope.scale_tokens(first.max_tokens) != self.rope.scale_tokens(len(other.prompt)):
            return False  # a batch has one scale
        return len(other.prompt) >= self.min_fill * len(first.prompt) and other.max_new_tokens <= first.max_new_tokens
