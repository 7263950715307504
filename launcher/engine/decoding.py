"""The two kinds of request that a decoder runs token by token: generating an answer, and scoring a given one."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from gpuplan.job.answer_format import AnswerFormat, Thinking
from gpuplan.launcher.engine.decode_state import ANY_TOKEN, DecodeState, Script, logprobs_of, sample_token
from gpuplan.launcher.engine.structured_output import fill_fields, is_cut_off
from gpuplan.launcher.request import (
    DecodeRequest,
    FieldResult,
    GenerateRequest,
    GenerateResult,
    Partial,
    Result,
    Sampling,
    ScoreRequest,
    ScoreResult,
    Tokens,
)

Detokenize = Callable[[Sequence[int]], str]


def new_decode_state(request: DecodeRequest, detokenize: Detokenize) -> DecodeState:
    if isinstance(request, ScoreRequest):
        return ScoreState(request)
    return GenerateState(request, detokenize)


class ScoreState(DecodeState):
    """Sums the log-probabilities of the continuation, one token a step."""

    request: ScoreRequest

    def __init__(self, request: ScoreRequest) -> None:
        super().__init__(request, Sampling())

    def _run(self) -> Script[Result]:
        total = 0.0
        for token in self.request.continuation:
            (logprob,) = yield from logprobs_of((token,))
            total += logprob
            self.append(token)
        return ScoreResult(self.request.id, total)


class GenerateState(DecodeState):
    """Writes an answer: the thinking, if the model has any, and then free text or fields."""

    request: GenerateRequest

    def __init__(self, request: GenerateRequest, detokenize: Detokenize) -> None:
        self._detokenize = detokenize
        self._thinking: Tokens = ()
        self._stream_start: int | None = None  # where streamed text begins in `tokens`, once it has
        self._num_streamed = 0
        super().__init__(request, request.sampling)

    def partial(self) -> Partial | None:
        if self._stream_start is None:
            return None
        offset = self._num_streamed
        new_tokens = tuple(self.tokens[self._stream_start + offset :])
        if not new_tokens:
            return None
        self._num_streamed += len(new_tokens)
        return Partial(self.request.id, offset, new_tokens, () if offset else self._thinking)

    def _run(self) -> Script[Result]:
        request = self.request
        form = request.form
        first_token = None
        if form and form.thinking:
            first_token = yield from self._think(form, form.thinking)
        start = len(self.tokens)
        if form and form.blanks:
            fields = yield from fill_fields(self, form, request.stop_token_ids)
            cut_off = any(map(is_cut_off, form.blanks, fields))
            return self._result(start, "length" if cut_off else "stop", fields)
        if request.stream:
            self._stream_start = start
        max_new_tokens = form.answer_tokens if form else request.max_new_tokens
        finish_reason = yield from self._write_text(min(max_new_tokens, request.max_tokens - start), first_token)
        return self._result(start, finish_reason)

    def _result(
        self, start: int, finish_reason: Literal["stop", "length"], fields: tuple[FieldResult, ...] = ()
    ) -> GenerateResult:
        answer = tuple(self.tokens[start:])
        return GenerateResult(
            self.request.id, answer, finish_reason, self._thinking, fields, self.computed_prompt_tokens
        )

    def _write_text(self, max_new_tokens: int, token: int | None) -> Script[Literal["stop", "length"]]:
        """Sample until a stop token, a stop string or the limit. `token` is the first, if it is already sampled."""
        request = self.request
        start = len(self.tokens)
        # A token is at least a byte, and one more keeps the first one's leading space.
        tail_tokens = 1 + max((len(stop.encode()) for stop in request.stop), default=0)
        for num_written in range(max_new_tokens):
            if token is None and (request.no_repeat_tokens or num_written < request.min_tokens):
                token = yield from sample_token(self._banned_tokens(num_written))
            elif token is None:
                token, _ = yield ANY_TOKEN
            self.append(token)
            if token in request.stop_token_ids:
                return "stop"
            if request.stop:
                tail = self._detokenize(self.tokens[max(start, len(self.tokens) - tail_tokens) :])
                if any(stop in tail for stop in request.stop):
                    return "stop"
            token = None
        return "length"

    def _banned_tokens(self, num_written: int) -> list[int]:
        """Stop tokens before `min_tokens`, and each token that would repeat an n-gram."""
        request = self.request
        banned = list(request.stop_token_ids) if num_written < request.min_tokens else []
        if request.no_repeat_tokens:
            tokens = self.tokens
            n = request.no_repeat_tokens - 1
            tail = tokens[len(tokens) - n :]
            banned += [tokens[i + n] for i in range(len(tokens) - n) if tokens[i : i + n] == tail]
        return banned

    def _think(self, form: AnswerFormat, thinking: Thinking) -> Script[int | None]:
        """Let the model think within its budget. If it chooses not to, return the token that it chose instead."""
        # A template may end by opening the thinking, or by opening and closing it to switch it off.
        delimiters = [token for token in self.tokens[-4:] if token in (thinking.open, thinking.close)]
        if delimiters and delimiters[-1] == thinking.close:
            return None
        if not delimiters:
            token = yield from sample_token()
            if token != thinking.open:
                return token
            self.append(token)

        room = self.request.max_new_tokens - form.frame_tokens
        answer_tokens = form.answer_tokens if form.blanks else min(form.answer_tokens, math.ceil(room / 2))
        budget = min(thinking.budget, room - answer_tokens)
        start = len(self.tokens)
        for _ in range(budget):
            token = yield from sample_token(banned=self.request.stop_token_ids)
            if token == thinking.close:
                break
            self.append(token)
        self._thinking = tuple(self.tokens[start:])

        cut_off = len(self._thinking) >= budget
        self.extend(thinking.cut if cut_off else [thinking.close])
        if cut_off or form.blanks:
            self.extend(thinking.after)
        return None
