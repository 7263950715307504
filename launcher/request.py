"""What is asked of a model, in tokens, and what comes back. There are four kinds: generate, score, encode, media.

A request ends with exactly one result: that of its own kind, or a `FailedResult`.
"""

from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from gpuplan.job.decoding.answer_format import AnswerFormat
from gpuplan.job.decoding.detokenizer import Detokenizer
from gpuplan.job.prompt.tokenizer import Tokenizer, Tokens
from gpuplan.job.prompt.vision import PromptImages

Pooler = Literal["embed", "logits", "token_logits", "token_f1"]  # the last compares two texts, token by token


class TokenLogprob(NamedTuple):
    """A token's log-probability by the model alone, before any penalty, temperature or mask."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens at its position


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy, whatever top_p and top_k say
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int = 0
    # As in OpenAI's API. These two count the reply's tokens, and not the prompt's.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_p: float = 0.0  # of the likeliest token's probability, after the temperature

    @cached_property
    def edits_logits(self) -> bool:
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return bool(shifts or self.repetition_penalty != 1 or (self.min_p and self.temperature))


@dataclass(frozen=True)
class Bans:
    """Tokens that a checkpoint's generation settings rule out."""

    always: Tokens = ()
    at_start: Tokens = ()
    start: int = 0  # the position of the answer's first token that is not forced
    sequences: tuple[Tokens, ...] = ()  # the last token of each must not follow the others


NO_BANS = Bans()


@dataclass(frozen=True)
class GenerateRequest:
    """Continue a prompt."""

    id: int
    prompt: Tokens
    max_new_tokens: int
    stop_token_ids: Tokens = ()
    stop: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    answer_format: AnswerFormat | None = None
    min_tokens: int = 0  # no stop token comes sooner
    no_repeat_tokens: int = 0  # no n-gram of this length comes twice
    stream: bool = False
    bans: Bans = NO_BANS
    continues_prompt: bool = False  # the answer is decoded after the prompt, and so keeps its first space
    top_logprobs: int | None = None  # with a number, the result has each token's, and this many others'
    images: PromptImages | None = None
    image_token: int = -1
    rope_tokens: int = 0  # the length by which its prompt's RoPE is scaled, if that is. The engine sets it

    @cached_property
    def cache_key(self) -> Tokens:
        """The prompt as prefix sharing compares it: each image's tokens stand for its content."""
        if self.images is None:
            return _with_scale(self.prompt, self.rope_tokens)
        contents = self.images.token_keys()
        key = tuple(next(contents) if token == self.image_token else token for token in self.prompt)
        return _with_scale(key, self.rope_tokens)

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt)

    @property
    def max_tokens(self) -> int:
        """Prompt and answer together, which is what the KV cache must hold."""
        return len(self.prompt) + self.max_new_tokens

    def detokenizer(self, tokenizer: Tokenizer, skip_chars: int = 0) -> Detokenizer:
        """A new detokenizer for the answer."""
        stops = self.stop + (self.answer_format.stops if self.answer_format else ())
        return Detokenizer(
            tokenizer, self.stop_token_ids, stops, self.prompt if self.continues_prompt else (), skip_chars
        )


@dataclass(frozen=True)
class ScoreRequest:
    """Find how likely a given continuation is after a prompt."""

    id: int
    prompt: Tokens
    continuation: Tokens
    top_logprobs: int | None = None
    rope_tokens: int = 0  # as in `GenerateRequest`

    @property
    def cache_key(self) -> Tokens:
        return _with_scale(self.prompt, self.rope_tokens)

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt)

    @property
    def max_new_tokens(self) -> int:
        return len(self.continuation)

    @property
    def max_tokens(self) -> int:
        return len(self.prompt) + len(self.continuation)


def _with_scale(key: Tokens, rope_tokens: int) -> Tokens:
    """Prompts whose RoPE is scaled differently share no keys, so their first tokens are made to differ."""
    if not rope_tokens:
        return key
    return (key[0] + (rope_tokens << 32) * (1 if key[0] >= 0 else -1), *key[1:])


