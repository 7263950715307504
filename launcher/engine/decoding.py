"""One request's answer, token by token: when it ends, and how it is held to its form.

The engine feeds `tokens` to the model and brings back what `need` asks for. Between two such calls the
writer may add fixed tokens, which are then fed in together, or take some back.
"""

import math
import random
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from gpuplan.job.answer_format import FieldFormat, Thinking
from gpuplan.launcher.engine.sampler import NOT_FINITE, SamplingMetadata
from gpuplan.launcher.request import (
    DecodeRequest,
    FailedResult,
    FieldResult,
    GenerateResult,
    Partial,
    Result,
    Sampling,
    ScoreRequest,
    ScoreResult,
)

Decode = Callable[[Sequence[int]], str]
NEGLIGIBLE = 1e-7  # a branch of a field's options that is less likely is not worth a step


@dataclass(frozen=True)
class _Need:
    candidates: tuple[int, ...] = ()  # whose log-probabilities are wanted
    banned: Collection[int] = ()


Value = TypeVar("Value")
Writing = Generator[_Need, tuple[int, Sequence[float]], Value]


class DecodeState:
    def __init__(self, request: DecodeRequest, decode: Decode) -> None:
        self.request, self.decode = request, decode
        self.tokens = list(request.prompt)
        self.unchanged = len(self.tokens)  # how many of `tokens` are as they were before the last `take`
        self._draws = self._streamed = 0
        self._answer_at: int | None = None  # where streamed text begins, once it has
        self._thought: tuple[int, ...] = ()
        if isinstance(request, ScoreRequest):
            self.sampling, self.form = Sampling(), None
            self._script = self._score(request)
        else:
            self.sampling, self.form = request.sampling, request.form
            self._generating = request
            self._script = self._write()
        self._need = next(self._script)

    @property
    def draw(self) -> SamplingMetadata:
        return SamplingMetadata(self.sampling, self.tokens, self._draws, self._need.candidates, self._need.banned)

    def take(self, token: int, log_probabilities: Sequence[float]) -> Result | None:
        if token == NOT_FINITE:
            at = len(self.tokens) - len(self.request.prompt) + 1
            return FailedResult(
                self.request.id, f"the model's logits were NaN or infinite at new token {at}", "not_finite"
            )
        self._draws += 1
        self.unchanged = len(self.tokens)
        try:
            self._need = self._script.send((token, log_probabilities))
        except StopIteration as stop:
            return stop.value
        return None

    def partial(self) -> Partial | None:
        """What a free answer has gained since the last call."""
        if self._answer_at is None or not (new := tuple(self.tokens[self._answer_at + self._streamed :])):
            return None
        offset, self._streamed = self._streamed, self._streamed + len(new)
        return Partial(self.request.id, offset, new, () if offset else self._thought)

    def _write(self) -> Writing[Result]:
        request, form = self._generating, self.form
        thought: tuple[int, ...] = ()
        first = None
        if form and form.thinking:
            thought, first = yield from self._think(form.thinking)
        start = len(self.tokens)
        if not form or not form.blanks:
            most = min(form.answer_tokens if form else request.max_new_tokens, request.max_tokens - start)
            self._answer_at, self._thought = (start if request.stream else None), thought
            reason = yield from self._free(most, first)
            return GenerateResult(request.id, tuple(self.tokens[start:]), reason, thinking=thought)
        filled = []
        for blank in form.blanks:
            self.tokens += blank.lead
            filled.append((yield from self._choose(blank) if blank.options else self._line(blank)))
        cut = any(len(done.text) == blank.text_tokens > 0 for done, blank in zip(filled, form.blanks, strict=True))
        return GenerateResult(
            request.id, tuple(self.tokens[start:]), "length" if cut else "stop", thought, tuple(filled)
        )

    def _next(self, banned: Collection[int] = ()) -> Writing[int]:
        return (yield _Need(banned=banned))[0]

    def _score(self, request: ScoreRequest) -> Writing[Result]:
        total = 0.0
        for token in request.continuation:
            total += (yield _Need((token,)))[1][0]
            self.tokens.append(token)
        return ScoreResult(request.id, total)

    def _banned(self, written: int) -> list[int]:
        request, tokens = self._generating, self.tokens
        banned = list(request.stop_token_ids) if written < request.min_tokens else []
        if n := request.no_repeat_tokens:
            tail = tokens[len(tokens) - n + 1 :]
            banned += [tokens[at + n - 1] for at in range(len(tokens) - n + 1) if tokens[at : at + n - 1] == tail]
        return banned

    def _free(self, most: int, token: int | None) -> Writing[Literal["stop", "length"]]:
        start, stops = len(self.tokens), self._generating.stop
        # A token is at least a byte, and one more keeps the first one's leading space.
        tail = 1 + max((len(stop.encode()) for stop in stops), default=0)
        while (written := len(self.tokens) - start) < most:
            self.tokens.append((yield from self._next(self._banned(written))) if token is None else token)
            token = None
            if self.tokens[-1] in self._generating.stop_token_ids:
                return "stop"
            if stops and any(map(self.decode(self.tokens[max(start, len(self.tokens) - tail) :]).__contains__, stops)):
                return "stop"
        return "length"

    def _think(self, thinking: Thinking) -> Writing[tuple[tuple[int, ...], int | None]]:
        """The thinking; and if the model chose not to think, the token that it chose instead."""
        form = self.form
        assert form is not None
        # A template may end by opening the thinking, or by opening and closing it to switch it off.
        marks = [token for token in self.tokens[-4:] if token in (thinking.open, thinking.close)]
        if marks and marks[-1] == thinking.close:
            return (), None
        if not marks:
            if (token := (yield from self._next())) != thinking.open:
                return (), token
            self.tokens.append(token)
        room = self.request.max_new_tokens - form.frame_tokens
        budget = min(
            thinking.budget, room - (form.answer_tokens if form.blanks else min(form.answer_tokens, -(-room // 2)))
        )
        thought: list[int] = []
        while (
            len(thought) < budget
            and (token := (yield from self._next(self._generating.stop_token_ids))) != thinking.close
        ):
            thought.append(token)
            self.tokens.append(token)
        cut = len(thought) >= budget
        self.tokens += (*(thinking.cut if cut else [thinking.close]), *(thinking.after if cut or form.blanks else ()))
        return tuple(thought), None

    def _line(self, blank: FieldFormat) -> Writing[FieldResult]:
        form = self.form
        assert form is not None
        ends = form.line_ends.union(self._generating.stop_token_ids)
        text: list[int] = []
        while len(text) < blank.text_tokens:
            text.append((yield from self._next(() if text else ends | form.spaces)))
            if text[-1] in ends:  # it may hold the line's last words; the next lead brings its own line end
                break
            self.tokens.append(text[-1])
        return FieldResult(text=tuple(text))

    def _choose(self, blank: FieldFormat) -> Writing[FieldResult]:
        start = len(self.tokens)
        shares = [0.0] * len(blank.options)
        yield from self._weigh(blank, start, (), list(range(len(shares))), 1.0, shares)
        chosen = max(range(len(shares)), key=shares.__getitem__)
        if temperature := self.sampling.temperature:
            weights = [(share / shares[chosen]) ** (1 / temperature) for share in shares]
            chosen = random.Random(f"{self.sampling.seed} {start}").choices(range(len(shares)), weights)[0]
        self._continue_with(start, blank.options[chosen])
        return FieldResult(chosen, tuple(shares))

    def _weigh(
        self,
        blank: FieldFormat,
        start: int,
        path: tuple[int, ...],
        options: list[int],
        share: float,
        shares: list[float],
    ) -> Writing[None]:
        """Divide `share` among the options that begin with `path`, asking the model wherever they part."""
        if len(options) == 1 or share < NEGLIGIBLE:
            for option in options:
                shares[option] = share / len(options)
            return
        branches: dict[int, list[int]] = {}
        whole = next((option for option in options if blank.options[option] == path), None)
        for option in options:
            if option != whole:
                branches.setdefault(blank.options[option][len(path)], []).append(option)
        weights = [1.0]
        if len(branches) > 1 or whole is not None:
            self._continue_with(start, path)
            logs = (yield _Need(tuple(branches)))[1][: len(branches)]
            if whole is None:
                weights = [math.exp(max(log, -1e30) - max(*logs, -1e30)) for log in logs]
                weights = [weight / sum(weights) for weight in weights]
            else:  # as 1 is to 10: the shorter gets whatever does not go on to a longer
                weights = list(map(math.exp, logs))
                shares[whole] = share * max(0.0, 1 - sum(weights))
        for (token, below), weight in zip(branches.items(), weights, strict=True):
            yield from self._weigh(blank, start, (*path, token), below, share * weight, shares)

    def _continue_with(self, start: int, path: Sequence[int]) -> None:
        same = next((at for at, token in enumerate(self.tokens[start:]) if path[at : at + 1] != (token,)), None)
        if same is not None:
            self.unchanged = min(self.unchanged, start + same)
        self.tokens[start:] = path
