"""What is asked of a model, in tokens, and what comes back."""

from dataclasses import dataclass
from typing import Literal

from gpuplan.job.answer_format import AnswerFormat

FinishReason = Literal["stop", "length", "not_finite", "error"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy, whatever top_p and top_k say
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Request:
    id: int
    prompt: tuple[int, ...]
    max_new_tokens: int
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    form: AnswerFormat | None = None
    compare_at: int = 2  # for an encoder: where the second of its two texts begins
    min_tokens: int = 0  # no end token comes sooner
    no_repeat_tokens: int = 0  # no run of this many tokens comes twice
    scored: tuple[int, ...] = ()  # an answer to be fed in, for its log-probability
    stream: bool = False

    @property
    def max_tokens(self) -> int:
        return len(self.prompt) + self.max_new_tokens


@dataclass(frozen=True)
class Filled:
    """One field of a form."""

    chosen: int = 0
    probabilities: tuple[float, ...] = ()  # of each option
    text: tuple[int, ...] = ()


@dataclass(frozen=True)
class Result:
    id: int
    tokens: tuple[int, ...]
    finish_reason: FinishReason
    error: str | None = None
    thinking: tuple[int, ...] = ()
    fields: tuple[Filled, ...] = ()
    score: float | None = None  # from an encoder, or of `Request.scored`


@dataclass(frozen=True)
class Partial:
    """More of a streamed answer. One that is redone on another replica starts again at offset 0."""

    id: int
    offset: int
    tokens: tuple[int, ...]
    thinking: tuple[int, ...] = ()  # at offset 0
