"""How an answer is to be written. A job's keys give this, and so does a request's body."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.job.spec.schema import JsonSchema
from gpuplan.job.spec.task import Task

JOB_KEYS = ("max_new_tokens", "thinking_budget", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed")


@dataclass(frozen=True, kw_only=True)
class GenerationParams:
    # As the job keys of these names.
    max_new_tokens: int | None  # None, until a server has chosen
    thinking_budget: int | None
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    stop: tuple[str, ...]
    seed: int | None

    # As the fields of `Sampling` and `GenerateRequest`.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    min_tokens: int = 0
    no_repeat_tokens: int = 0
    stream: bool = False
    continues_prompt: bool = False

    ignore_eos: bool = False
    stop_token_ids: Tokens = ()  # besides the model's own
    grammar: str = ""
    schema: JsonSchema | None = None  # if the grammar is one's

    @classmethod
    def of(cls, task: Task) -> "GenerationParams":
        return cls(**{key: getattr(task, key) for key in JOB_KEYS})