class _OnePass:
    """A request that adds no token to its prompt."""

    max_new_tokens = 0

    @property
    def max_tokens(self: "EncodeRequest | MediaRequest") -> int:  # type: ignore[misc]
        return self.num_prompt_tokens


@dataclass(frozen=True)
class EncodeRequest(_OnePass):
    """Encode each text by itself, and reduce their hidden states to a vector."""

    id: int
    texts: tuple[Tokens, ...]
    pooler: Pooler
    token_types: Tokens = ()  # of the one text, if it is a pair
    num_unpooled: int = 0  # of its first tokens

    @property
    def num_prompt_tokens(self) -> int:
        return sum(map(len, self.texts))


@dataclass(frozen=True)
class MediaRequest(_OnePass):
    """Run a model on one image, or on one window of a recording."""

    id: int
    num_prompt_tokens: int  # what the plan counts it as
    data: bytes = field(repr=False)  # an image's file, or float32 samples
    texts: tuple[str, ...] = ()  # for a CLIP-like model to compare the image with
    language: str | None = None
    wants_times: bool = False


@dataclass(frozen=True)
class FieldResult:
    """One field of a structured answer."""

    chosen: int = 0
    probabilities: tuple[float, ...] = ()  # of each option
    text: Tokens = ()


@dataclass(frozen=True)
class Preamble:
    """What a reasoning model wrote before its answer."""

    tokens: Tokens = ()  # with the marks
    thinking: str = ""
    num_thinking_tokens: int = 0
    overlap_chars: int = 0  # of the answer's first token, which end the mark before it
    is_cut: bool = False  # the thinking was closed by force


NO_PREAMBLE = Preamble()


@dataclass(frozen=True)
class GenerateResult:
    id: int
    tokens: Tokens
    finish_reason: Literal["stop", "length"]
    preamble: Preamble = NO_PREAMBLE
    fields: tuple[FieldResult, ...] = ()
    # Those that went through the model: fewer with a cached prefix, and more after a preemption.
    computed_prompt_tokens: int = field(default=0, compare=False)
    logprobs: tuple[TokenLogprob, ...] = ()  # of each of `tokens`, if asked for; one that was fed in has 0

    @property
    def num_new_tokens(self) -> int:
        return self.preamble.num_thinking_tokens + len(self.tokens)


@dataclass(frozen=True)
class ScoreResult:
    id: int
    logprob: float  # summed over the continuation
    logprobs: tuple[TokenLogprob, ...] = ()  # if asked for
    computed_prompt_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class EncodeResult:
    id: int
    vector: "array[float]"  # float32


class Spoken(NamedTuple):
    """A stretch of a window, in seconds from its start. Without times, it is the whole."""

    tokens: Tokens  # from a CTC model, one for each frame
    start: float = 0.0
    end: float = 0.0


@dataclass(frozen=True)
class TranscriptResult:
    id: int
    segments: tuple[Spoken, ...]
    is_cut: bool = False


@dataclass(frozen=True)
class FailedResult:
    """The request has no answer. Other requests are not affected."""

    id: int
    error: str
    finish_reason: Literal["error", "not_finite"] = "error"


@dataclass(frozen=True)
class Partial:
    """More tokens of a streamed answer. One that is redone on another replica starts again at offset 0."""

    id: int
    offset: int
    tokens: Tokens
    preamble: Preamble = NO_PREAMBLE  # at offset 0
    logprobs: tuple[TokenLogprob, ...] = ()


DecodeRequest = GenerateRequest | ScoreRequest  # the kinds that a decoder runs token by token
WholeRequest = EncodeRequest | MediaRequest  # the kinds that are read in one pass, with no cache
Request = DecodeRequest | WholeRequest
Result = GenerateResult | ScoreResult | EncodeResult | TranscriptResult | FailedResult
