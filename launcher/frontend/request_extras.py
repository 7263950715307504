"""What a request in OpenAI's form may ask of an answer, and a job's keys cannot."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpuplan.job.grammar import check_grammar
from gpuplan.job.schema import JsonSchema
from gpuplan.job.tokenizer import Tokens
from gpuplan.launcher.frontend.api_errors import ApiError, unsupported
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.request import GenerateRequest


@dataclass(frozen=True)
class Extras:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str = ""
    schema: JsonSchema | None = None  # if the grammar is one's
    top_logprobs: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Tokens = ()

    def check(self, processor: GenerateProcessor, max_new_tokens: int) -> None:
        """Raise `ApiError` or `BadInput` unless all of them can be applied."""
        vocab_size = processor.prompter.vocab_size
        if max(self.logit_bias, default=0) >= vocab_size:
            raise ApiError(400, f"`logit_bias` holds token {max(self.logit_bias)}, but the model has {vocab_size}.")
        if self.min_tokens > max_new_tokens:
            raise unsupported("min_tokens", f"is more than the answer may have, {max_new_tokens}. Raise `max_tokens`")
        if self.min_tokens and processor.stops:
            raise unsupported("min_tokens", "cannot go with a `stop` string, which may come sooner")
        if not self.grammar:
            return
        if processor.settings.forced_start:
            raise ApiError(400, "this model begins every answer with a fixed token, so it cannot keep to a format.")
        for name in ("min_tokens", "ignore_eos", "stop_token_ids"):
            if getattr(self, name):
                raise unsupported(name, "cannot go with a fixed format, which says where the answer ends")
        check_grammar(self.grammar, processor.tokenizer, "the answer's format")

    def applied_to(self, request: GenerateRequest) -> GenerateRequest:
        biases = (*request.sampling.logit_bias, *self.logit_bias.items())
        return replace(
            request,
            sampling=replace(request.sampling, logit_bias=biases, **self.sampling),
            stop=() if self.grammar else request.stop,  # it would leave half of a value
            top_logprobs=request.top_logprobs if self.top_logprobs is None else self.top_logprobs,
            min_tokens=self.min_tokens,
            stop_token_ids=(*(() if self.ignore_eos else request.stop_token_ids), *self.stop_token_ids),
        )


NO_EXTRAS = Extras()
