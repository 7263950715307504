"""The two kinds of request that a decoder runs token by token: generating an answer, and scoring a given one."""

import math
from typing import Literal

from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.engine.decoding.decode_state import ANY_TOKEN, DecodeState, Script, logprobs_of, sample_token
from gpuplan.launcher.engine.decoding.field_output import fill_fields, is_cut_off
from gpuplan.launcher.engine.decoding.json_output import write_json
from gpuplan.launcher.engine.decoding.thinking import Thinker
from gpuplan.launcher.engine.sampling.metadata import SamplingMetadata
from gpuplan.launcher.request import (
    NO_BANS,
    NO_PREAMBLE,
    DecodeRequest,
    FailedResult,
    FieldResult,
    GenerateRequest,
    GenerateResult,
    Partial,
    Result,
    Sampling,
    ScoreRequest,
    ScoreResult,
    TokenLogprob,
)


def new_decode_state(request: DecodeRequest, tokenizer: Tokenizer, feeds_forced_text: bool = True) -> DecodeState:
    if isinstance(request, ScoreRequest):
        return ScoreState(request)
    return GenerateState(request, tokenizer, feeds_forced_text)


class ScoreState(DecodeState):
    """Sums the log-probabilities of the continuation, which is prefilled with the prompt.

    Its query is for the last token. The engine passes what it finds at each earlier position to `record`.
    """

    request: ScoreRequest

    def __init__(self, request: ScoreRequest) -> None:
        self._scored: dict[int, TokenLogprob] = {}
        super().__init__(request, Sampling())

    def metadata_at(self, position: int) -> SamplingMetadata:
        """What to ask of the logits that predict the token at this position."""
        wanted = (self.tokens[position],)
        return SamplingMetadata(self.sampling, wanted, 0, wanted, top_logprobs=self.request.top_logprobs)

    def record(self, position: int, logprob: float, detail: TokenLogprob | None) -> None:
        token = self.request.continuation[position - len(self.request.prompt)]
        self._scored[position] = TokenLogprob(token, logprob, detail.top if detail else ())

    def _run(self) -> Script[Result]:
        request = self.request
        *first, last = request.continuation
        self.extend(first)
        (logprob,) = yield from logprobs_of((last,))
        self.record(len(self.tokens), logprob, self._details.get(len(self.tokens)))
        scored = tuple(self._scored[position] for position in range(len(request.prompt), request.max_tokens))
        total = math.fsum(token.logprob for token in scored)
        if not math.isfinite(total):
            return FailedResult(request.id, "the model's logits were NaN or infinite", "not_finite")
        return ScoreResult(
            request.id, total, () if request.top_logprobs is None else scored, self.computed_prompt_tokens
        )


class GenerateState(DecodeState):
    """Writes an answer: the thinking, if the model has any, and then free text, fields or JSON."""

    request: GenerateRequest

    def __init__(self, request: GenerateRequest, tokenizer: Tokenizer, feeds_forced_text: bool = True) -> None:
        self._tokenizer = tokenizer
        self._thinker: Thinker | None = None
        self._preamble = NO_PREAMBLE
        self._start = len(request.prompt)  # of the answer, in `tokens`
        self._is_streaming = False
        self._num_streamed = 0
        super().__init__(request, request.sampling, feeds_forced_text)

    def partial(self) -> Partial | None:
        offset = self._num_streamed
        new_tokens = tuple(self.tokens[self._start + offset :]) if self._is_streaming else ()
        if not new_tokens:
            return None
        self._num_streamed += len(new_tokens)
        logprobs = self.logprobs(self._start + offset, len(self.tokens))
        return Partial(self.request.id, offset, new_tokens, NO_PREAMBLE if offset else self._preamble, logprobs)

    def _run(self) -> Script[Result]:
        request = self.request
        answer_format = request.answer_format
        sampled: list[int] = []
        if answer_format and answer_format.thinking:
            self._thinker = Thinker(self, answer_format, self._tokenizer)
            sampled = yield from self._thinker.think()
            self._begin_answer(len(self.tokens) - len(sampled[:-1]))
        if answer_format and answer_format.fields:
            fields = yield from fill_fields(
                self, answer_format, self._tokenizer, request.stop_token_ids, request.bans.always
            )
            cut_off = any(map(is_cut_off, answer_format.fields, fields))
            return self._result(len(self.tokens), "length" if cut_off else "stop", fields)
        self._is_streaming = request.stream
        if answer_format and answer_format.grammar:
            max_length = min(self._start + answer_format.answer_tokens, request.max_tokens)
            is_whole = yield from write_json(
                self, answer_format.grammar, self._tokenizer, request.stop_token_ids, max_length
            )
            return self._result(len(self.tokens), "stop" if is_whole else "length")
        return (yield from self._write_text(sampled))

    def _begin_answer(self, start: int) -> None:
        assert self._thinker is not None
        self._start = start
        self._preamble = self._thinker.preamble(start)

    def _result(
        self, end: int, finish_reason: Literal["stop", "length"], fields: tuple[FieldResult, ...] = ()
    ) -> GenerateResult:
        answer = tuple(self.tokens[self._start : end])
        logprobs = self.logprobs(self._start, end)
        return GenerateResult(
            self.request.id, answer, finish_reason, self._preamble, fields, self.computed_prompt_tokens, logprobs
        )

    def _write_text(self, sampled: list[int]) -> Script[GenerateResult]:
        """Sample until a stop token, a stop string or the limit. `sampled` are the first tokens, if some are known."""
        request = self.request
        answer_format = request.answer_format
        max_new_tokens = min(
            answer_format.answer_tokens if answer_format else request.max_new_tokens, request.max_tokens - self._start
        )
        has_stops = request.stop or (answer_format and answer_format.stops)
        detokenizer = request.detokenizer(self._tokenizer, self._preamble.overlap_chars) if has_stops else None
        has_bans = request.no_repeat_tokens or request.bans != NO_BANS
        end = self._start
        for num_written in range(max_new_tokens):
            if num_written < len(sampled):
                token = sampled[num_written]
            elif has_bans or num_written < request.min_tokens:
                token = yield from sample_token(self._banned_tokens(num_written))
            else:
                token, _ = yield ANY_TOKEN
            if end == len(self.tokens):
                self.append(token)
            end += 1
            if token in request.stop_token_ids:
                return self._result(end, "stop")
            # A stream has sent its text as the answer already.
            if self._thinker and not request.stream and self._thinker.closes_late(token, self._start):
                self._begin_answer(end)
                return (yield from self._write_text([]))
            if detokenizer:
                detokenizer.feed([token])
                if detokenizer.stopped:
                    return self._result(end, "stop")
        return self._result(end, "length")

    def _banned_tokens(self, num_written: int) -> list[int]:
        """What the checkpoint rules out, stop tokens before `min_tokens`, and tokens that would repeat an n-gram."""
        request = self.request
        tokens = self.tokens
        bans = request.bans
        banned = list(bans.always)
        if num_written < request.min_tokens:
            banned += request.stop_token_ids
        if len(tokens) == len(request.prompt) + bans.start:
            banned += bans.at_start
        banned += [last for *lead, last in bans.sequences if tokens[-len(lead) :] == lead]
        if request.no_repeat_tokens:
            n = request.no_repeat_tokens - 1
            tail = tokens[len(tokens) - n :]
            banned += [tokens[i + n] for i in range(len(tokens) - n) if tokens[i : i + n] == tail]
        return banned
