"""One chat request's choices, with its tools and its format."""

import json
from dataclasses import replace
from typing import Any

from starlette.requests import Request as Http

from gpuplan.job.prompt.chats import Chat
from gpuplan.job.spec.schema import JsonSchema, json_grammar, schema_request
from gpuplan.launcher.frontend.api_errors import ApiError, FieldError
from gpuplan.launcher.frontend.generation_params import GenerationParams
from gpuplan.launcher.frontend.openai_requests import ChatCompletion
from gpuplan.launcher.request import GenerateResult
from gpuplan.launcher.server.async_client import AsyncPoolClient
from gpuplan.launcher.server.call_formats import ToolCall
from gpuplan.launcher.server.openai_replies import ChatChoice
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.tools import Toolbox


class ChatRequest:
    """It is made on the tokenizer's thread.

    Where the model may choose between words and calls, it first writes freely, in the format that it was trained on. A
    call that breaks a `strict` tool's schema, or words that must follow a format, are then asked again under a grammar.
    """

    def __init__(
        self, client: AsyncPoolClient, body: ChatCompletion, params: GenerationParams, max_prompt_tokens: int
    ) -> None:
        self._client = client
        self._body = body
        self._params = params
        self._max_prompt_tokens = max_prompt_tokens
        preprocessor = client.preprocessor
        prompter = preprocessor.raw.prompter
        self._toolbox = toolbox = Toolbox(body, prompter.tokenizer, preprocessor.uses_template)
        if prompter.spells_special_token(json.dumps(toolbox.template_arguments, ensure_ascii=False)):
            raise FieldError("tools", "`tools` spell one of the model's special tokens. Reword them.")
        messages = [message | {"content": ""} if _is_silent(message) else message for message in body.messages]
        self._chat = Chat.of(toolbox.messages(messages), ())
        if body.response_schema and not toolbox.must_call:
            self._chat.add_paragraph(schema_request(body.response_schema))
        self._arguments = body.template_arguments(prompter.tokenizer) | toolbox.template_arguments

        self._may_call_or_format = bool(toolbox.functions and params.grammar and not toolbox.must_call)
        if toolbox.must_call:
            params = self._held_to(toolbox.call_schema())
        elif self._may_call_or_format:
            self._prepared(params)  # so that a format that cannot be enforced is refused now
            params = replace(params, grammar="", schema=None, stream=False)
        self.choices = [ChatChoice(one, toolbox, body) for one in self._prepared(params, body.n or 1)]

    async def settled(self, index: int, result: GenerateResult, http: Http) -> GenerateResult:
        """A choice's final result. Its entry in `choices` may be replaced."""
        choice, toolbox = self.choices[index], self._toolbox
        if not toolbox.functions or toolbox.must_call:
            return result
        _, calls = toolbox.calls_in("", choice.prepared.request, result)
        if not calls and self._may_call_or_format:
            prepared, result = await self._ask(self._params, http)
            self.choices[index] = ChatChoice(prepared, None, self._body)
        choice.mended_calls = [await self._mended(call, http) for call in calls]
        return result

    async def _mended(self, call: ToolCall, http: Http) -> ToolCall:
        if not self._toolbox.breaks_its_schema(call):
            return call
        prepared, result = await self._ask(self._held_to(self._toolbox.call_schema([call.name])), http)
        _, calls = self._toolbox.calls_in(prepared.text(result), prepared.request, result)
        if not calls:
            raise ApiError(500, f"there is no answer: the model wrote no whole call to `{call.name}` in its schema.")
        return calls[0]

    async def _ask(self, params: GenerationParams, http: Http) -> tuple[PreparedRequest, GenerateResult]:
        (prepared,) = await self._client.preprocessor.run(lambda: self._prepared(replace(params, stream=False)))
        (result,) = await self._client.submit([prepared], http).results(GenerateResult)
        return prepared, result

    def _held_to(self, schema: JsonSchema) -> GenerationParams:
        return replace(self._params, grammar=json_grammar(schema), schema=schema)

    def _prepared(self, params: GenerationParams, n: int = 1) -> list[PreparedRequest]:
        return self._client.preprocessor.chats(self._chat, self._arguments, self._max_prompt_tokens, n, params)


def _is_silent(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" and message.get("content") is None
