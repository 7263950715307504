"""OpenAI's completion, chat and model routes."""

import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BeforeValidator, Field, StrictInt

from gpuplan.job.base_model import listed
from gpuplan.launcher.frontend.workload import SERVED_PROMPT_TOKENS
from gpuplan.launcher.request import GenerateResult, Preamble
from gpuplan.launcher.server.async_client import AsyncPoolClient, RequestStream
from gpuplan.launcher.server.errors import ApiError, Body, parsed
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.reply_stream import ReplyStream

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "logprobs", "echo"), (0,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    "logit_bias": ({},),
    "suffix": ("",),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
}
Tokens = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=16)]


class StreamOptions(Body):
    include_usage: bool | None = None


class SamplingFields(Body):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    stop: Annotated[Stops, BeforeValidator(listed)] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int | None = Field(None, ge=1, le=128)
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include={"temperature", "top_p", "repetition_penalty", "seed"}) | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "top_k": self.top_k and max(0, self.top_k),
            "stop": None if self.stop is None else tuple(self.stop),
        }


class Completion(SamplingFields):
    prompt: str | Tokens | Annotated[list[str | Tokens], Field(min_length=1)]


class TextPart(Body):
    type: Literal["text"]
    text: str


class Turn(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def plain(self) -> tuple[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return self.role.replace("developer", "system"), text


class Chat(SamplingFields):
    messages: list[Turn] = Field(min_length=1, max_length=1000)
    chat_template_kwargs: dict[str, bool | int | str] | None = None


class OpenAI:
    """The routes under /v1."""

    def __init__(self, client: AsyncPoolClient, model: str) -> None:
        self.client = client
        self.model = model
        self.max_prompt_tokens = client.server_limits.input_tokens or SERVED_PROMPT_TOKENS
        self.card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "gpuplan"}
        self.router = APIRouter(prefix="/v1")
        self.router.add_api_route("/models", self.models)
        self.router.add_api_route("/models/{name:path}", self.one_model)
        self.router.add_api_route("/completions", self.complete, methods=["POST"])
        self.router.add_api_route("/chat/completions", self.chat, methods=["POST"])

    async def models(self) -> dict[str, Any]:
        self.client.require_ready()
        return {"object": "list", "data": [self.card]}

    async def one_model(self, name: str) -> dict[str, Any]:
        self.client.require_ready()
        self._check_name(name)
        return self.card

    async def complete(self, http: Request) -> Response:
        self.client.require_ready()
        body = await parsed(http, Completion)
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self._admit(body, len(prompts))
        preprocessor = self.client.preprocessor

        def prepare() -> list[PreparedRequest]:
            groups = (
                preprocessor.completions(p, self.max_prompt_tokens, body.n or 1, **body.settings) for p in prompts
            )
            return list(chain.from_iterable(groups))

        return await self._answer(http, body, await preprocessor.run(prepare))

    async def chat(self, http: Request) -> Response:
        self.client.require_ready()
        body = await parsed(http, Chat)
        self._admit(body, 1)
        if body.messages[-1].role != "user":
            raise ApiError(400, "the last of `messages` must be the user's, for the model to answer.")
        turns = [turn.plain for turn in body.messages]
        arguments = body.chat_template_kwargs or {}
        preprocessor = self.client.preprocessor
        prepared = await preprocessor.run(
            lambda: preprocessor.chats(turns, arguments, self.max_prompt_tokens, body.n or 1, **body.settings)
        )
        return await self._answer(http, body, prepared)

    def _check_name(self, name: str | None) -> None:
        if name and name not in (self.model, os.path.basename(self.model.rstrip("/"))):
            raise ApiError(404, f"this server has the model `{self.model}`, and no other.")

    def _admit(self, body: SamplingFields, prompts: int) -> None:
        self._check_name(body.model)
        body.refuse_unsupported(_UNSUPPORTED)
        self.client.require_room(prompts * (body.n or 1))

    async def _answer(self, http: Request, body: SamplingFields, prepared: list[PreparedRequest]) -> Response:
        head = self._head(body)
        if body.stream:
            prepared = [replace(one, request=replace(one.request, stream=True)) for one in prepared]
            stream = self.client.submit(prepared, http)
            return StreamingResponse(_events(stream, prepared, body, head), media_type="text/event-stream")
        chat = isinstance(body, Chat)
        results = await self.client.submit(prepared, http).results(GenerateResult)
        choices = []
        for index, (question, result) in enumerate(zip(prepared, results, strict=True)):
            text = ReplyStream(question, stripped=chat).take(result)
            said = {"message": _opening(result.preamble) | {"content": text}} if chat else {"text": text}
            choices.append({"index": index, **said, "logprobs": None, "finish_reason": result.finish_reason})
        return JSONResponse(head | {"choices": choices, "usage": _usage(prepared, results, body)})

    def _head(self, body: SamplingFields) -> dict[str, Any]:
        """The fields that a reply, and each chunk of a streamed one, begins with."""
        if not isinstance(body, Chat):
            prefix, kind = "cmpl", "text_completion"
        elif body.stream:
            prefix, kind = "chatcmpl", "chat.completion.chunk"
        else:
            prefix, kind = "chatcmpl", "chat.completion"
        return {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
        }


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.status, **error.more}}


async def _events(
    stream: RequestStream, prepared: Sequence[PreparedRequest], body: SamplingFields, head: dict[str, Any]
) -> AsyncIterator[str]:
    """A streamed reply, as server-sent events."""
    chat = isinstance(body, Chat)
    replies = [ReplyStream(question, stripped=chat) for question in prepared]
    unopened = set(range(len(prepared)))
    results = []
    try:
        async for index, output in stream.follow(GenerateResult):
            text = replies[index].take(output)
            reason = None
            if isinstance(output, GenerateResult):
                results.append(output)
                reason = output.finish_reason
            opening = _opening(output.preamble) if chat and index in unopened else {}
            if not (text or reason or opening):
                continue
            unopened.discard(index)
            said = {"delta": opening | {"content": text}} if chat else {"text": text}
            yield _event(head | {"choices": [{"index": index, **said, "logprobs": None, "finish_reason": reason}]})
    except ApiError as error:
        yield _event(error_body(error))
        return
    if body.stream_options and body.stream_options.include_usage:
        yield _event(head | {"choices": [], "usage": _usage(prepared, results, body)})
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _opening(preamble: Preamble) -> dict[str, str]:
    """What an assistant's message holds before its content."""
    if not preamble.thinking:
        return {"role": "assistant"}
    return {"role": "assistant", "reasoning_content": preamble.thinking}


def _usage(
    prepared: Sequence[PreparedRequest], results: Sequence[GenerateResult], body: SamplingFields
) -> dict[str, int]:
    read = sum(len(one.request.prompt) for one in prepared) // (body.n or 1)
    written = sum(result.num_new_tokens for result in results)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
