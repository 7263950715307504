"""Rows that are requests in an OpenAI batch file. Each has settings of its own, and a key that the job sets wins."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.answers import Answer
from gpuplan.job.inputs import REQUEST_CELL, RowInput
from gpuplan.job.prompts import Prompt
from gpuplan.job.task import Task
from gpuplan.job.validation import validator_of
from gpuplan.launcher.frontend.api_errors import ApiError, invalid_body, unsupported
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.openai_requests import ChatCompletion
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.frontend.request_extras import NO_EXTRAS, Extras
from gpuplan.launcher.request import Request, Result

_TURN_ARGUMENTS = ("add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, kw_only=True)
class _RequestPrompt(Prompt):
    processor: GenerateProcessor  # with the row's settings
    extras: Extras
    has_own_limit: bool


class BatchFileProcessor(Processor):
    """Hands each row to a processor that has its settings. A row with one that cannot be applied fails."""

    def __init__(self, base: GenerateProcessor, processor_of: Callable[[Task], GenerateProcessor]) -> None:
        """`base` is the job's own."""
        super().__init__(base.task, base.tokenizer, base.notes, base.warnings)
        self.form = base.form
        self.max_new_tokens = base.max_new_tokens
        self._base = base
        self._with_prompt_keys = functools.lru_cache(maxsize=64)(
            lambda keys: processor_of(base.task.model_copy(update=json.loads(keys)))
        )

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        prompts: list[Prompt | BadPrompt] = []
        for row in rows:
            try:
                prompts.append(self._prompt(row))
            except (ApiError, BadInput, BadPrompt) as error:
                prompts.append(BadPrompt(str(error).removesuffix(".")))
        return prompts

    def prompt_text(self, row: RowInput) -> str:
        return self._base.prompt_text(row)

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> Request:
        assert isinstance(prompt, _RequestPrompt)
        return prompt.extras.applied_to(prompt.processor.request(id, prompt, identity, run_seed))

    def judged(self, answer: Answer) -> Answer:
        return answer if "has_own_limit" in answer.extra else self._base.judged(answer)

    def shows_thinking(self, result: Result, prompt: Prompt) -> bool:
        assert isinstance(prompt, _RequestPrompt)
        return not prompt.extras.grammar and prompt.processor.shows_thinking(result, prompt)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(prompt, _RequestPrompt)
        answer = prompt.processor.answer(result, prompt)
        if prompt.extras.schema and not answer.error:
            try:
                validator_of(prompt.extras.schema).parse(answer.text or "")
            except ValueError as error:
                answer = replace(answer, text=None, error=str(error))
        return replace(answer, extra=answer.extra | {"has_own_limit": True}) if prompt.has_own_limit else answer

    def _prompt(self, row: RowInput) -> _RequestPrompt:
        processor, extras, settings = self._base, NO_EXTRAS, {}
        if REQUEST_CELL in row.cells:
            body = self._body(row.cells[REQUEST_CELL])
            extras = replace(body.extras(), top_logprobs=None)
            if self.task.fields or self.task.schema is not None:
                extras = replace(extras, grammar="", schema=None)
            given = self._base.given_keys
            settings = {key: value for key, value in body.settings.items() if value is not None and key not in given}
            processor = self._with_prompt_keys(json.dumps(self._prompt_keys(body, extras))).with_settings(settings)
        prompt = processor.row_prompts.prompt(row)
        extras.check(processor, prompt.max_new_tokens)
        form = prompt.form or processor.prompter.form
        fields: dict[str, Any] = vars(prompt) | {"form": replace(form, grammar=extras.grammar or form.grammar)}
        return _RequestPrompt(**fields, processor=processor, extras=extras, has_own_limit="max_new_tokens" in settings)

    def _body(self, settings: str) -> ChatCompletion:
        try:
            body = ChatCompletion.model_validate(json.loads(settings) | {"messages": [{"role": "assistant"}]})
        except ValidationError as error:
            raise invalid_body(error) from None
        body.check_fields()
        if body.tools and body.tool_choice != "none" and "tools" not in self.task.template_args:
            raise unsupported("tools", "cannot be called in a table. Send these requests to `gpuplan serve`")
        if (body.n or 1) > 1 and "n" not in self._base.given_keys:
            raise unsupported("n", "needs a column for each answer. Set `n` in the job")
        return body

    def _prompt_keys(self, body: ChatCompletion, extras: Extras) -> dict[str, Any]:
        """The task's keys that the request changes, and that a prompt depends on."""
        arguments = body.template_arguments(self.tokenizer)
        if body.add_generation_prompt is None and body.continue_final_message is None:
            arguments = {name: value for name, value in arguments.items() if name not in _TURN_ARGUMENTS}
        keys: dict[str, Any] = {"template_args": arguments | self.task.template_args}
        return keys | ({"schema": body.response_schema} if extras.schema and body.response_schema else {})
