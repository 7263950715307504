"""`kind: generate`: from prompts to requests, and from the tokens that come back to text, fields or JSON."""

import copy
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuplan.errors import BadPrompt
from gpuplan.job.answers import Answer
from gpuplan.job.detokenizer import Detokenizer
from gpuplan.job.fields import AnswerField
from gpuplan.job.grammar import vocabulary
from gpuplan.job.inputs import RowInput
from gpuplan.job.prompts import Prompt
from gpuplan.job.reasoning import THINK
from gpuplan.job.response_template import parse_reply
from gpuplan.job.row_prompts import RowPrompts
from gpuplan.job.tokenizer import decode
from gpuplan.job.validation import validator_of
from gpuplan.launcher.frontend.generation_settings import GenerationSettings
from gpuplan.launcher.frontend.processor import DECIMALS, Processor, log_probability
from gpuplan.launcher.request import FieldResult, GenerateRequest, GenerateResult, Result, Sampling

OPENING_TOKENS = 12  # within which an answer has opened its thinking, if it is to


class GenerateProcessor(Processor):
    def __init__(
        self,
        row_prompts: RowPrompts,
        *,
        ends: tuple[int, ...],
        settings: GenerationSettings,
        image_token: int,
        extras: Sequence[str],
        given_keys: Collection[str] = (),
    ) -> None:
        """`given_keys` are those of the task that the user has set."""
        self.row_prompts = row_prompts
        self.prompter = row_prompts.prompter
        super().__init__(self.prompter.task, self.prompter.tokenizer, self.prompter.notes, self.prompter.warnings)
        self.ends = ends
        self.settings = settings
        self.fields = self.task.answer_fields
        self.form = self.prompter.form
        self.max_new_tokens = min(self.form.max_tokens, self.prompter.context_tokens or 2**31)
        self._image_token = image_token
        self._extras = extras
        self.given_keys = given_keys

    @property
    def stops(self) -> tuple[str, ...]:
        return self.task.stop + self.settings.stops

    def with_settings(self, settings: Mapping[str, Any]) -> "GenerateProcessor":
        """A copy with other sampling keys, and another length or format of answer."""
        other = copy.copy(self)
        other.prompter = self.prompter.with_settings(settings)
        other.task = other.prompter.task
        other.form = other.prompter.form
        other.row_prompts = self.row_prompts.with_prompter(other.prompter)
        return other

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return self.row_prompts.prompts(rows)

    def prompt_text(self, row: RowInput) -> str:
        return self.row_prompts.text(row)

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> GenerateRequest:
        task = self.task
        seed = run_seed if task.seed is None else task.seed
        own_seed = int.from_bytes(hashlib.blake2b(b"%d:" % seed + identity, digest_size=8).digest(), "little")
        form = prompt.form or self.prompter.form
        if prompt.continues:  # any thinking lies before the words that it goes on from
            form = replace(form, thinking=None)
        return GenerateRequest(
            id,
            prompt.tokens,
            prompt.max_new_tokens,
            self.ends,
            self.stops,
            Sampling(
                task.temperature,
                task.top_p,
                task.top_k,
                task.repetition_penalty,
                own_seed,
                logit_bias=self.settings.biases,
            ),
            form if form.is_constrained or form.thinking else None,
            bans=self.settings.bans,
            top_logprobs=0 if "logprob" in self._extras else None,
            images=prompt.images,
            image_token=self._image_token,
        )

    def judged(self, answer: Answer) -> Answer:
        """An answer fails at a limit that the job never set, and keeps its text."""
        limit = self.task.max_new_tokens
        is_at_limit = answer.finish_reason == "length" and answer.new_tokens >= limit and not self.fields
        if answer.error or not is_at_limit or "max_new_tokens" in self.given_keys:
            return answer
        cure = f"raise `max_new_tokens`, or set it to {limit} to accept that"
        return replace(answer, error=f"the answer was cut off at the default of {limit} tokens: {cure}")

    def shows_thinking(self, result: Result, prompt: Prompt) -> bool:
        form = self.prompter.form
        if not isinstance(result, GenerateResult) or form.thinking or form.is_constrained or prompt.continues:
            return False
        return decode(self.tokenizer, result.tokens[:OPENING_TOKENS]).lstrip().startswith(THINK.open.text)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, GenerateResult)
        cut = {"thinking_cut": True} if result.preamble.is_cut else {}
        try:
            text, extra = self._read(result, prompt)
        except ValueError as error:
            return Answer(None, result.finish_reason, new_tokens=result.num_new_tokens, error=str(error), extra=cut)
        return Answer(text, result.finish_reason, new_tokens=result.num_new_tokens, extra=extra | cut)

    def _read(self, result: GenerateResult, prompt: Prompt) -> tuple[str, dict[str, Any]]:
        """An answer's text and all else in it. Raises `ValueError` if it is not what was asked for."""
        extra: dict[str, Any] = {}
        thinking = result.preamble.thinking
        if self.task.schema is not None:
            if result.finish_reason == "length":
                raise ValueError(
                    f"the answer was not whole after {len(result.tokens)} tokens: raise `max_new_tokens`, "
                    "or bound the schema's strings and lists with `maxLength` and `maxItems`"
                )
            text = self.json_text(result.tokens)
            extra["value"] = validator_of(self.task.schema).parse(text)
        elif prompt.form and prompt.form.grammar:
            text = self.json_text(result.tokens)
        elif result.fields:
            text = self.text(result.tokens)
            extra |= self._field_values(prompt.fields or self.fields, result.fields)
        else:
            thinking, text = self._thinking_and_text(result, prompt)
        if thinking:
            extra["thinking"] = thinking
        if "logprob" in self._extras:
            choices = [field.probabilities[field.chosen] for field in result.fields if field.probabilities]
            logprobs = [token.logprob for token in result.logprobs]
            extra["logprob"] = math.fsum([*logprobs, *map(log_probability, choices)])
        return text, extra

    def json_text(self, tokens: Sequence[int]) -> str:
        """An answer's text as its grammar has read it."""
        return vocabulary(self.tokenizer).decode_str(list(tokens))

    def _field_values(self, fields: Sequence[AnswerField], results: Sequence[FieldResult]) -> dict[str, Any]:
        pairs = list(zip(fields, results, strict=True))
        values: dict[str, Any] = {"fields": {field.name: self._value(field, filled) for field, filled in pairs}}
        if "probabilities" in self._extras:
            values["probabilities"] = {
                field.name: {o: round(p, DECIMALS) for o, p in zip(field.options, filled.probabilities, strict=True)}
                for field, filled in pairs
                if field.options
            }
        return values

    def _thinking_and_text(self, result: GenerateResult, prompt: Prompt) -> tuple[str, str]:
        preamble = result.preamble
        tokenizer = self.prompter.tokenizer
        # transformers' parser is for whole replies. It would lose all of a run of bytes that ends inside a character.
        if self.prompter.chat and not prompt.continues and result.tokens and result.tokens[-1] in self.ends:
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
        if field.kind == "number":
            return (field.number_in(self.json_text(filled.text)),)
        chosen, shares = field.options[filled.chosen], filled.probabilities
        if field.kind == "choice":
            return chosen, round(shares[filled.chosen], DECIMALS)
        return int(chosen), round(sum(int(n) * share for n, share in zip(field.options, shares, strict=True)), DECIMALS)

    def text(self, tokens: Sequence[int], stops: Sequence[str] = ()) -> str:
        return Detokenizer(self.prompter.tokenizer, self.ends, stops).finish(tokens)
