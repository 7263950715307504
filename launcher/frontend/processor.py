"""A job's model as the supervisor knows it, with no weights: from prompts to requests, and from results to answers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpuplan.job.fields import AnswerField
from gpuplan.job.outputs import Answer
from gpuplan.job.prompts import Prompt, Prompter
from gpuplan.job.spec import Job, Task
from gpuplan.job.tokenizer import answer_text, load_tokenizer, stop_token_ids
from gpuplan.launcher.request import FailedResult, FieldResult, GenerateRequest, GenerateResult, Result, Sampling
from gpuplan.planner.model.checkpoint import Checkpoint, find_model
from gpuplan.planner.model.spec import ModelShape

DECIMALS = 6  # of a mean or a probability; float32 holds no more


@dataclass
class ModelInfo:
    """A model's files, shape and tokenizer."""

    checkpoint: Checkpoint
    shape: ModelShape

    @classmethod
    def of(cls, job: Job, revision: str | None = None) -> "ModelInfo":
        checkpoint = find_model(job.model, revision or job.revision, job.trust_remote_code, job.adapter)
        import transformers

        from gpuplan.planner.model.introspect import read_shape

        transformers.logging.set_verbosity_error()
        return cls(checkpoint, read_shape(checkpoint))

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint.tokenizer_folder, self.checkpoint.trust_remote_code)

    def processor(self, task: Task) -> "RequestProcessor":
        shape, config = self.shape, self.checkpoint.json("config.json")
        prompter = Prompter(task, self.tokenizer, shape.context_tokens, shape.vocab_size, shape.encoder_decoder)
        configs = (self.checkpoint.json("generation_config.json"), config, config.get("text_config") or {})
        return RequestProcessor(prompter, stop_token_ids(self.tokenizer, configs, prompter.chat), task.answer_fields)


@dataclass(frozen=True)
class RequestProcessor:
    """Turns a task's prompts into requests, and the tokens that come back into text."""

    prompter: Prompter
    ends: tuple[int, ...]
    fields: tuple[AnswerField, ...]

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> GenerateRequest:
        """The request for a prompt. Its samples depend on the seed and `identity` alone, not on the row's position."""
        task = self.prompter.task
        seed = run_seed if task.seed is None else task.seed
        own_seed = int.from_bytes(hashlib.blake2b(b"%d:" % seed + identity, digest_size=8).digest(), "little")
        sampling = Sampling(task.temperature, task.top_p, task.top_k, task.repetition_penalty, own_seed)
        form = self.prompter.form if self.fields or self.prompter.form.thinking else None
        return GenerateRequest(id, prompt.tokens, prompt.max_new_tokens, self.ends, task.stop, sampling, form)

    def answer(self, result: Result, prompt: Prompt) -> Answer:
        extra: dict[str, Any] = {"truncated": True} if prompt.truncated else {}
        if isinstance(result, FailedResult):
            return Answer(None, result.finish_reason, len(prompt.tokens), 0, result.error, extra)
        assert isinstance(result, GenerateResult)
        if result.thinking:
            extra["thinking"] = self.text(result.thinking).strip()
        if result.fields:
            extra["fields"] = {f.name: self._value(f, done) for f, done in zip(self.fields, result.fields, strict=True)}
        text = self.text(result.tokens, () if result.fields else self.prompter.task.stop)
        return Answer(text, result.finish_reason, len(prompt.tokens), len(result.thinking + result.tokens), None, extra)

    def _value(self, field: AnswerField, filled: FieldResult) -> tuple[object, ...]:
        """A field's cells: its value, and for a choice its probability, or for an integer its mean."""
        if field.kind == "text":
            return (self.text(filled.text, ("\n", "\r")).strip(),)
        chosen, shares = field.options[filled.chosen], filled.probabilities
        if field.kind == "choice":
            return chosen, round(shares[filled.chosen], DECIMALS)
        return int(chosen), round(sum(int(n) * share for n, share in zip(field.options, shares, strict=True)), DECIMALS)

    def text(self, tokens: Sequence[int], stops: Sequence[str] = ()) -> str:
        return answer_text(self.prompter.tokenizer, tokens, self.ends, stops)
