"""A job's model as the supervisor knows it, with no weights: from prompts to requests, and from results to answers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from gpuplan.job.detokenizer import CONTEXT_TOKENS, Detokenizer
from gpuplan.job.fields import AnswerField
from gpuplan.job.outputs import Answer
from gpuplan.job.prompts import Prompt, Prompter
from gpuplan.job.response_template import parse_reply
from gpuplan.job.spec import Job, Task
from gpuplan.job.tokenizer import decode, load_tokenizer, stop_token_ids
from gpuplan.launcher.frontend.generation_settings import NO_SETTINGS, GenerationSettings, read_generation_settings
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
        """The tokenizer, with the chat template from wherever the adapter, or else the model, keeps one."""
        checkpoint = self.checkpoint
        tokenizer = load_tokenizer(checkpoint.tokenizer_folder, checkpoint.trust_remote_code)
        for source in filter(None, (checkpoint.adapter, checkpoint)):
            is_tokenizers = source.folder == checkpoint.tokenizer_folder
            if template := (is_tokenizers and tokenizer.chat_template) or source.chat_template:
                tokenizer.chat_template = template
                break
        return tokenizer

    def processor(self, task: Task, date: datetime | None = None) -> "RequestProcessor":
        """`date` is what the chat template takes for today. None is the day of each prompt."""
        shape, checkpoint, tokenizer = self.shape, self.checkpoint, self.tokenizer
        config = checkpoint.json("config.json")
        configs = (checkpoint.json("generation_config.json"), config, config.get("text_config") or {})
        settings = read_generation_settings(checkpoint, shape, stop_token_ids(tokenizer, configs, chat=False))
        prompter = Prompter(
            task, tokenizer, shape.context_tokens, shape.vocab_size, shape.encoder_decoder, settings.forced_start, date
        )
        return RequestProcessor(
            prompter, stop_token_ids(tokenizer, configs, prompter.chat), task.answer_fields, settings
        )


@dataclass(frozen=True)
class RequestProcessor:
    """Turns a task's prompts into requests, and the tokens that come back into text."""

    prompter: Prompter
    ends: tuple[int, ...]
    fields: tuple[AnswerField, ...]
    settings: GenerationSettings = NO_SETTINGS

    @property
    def notes(self) -> list[str]:
        """What the user should know before the first prompt."""
        return [*self.prompter.notes, *self.settings.notes]

    @property
    def max_new_tokens(self) -> int:
        return min(self.prompter.form.max_tokens, self.prompter.context_tokens or 2**31)

    @property
    def stops(self) -> tuple[str, ...]:
        return self.prompter.task.stop + self.settings.stops

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> GenerateRequest:
        """The request for a prompt. Its samples depend on the seed and `identity` alone, not on the row's position."""
        task = self.prompter.task
        seed = run_seed if task.seed is None else task.seed
        own_seed = int.from_bytes(hashlib.blake2b(b"%d:" % seed + identity, digest_size=8).digest(), "little")
        sampling = Sampling(task.temperature, task.top_p, task.top_k, task.repetition_penalty, own_seed)
        form = self.prompter.form if self.fields or self.prompter.form.thinking else None
        return GenerateRequest(
            id, prompt.tokens, prompt.max_new_tokens, self.ends, self.stops, sampling, form, bans=self.settings.bans
        )

    def answer(self, result: Result, prompt: Prompt) -> Answer:
        extra: dict[str, Any] = {"truncated": True} if prompt.truncated else {}
        if isinstance(result, FailedResult):
            return Answer(None, result.finish_reason, len(prompt.tokens), 0, result.error, extra)
        assert isinstance(result, GenerateResult)
        if result.fields:
            extra["fields"] = {f.name: self._value(f, done) for f, done in zip(self.fields, result.fields, strict=True)}
            thinking, text = result.preamble.thinking, self.text(result.tokens)
        else:
            thinking, text = self._thinking_and_text(result, prompt)
        if thinking:
            extra["thinking"] = thinking
        return Answer(text, result.finish_reason, len(prompt.tokens), result.num_new_tokens, None, extra)

    def warning(self, result: GenerateResult) -> str | None:
        """What is amiss, if the answer shows that the model's files do not describe how it writes."""
        tokenizer = self.prompter.tokenizer
        if self._turn_end in result.tokens[:-1]:
            name = decode(tokenizer, [self._turn_end])
            return (
                f"The model ended its turn with {name} and wrote on, since that is not among its `eos_token_id`. "
                f'Add `stop: "{name}"` to the job.'
            )
        if not self.prompter.form.thinking and "<think>" in decode(tokenizer, result.tokens[:CONTEXT_TOKENS]):
            return "The model thinks before it answers. With `thinking_budget: 1024`, that goes to its own column."
        return None

    @cached_property
    def _turn_end(self) -> int:
        """The token that ends the assistant's turn in the chat template, or -1."""
        token = self.prompter.template.turn_end() if self.prompter.template else None
        return -1 if token is None else token

    def _thinking_and_text(self, result: GenerateResult, prompt: Prompt) -> tuple[str, str]:
        preamble = result.preamble
        tokenizer = self.prompter.tokenizer
        # transformers' parser is for whole replies. It would lose all of a run of bytes that ends inside a character.
        if self.prompter.chat and result.tokens and result.tokens[-1] in self.ends:
            parsed = parse_reply(tokenizer, prompt.tokens, preamble.tokens + result.tokens[:-1])
            if parsed and (parsed[0] or not preamble.thinking):
                return parsed
        stops = self.stops + self.prompter.form.stops
        detokenizer = Detokenizer(tokenizer, self.ends, stops, skip_chars=preamble.overlap_chars)
        return preamble.thinking, detokenizer.finish(result.tokens)

    def _value(self, field: AnswerField, filled: FieldResult) -> tuple[object, ...]:
        """A field's cells: its value, and for a choice its probability, or for an integer its mean."""
        if field.kind == "text":
            return (self.text(filled.text, ("\n", "\r")).strip(),)
        chosen, shares = field.options[filled.chosen], filled.probabilities
        if field.kind == "choice":
            return chosen, round(shares[filled.chosen], DECIMALS)
        return int(chosen), round(sum(int(n) * share for n, share in zip(field.options, shares, strict=True)), DECIMALS)

    def text(self, tokens: Sequence[int], stops: Sequence[str] = ()) -> str:
        return Detokenizer(self.prompter.tokenizer, self.ends, stops).finish(tokens)
