"""OpenAI's completion, chat and model routes."""

import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BeforeValidator, Field, StrictInt

from gpuplan.job.base_model import listed
from gpuplan.launcher.frontend.workload import SERVED_PROMPT_TOKENS
from gpuplan.launcher.request import Result
from gpuplan.launcher.server.async_client import AsyncPoolClient, RequestStream
from gpuplan.launcher.server.detokenizer import IncrementalDetokenizer
from gpuplan.launcher.server.errors import ApiError, Body, parsed
from gpuplan.launcher.server.preprocess import PreparedRequest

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
    def __init__(self, pool_client: AsyncPoolClient, model: str) -> None:
        self.pool_client, self.model, self.most = (
            pool_client,
            model,
            pool_client.server_limits.input_tokens or SERVED_PROMPT_TOKENS,
        )
        self.card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "gpuplan"}
        self.router = APIRouter(prefix="/v1")
        self.router.add_api_route("/models", self.models)
        self.router.add_api_route("/models/{name:path}", self.one_model)
        self.router.add_api_route("/completions", self.complete, methods=["POST"])
        self.router.add_api_route("/chat/completions", self.chat, methods=["POST"])

    async def models(self) -> dict[str, Any]:
        self.pool_client.require_ready()
        return {"object": "list", "data": [self.card]}

    async def one_model(self, name: str) -> dict[str, Any]:
        self.pool_client.require_ready()
        self._check_name(name)
        return self.card

    async def complete(self, http: Request) -> Response:
        self.pool_client.require_ready()
        body, preprocessor = await parsed(http, Completion), self.pool_client.preprocessor
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self._admit(body, len(prompts))
        questions = await preprocessor.of(
            lambda: [q for p in prompts for q in preprocessor.completions(p, self.most, body.n or 1, **body.settings)]
        )
        return await self._answer(http, body, questions)

    async def chat(self, http: Request) -> Response:
        self.pool_client.require_ready()
        body, preprocessor = await parsed(http, Chat), self.pool_client.preprocessor
        self._admit(body, 1)
        if body.messages[-1].role != "user":
            raise ApiError(400, "the last of `messages` must be the user's, for the model to answer.")
        turns, arguments = [turn.plain for turn in body.messages], body.chat_template_kwargs or {}
        questions = await preprocessor.of(
            lambda: preprocessor.chats(turns, arguments, self.most, body.n or 1, **body.settings)
        )
        return await self._answer(http, body, questions)

    def _check_name(self, name: str | None) -> None:
        if name and name not in (self.model, os.path.basename(self.model.rstrip("/"))):
            raise ApiError(404, f"this server has the model `{self.model}`, and no other.")

    def _admit(self, body: SamplingFields, prompts: int) -> None:
        self._check_name(body.model)
        body.refuse_unsupported(_UNSUPPORTED)
        self.pool_client.require_room(prompts * (body.n or 1))

    async def _answer(self, http: Request, body: SamplingFields, questions: list[PreparedRequest]) -> Response:
        chat = isinstance(body, Chat)
        head = {
            "id": f"{'chat' * chat}cmpl-{secrets.token_hex(12)}",
            "object": ("chat.completion" + ".chunk" * bool(body.stream)) if chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }
        if body.stream:
            ticket = self.pool_client.submit(
                [replace(q, request=replace(q.request, stream=True)) for q in questions], http
            )
            return StreamingResponse(_events(ticket, body, head), media_type="text/event-stream")
        results = await self.pool_client.submit(questions, http).results()
        choices = []
        for at, (question, result) in enumerate(zip(questions, results, strict=True)):
            text = IncrementalDetokenizer(question, stripped=chat).take(result)
            said = {"message": _opening(question, result.thinking) | {"content": text}} if chat else {"text": text}
            choices.append({"index": at, **said, "logprobs": None, "finish_reason": result.finish_reason})
        return JSONResponse(head | {"choices": choices, "usage": _usage(questions, results, body)})


def error_body(refusal: ApiError) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.status, **refusal.more}}


async def _events(ticket: RequestStream, body: SamplingFields, head: dict[str, Any]) -> AsyncIterator[str]:
    chat = isinstance(body, Chat)
    streams = [IncrementalDetokenizer(question, stripped=chat) for question in ticket.questions]
    unopened, results = set(range(len(streams))), []
    try:
        async for at, letter in ticket.follow():
            text, reason = streams[at].take(letter), None
            if isinstance(letter, Result):
                results.append(letter)
                reason = letter.finish_reason
            opening = _opening(ticket.questions[at], letter.thinking) if chat and at in unopened else {}
            if not (text or reason or opening):
                continue
            unopened.discard(at)
            said = {"delta": opening | {"content": text}} if chat else {"text": text}
            yield _event(head | {"choices": [{"index": at, **said, "logprobs": None, "finish_reason": reason}]})
    except ApiError as refusal:
        yield _event(error_body(refusal))
        return
    if body.stream_options and body.stream_options.include_usage:
        yield _event(head | {"choices": [], "usage": _usage(ticket.questions, results, body)})
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _opening(question: PreparedRequest, thinking: Sequence[int]) -> dict[str, str]:
    return {"role": "assistant"} | (
        {"reasoning_content": question.processor.text(thinking).strip()} if thinking else {}
    )


def _usage(questions: Sequence[PreparedRequest], results: Sequence[Result], body: SamplingFields) -> dict[str, int]:
    read = sum(len(question.request.prompt) for question in questions) // (body.n or 1)
    written = sum(len(result.thinking) + len(result.tokens) for result in results)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
