"""What an engine sees of a request in progress, whether it generates or scores."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.sampling.metadata import NOT_FINITE, SamplingMetadata
from gpuplan.launcher.request import DecodeRequest, FailedResult, Partial, Result, Sampling, TokenLogprob


@dataclass(frozen=True)
class SideQueries:
    """Further log-probabilities that a request will want. An engine may answer any of them along with its query.

    There may be none. They also say that the request's tokens from `start` on may yet be replaced.
    """

    start: int  # each follows this many of the request's tokens, and then a suffix of its own
    candidates: dict[Tokens, tuple[int, ...]]  # by suffix
    logprobs: dict[Tokens, Sequence[float]] = field(default_factory=dict)  # the engine's answers, before `advance`


@dataclass(frozen=True)
class LogitsQuery:
    """What a request asks of the logits that follow its tokens."""

    candidates: tuple[int, ...] = ()  # tokens whose log-probabilities are wanted
    banned: Collection[int] = ()  # tokens that must not be sampled
    side: SideQueries | None = None
    allowed: bytes | None = None  # the tokens that `grammar` allows, a bit each
    grammar: str = ""  # that the answer follows from the first such query on


class RowFailure(Exception):
    """Raised by a script whose request cannot be answered."""


ANY_TOKEN = LogitsQuery()
Value = TypeVar("Value")
# A coroutine that yields a query, and is resumed with the sampled token and the candidates' log-probabilities.
Script = Generator[LogitsQuery, tuple[int, Sequence[float]], Value]


class DecodeState(ABC):
    """The one owner of a request's token list. It lives on the driver rank; the scheduler and engines only read it.

    An engine runs the model over `tokens`, samples as `sampling_metadata` says, and passes the outcome to `advance`.
    Only then do the tokens change. The state may append the sampled token, append fixed ones, or replace its last
    few; `num_unchanged_tokens` says how much of the KV cache is still valid.
    """

    def __init__(self, request: DecodeRequest, sampling: Sampling, feeds_forced_text: bool = True) -> None:
        """Without `feeds_forced_text`, each token of a grammar is sampled, as an engine that follows it too needs."""
        self.feeds_forced_text = feeds_forced_text
        self.request = request
        self.sampling = sampling
        self._tokens = list(request.prompt)
        self.tokens: Sequence[int] = self._tokens  # always the same list: the prompt, then the answer so far
        self.num_unchanged_tokens = len(self._tokens)  # by the last `advance`
        self.computed_prompt_tokens = 0  # the engine counts them
        self._num_samples = 0
        self._details: dict[int, TokenLogprob] = {}  # of what was sampled, by position
        self._script = self._run()
        self.query = next(self._script)  # what it asks of the logits after `tokens`

    @abstractmethod
    def _run(self) -> Script[Result]:
        """The request from start to result. `__init__` runs it as far as its first query."""

    @property
    def sampling_metadata(self) -> SamplingMetadata:
        query = self.query
        return SamplingMetadata(
            self.sampling,
            self.tokens,
            self._num_samples,
            query.candidates,
            query.banned,
            query.allowed,
            self.request.top_logprobs,
            len(self.request.prompt),
        )

    def advance(self, token: int, logprobs: Sequence[float], detail: TokenLogprob | None = None) -> Result | None:
        """Take the sampler's outcome. Return the result if the request has ended."""
        if token == NOT_FINITE:
            position = len(self.tokens) - len(self.request.prompt) + 1
            error = f"the model's logits were NaN or infinite at new token {position}"
            return FailedResult(self.request.id, error, "not_finite")
        self._num_samples += 1
        if detail:
            self._details[len(self.tokens)] = detail
        self.num_unchanged_tokens = len(self.tokens)
        try:
            self.query = self._script.send((token, logprobs))
        except StopIteration as stop:
            return stop.value
        except RowFailure as failure:
            return FailedResult(self.request.id, str(failure))
        return None

    def partial(self) -> Partial | None:
        """What a streamed answer has gained since the last call, if anything."""
        return None

    # The rest is for the script alone.

    def logprobs(self, start: int, end: int) -> tuple[TokenLogprob, ...]:
        """Of these positions' tokens, if the request asks for them. One that was not sampled is certain."""
        if self.request.top_logprobs is None:
            return ()
        pairs = ((self.tokens[position], self._details.get(position)) for position in range(start, end))
        return tuple(found if found and found.token == token else TokenLogprob(token, 0.0) for token, found in pairs)

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def extend(self, tokens: Iterable[int]) -> None:
        self._tokens.extend(tokens)

    def replace_from(self, start: int, tokens: Sequence[int]) -> None:
        """Replace everything from `start` on. What is the same as before stays valid in the KV cache."""
        for i, old in enumerate(self._tokens[start:]):
            if i >= len(tokens) or tokens[i] != old:
                self.num_unchanged_tokens = min(self.num_unchanged_tokens, start + i)
                break
        self._tokens[start:] = tokens
        self._details = {position: detail for position, detail in self._details.items() if position < start}


def sample_token(banned: Collection[int] = ()) -> Script[int]:
    token, _ = yield LogitsQuery(banned=banned)
    return token


def logprobs_of(candidates: tuple[int, ...], side: SideQueries | None = None) -> Script[Sequence[float]]:
    _, logprobs = yield LogitsQuery(candidates, side=side)
    return logprobs[: len(candidates)]  # the sampler pads them to the batch's widest
