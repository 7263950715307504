"""From prompts to requests, and from the tokens that come back to text, fields or JSON."""

import copy
import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from gpuplan.errors import BadPrompt
from gpuplan.job.decoding.detokenizer import Detokenizer
from gpuplan.job.decoding.end_tokens import end_tokens
from gpuplan.job.decoding.grammar import check_grammar, vocabulary
from gpuplan.job.decoding.reasoning import THINK
from gpuplan.job.decoding.response_template import parse_reply
from gpuplan.job.decoding.validation import validator_of
from gpuplan.job.output.answers import Answer
from gpuplan.job.output.chunked import joined_answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.prompt.row_prompts import RowPrompts
from gpuplan.job.prompt.tokenizer import decode
from gpuplan.job.spec.fields import AnswerField
from gpuplan.launcher.frontend.api_errors import ApiError, unsupported
from gpuplan.launcher.frontend.generation_params import JOB_KEYS, GenerationParams
from gpuplan.launcher.frontend.generation_settings import GenerationSettings, read_generation_settings
from gpuplan.launcher.frontend.processor import DECIMALS, Processor, ProcessorArgs, log_probability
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
        self.answer_format = self.prompter.answer_format
        self.max_new_tokens = min(self.answer_format.max_tokens, self.prompter.context_tokens or 2**31)
        self.params = replace(GenerationParams.of(self.task), top_logprobs=0 if "logprob" in extras else None)
        self._image_token = image_token
        self._extras = extras
        self.given_keys = given_keys
        if not self.fields and "max_new_tokens" not in given_keys:
            self.unasked_limit = self.task.max_new_tokens

    @classmethod
    def of(cls, args: ProcessorArgs) -> "GenerateProcessor":
        model, shape, checkpoint = args.model, args.model.shape, args.model.checkpoint
        model.check_generates()
        config = checkpoint.json("config.json")
        configs = (checkpoint.json("generation_config.json"), config, config.get("text_config") or {})
        settings = read_generation_settings(checkpoint, shape, end_tokens(model.tokenizer, configs, template=None))
        row_prompts = model.row_prompts(args.task, shape.context_tokens, args.date, forced_start=settings.forced_start)
        return cls(
            row_prompts,
            ends=end_tokens(model.tokenizer, configs, row_prompts.prompter.template),
            settings=settings,
            image_token=shape.tower.image_token if shape.tower else -1,
            extras=args.extras,
            given_keys=args.given_keys,
        )

    @property
    def stops(self) -> tuple[str, ...]:
        return self.params.stop + self.settings.stops

    def with_params(self, params: GenerationParams) -> "GenerateProcessor":
        other = copy.copy(self)
        other.params = params
        other.prompter = self.prompter.with_settings({key: getattr(params, key) for key in JOB_KEYS})
        other.task = other.prompter.task
        other.answer_format = other.prompter.answer_format
        other.row_prompts = self.row_prompts.with_prompter(other.prompter)
        return other

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return self.row_prompts.prompts(rows)

    def prompt_text(self, row: RowInput) -> str:
        return self.row_prompts.text(row)

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> GenerateRequest:
        """Build the request of a table's row, of `llm.generate` or of a server's client."""
        params = self.params
        seed = run_seed if params.seed is None else params.seed
        sampling = Sampling(
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            repetition_penalty=params.repetition_penalty,
            seed=int.from_bytes(hashlib.blake2b(b"%d:" % seed + identity, digest_size=8).digest(), "little"),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=(*self.settings.biases, *params.logit_bias.items()),
            min_p=params.min_p,
        )
        answer_format = prompt.answer_format or self.prompter.answer_format
        if params.grammar:
            answer_format = replace(answer_format, grammar=params.grammar)
        if prompt.continues:  # any thinking lies before the words that it goes on from
            answer_format = replace(answer_format, thinking=None)
        return GenerateRequest(
            id,
            prompt.tokens,
            prompt.max_new_tokens,
            stop_token_ids=params.stop_token_ids if params.ignore_eos else self.ends + params.stop_token_ids,
            stop=() if params.grammar else self.stops,  # it would leave half of a value
            sampling=sampling,
            answer_format=answer_format if answer_format.is_constrained or answer_format.thinking else None,
            min_tokens=params.min_tokens,
            no_repeat_tokens=params.no_repeat_tokens,
            stream=params.stream,
            bans=self.settings.bans,
            continues_prompt=params.continues_prompt,
            top_logprobs=params.top_logprobs,
            images=prompt.images,
            image_token=self._image_token,
        )

    def check_params(self, max_new_tokens: int) -> None:
        """Raise `ApiError` or `BadInput` unless all that a request's body has asked for can be applied."""
        params, vocab_size = self.params, self.prompter.vocab_size
        if max(params.logit_bias, default=0) >= vocab_size:
            raise ApiError(400, f"`logit_bias` holds token {max(params.logit_bias)}, but the model has {vocab_size}.")
        if params.min_tokens > max_new_tokens:
            raise unsupported("min_tokens", f"is more than the answer may have, {max_new_tokens}. Raise `max_tokens`")
        if params.min_tokens and self.stops:
            raise unsupported("min_tokens", "cannot go with a `stop` string, which may come sooner")
        if not params.grammar:
            return
        if self.settings.forced_start:
            raise ApiError(400, "this model begins every answer with a fixed token, so it cannot keep to a format.")
        for name in ("min_tokens", "ignore_eos", "stop_token_ids"):
            if getattr(params, name):
                raise unsupported(name, "cannot go with a fixed format, which says where the answer ends")
        check_grammar(params.grammar, self.tokenizer, "the answer's format")

    def shows_thinking(self, result: Result, prompt: Prompt) -> bool:
        answer_format = self.prompter.answer_format
        is_constrained = answer_format.is_constrained or self.params.grammar
        if not isinstance(result, GenerateResult) or answer_format.thinking or is_constrained or prompt.continues:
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

    def merged(self, results: Sequence[Result], prompts: Sequence[Prompt]) -> Answer:
        pieces = list(map(self._answer, results, prompts))
        return joined_answer(self.task, pieces, [len(prompt.tokens) for prompt in prompts])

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
        elif self.params.grammar:
            text = self.json_text(result.tokens)
            if self.params.schema:
                validator_of(self.params.schema).parse(text)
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
        stops = self.stops + self.prompter.answer_format.stops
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
