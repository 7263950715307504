"""Rows that are requests in an OpenAI batch file. Each has settings of its own, and a key that the job sets wins."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import REQUEST_CELL, RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.launcher.frontend.api_errors import ApiError, invalid_body, unsupported
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.generation_params import JOB_KEYS, GenerationParams
from gpuplan.launcher.frontend.openai_requests import ChatCompletion
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.request import Request, Result

_TURN_ARGUMENTS = ("add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, kw_only=True)
class _RequestPrompt(Prompt):
    processor: GenerateProcessor  # with the row's settings
    has_own_limit: bool


class BatchFileProcessor(Processor):
    """Hands each row to a processor that has its settings. A row with one that cannot be applied fails."""

    def __init__(self, args: ProcessorArgs) -> None:
        base = GenerateProcessor.of(args)
        super().__init__(base.task, base.tokenizer, base.notes, base.warnings)
        self.answer_format = base.answer_format
        self.max_new_tokens = base.max_new_tokens
        self.unasked_limit = base.unasked_limit
        self._base = base
        self._with_prompt_keys = functools.lru_cache(maxsize=64)(
            lambda keys: GenerateProcessor.of(replace(args, task=args.task.model_copy(update=json.loads(keys))))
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
        return prompt.processor.request(id, prompt, identity, run_seed)

    def shows_thinking(self, result: Result, prompt: Prompt) -> bool:
        assert isinstance(prompt, _RequestPrompt)
        return prompt.processor.shows_thinking(result, prompt)

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(prompt, _RequestPrompt)
        answer = prompt.processor.answer(result, prompt)
        return replace(answer, extra=answer.extra | {"has_own_limit": True}) if prompt.has_own_limit else answer

    def _prompt(self, row: RowInput) -> _RequestPrompt:
        processor, has_own_limit = self._base, False
        if REQUEST_CELL in row.cells:
            body = self._body(row.cells[REQUEST_CELL])
            params = self._params(body)
            processor = self._with_prompt_keys(json.dumps(self._prompt_keys(body, params))).with_params(params)
            has_own_limit = "max_new_tokens" in body.job_keys and "max_new_tokens" not in self._base.given_keys
        prompt = processor.row_prompts.prompt(row)
        processor.check_params(prompt.max_new_tokens)
        return _RequestPrompt(**vars(prompt), processor=processor, has_own_limit=has_own_limit)

    def _params(self, body: ChatCompletion) -> GenerationParams:
        """The row's own, but for what the job has set."""
        of_job = self._base.params
        kept = ["top_logprobs", *(key for key in JOB_KEYS if key in self._base.given_keys)]
        if self.task.fields or self.task.schema is not None:
            kept += ["grammar", "schema"]
        return replace(body.params(of_job), **{name: getattr(of_job, name) for name in kept})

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

    def _prompt_keys(self, body: ChatCompletion, params: GenerationParams) -> dict[str, Any]:
        """The task's keys that the request changes, and that a prompt depends on."""
        arguments = body.template_arguments(self.tokenizer)
        if body.add_generation_prompt is None and body.continue_final_message is None:
            arguments = {name: value for name, value in arguments.items() if name not in _TURN_ARGUMENTS}
        keys: dict[str, Any] = {"template_args": arguments | self.task.template_args}
        return keys | ({"schema": body.response_schema} if params.schema and body.response_schema else {})
