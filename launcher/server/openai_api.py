"""OpenAI's completion, chat, embedding and model routes."""

import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from gpuplan.job.answers import packed_vector
from gpuplan.job.chats import Chat
from gpuplan.job.grammar import vocabulary
from gpuplan.job.schema import schema_request
from gpuplan.job.tokenizer import Tokens, decode
from gpuplan.launcher.frontend.workload import SERVED_PROMPT_TOKENS
from gpuplan.launcher.request import GenerateResult, Partial, PoolResult, ScoreResult, TokenLogprob
from gpuplan.launcher.server.async_client import AsyncPoolClient
from gpuplan.launcher.server.errors import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    ApiError,
    FieldError,
    parsed,
    unsupported,
)
from gpuplan.launcher.server.openai_replies import ChatChoice, Choice, CompletionChoice, Json, error_body
from gpuplan.launcher.server.openai_requests import UNSUPPORTED, ChatCompletion, Completion, Embeddings, SamplingFields
from gpuplan.launcher.server.preprocess import Extras, PreparedRequest
from gpuplan.launcher.server.tools import Toolbox

Outputs = AsyncIterator[tuple[int, Partial | GenerateResult]]  # each with its choice's index


class OpenAI:
    """The routes under /v1."""

    def __init__(self, client: AsyncPoolClient, model: str) -> None:
        self.client = client
        self.model = model
        self.max_prompt_tokens = client.server_limits.input_tokens or SERVED_PROMPT_TOKENS
        self.card = {"id": model, "root": model, "object": "model", "created": int(time.time()), "owned_by": "gpuplan"}
        self.router = APIRouter(prefix="/v1")
        self.router.add_api_route("/models", self.models)
        self.router.add_api_route("/models/{name:path}", self.one_model)
        self.router.add_api_route("/completions", self.complete, methods=["POST"])
        self.router.add_api_route("/chat/completions", self.chat, methods=["POST"])
        self.router.add_api_route("/embeddings", self.embed, methods=["POST"])

    async def models(self) -> Json:
        self.client.require_ready()
        return {"object": "list", "data": [self.card]}

    async def one_model(self, name: str) -> Json:
        self.client.require_ready()
        self._check_name(name)
        return self.card

    async def complete(self, http: Request) -> Response:
        self.client.require_ready()
        body = await parsed(http, Completion)
        self._admit(body, len(body.prompts))
        body.refuse_unsupported(
            {"tools": ([],), "top_logprobs": (0,), "reasoning_effort": (), "add_special_tokens": (True,)}
        )
        if body.max_tokens == 0 and not body.echo:
            raise FieldError("max_tokens", "`max_tokens` may be 0 only with `echo`.")
        groups = await self.client.preprocessor.run(lambda: self._prepare_completions(body))
        choices = []
        scored = await self._scored_prompts(http, body, [group[0].request.prompt for group in groups])
        for prompt, group, logprobs in zip(body.prompts, groups, scored, strict=True):
            text = prompt if isinstance(prompt, str) else decode(group[0].processor.tokenizer, prompt)
            choices += [CompletionChoice(one, text if body.echo else "", logprobs) for one in group]
        return await self._answer(http, body, choices)

    async def chat(self, http: Request) -> Response:
        self.client.require_ready()
        preprocessor = self.client.preprocessor
        max_bytes = MAX_BODY_BYTES_WITH_IMAGES if preprocessor.takes_images else MAX_BODY_BYTES
        body = await parsed(http, ChatCompletion, max_bytes)
        self._admit(body, 1)
        body.refuse_unsupported({"echo": (False,), "add_special_tokens": (False,)})
        return await self._answer(http, body, await preprocessor.run(lambda: self._prepare_chat(body)))

    async def embed(self, http: Request) -> Response:
        self.client.require_ready()
        body = await parsed(http, Embeddings)
        self._check_name(body.model)
        body.refuse_unsupported(UNSUPPORTED | {"normalize": (), "messages": (), "add_special_tokens": (True,)})
        self.client.require_room(len(body.texts))
        preprocessor = self.client.preprocessor
        prepared = await preprocessor.run(lambda: preprocessor.embeddings(body.texts, self.max_prompt_tokens))
        vectors = [result.vector for result in await self.client.submit(prepared, http).results(PoolResult)]
        if body.dimensions not in (None, len(vectors[0])):
            raise unsupported("dimensions", f"can only be this model's own, {len(vectors[0])}")
        encoded = (packed_vector(v.tobytes()) if body.encoding_format == "base64" else v.tolist() for v in vectors)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(encoded)]
        read = sum(one.request.num_prompt_tokens for one in prepared)
        usage = {"prompt_tokens": read, "total_tokens": read}
        return JSONResponse({"object": "list", "model": self.model, "data": data, "usage": usage})

    def _check_name(self, name: str | None) -> None:
        if name and name not in (self.model, os.path.basename(self.model.rstrip("/"))):
            message = f"this server has the model `{self.model}`, and no other."
            raise FieldError("model", message, "model_not_found", status=404)

    def _admit(self, body: SamplingFields, prompts: int) -> None:
        self._check_name(body.model)
        body.refuse_unsupported(UNSUPPORTED)
        self.client.require_room(prompts * (body.n or 1))

    def _extras(self, body: SamplingFields) -> Extras:
        if body.num_top_logprobs is not None:
            try:
                vocabulary(self.client.preprocessor.model.tokenizer)  # built now, and not on the event loop
            except ValueError:
                raise unsupported(
                    "logprobs", "needs each token's bytes, which this model's tokenizer does not give"
                ) from None
        return body.extras()

    def _prepare_completions(self, body: Completion) -> list[list[PreparedRequest]]:
        """Each prompt's requests."""
        prepare, extras = self.client.preprocessor.completions, self._extras(body)
        groups = (
            prepare(prompt, self.max_prompt_tokens, body.n or 1, extras, **body.settings) for prompt in body.prompts
        )
        return [_streamed_if_asked(group, body) for group in groups]

    async def _scored_prompts(
        self, http: Request, body: Completion, prompts: Sequence[Tokens]
    ) -> list[list[TokenLogprob]]:
        """The log-probability of each prompt's every token, if `echo` and `logprobs` ask for that."""
        preprocessor, num_top = self.client.preprocessor, body.num_top_logprobs
        if not body.echo or num_top is None:
            return [[] for _ in prompts]
        if preprocessor.model.shape.encoder_decoder:
            raise unsupported("echo", "cannot go with `logprobs`, since an encoder-decoder does not predict its prompt")
        longer = [list(prompt) for prompt in prompts if len(prompt) > 1]
        prepared = await preprocessor.run(lambda: [preprocessor.score(p[:1], p[1:], len(p), num_top) for p in longer])
        results = iter(await self.client.submit(prepared, http).results(ScoreResult))
        return [[TokenLogprob(p[0], 0.0), *(next(results).logprobs if len(p) > 1 else ())] for p in prompts]

    def _prepare_chat(self, body: ChatCompletion) -> list[ChatChoice]:
        preprocessor = self.client.preprocessor
        prompter = preprocessor.raw.prompter
        toolbox, extras = Toolbox(body, prompter.tokenizer, preprocessor.uses_template), self._extras(body)
        if toolbox.functions and extras.grammar and not toolbox.must_call:
            raise unsupported(
                "tools", "could never be called in a fixed format. Send `tool_choice`: `none` or `required`"
            )
        if prompter.spells_special_token(json.dumps(toolbox.template_arguments, ensure_ascii=False)):
            raise FieldError("tools", "`tools` spell one of the model's special tokens. Reword them.")
        messages = [message | {"content": ""} if _is_silent(message) else message for message in body.messages]
        chat = Chat.of(toolbox.messages(messages), None)
        if toolbox.must_call:
            extras = replace(extras, grammar=toolbox.grammar())
        elif schema := body.response_schema:
            chat.add_paragraph(schema_request(schema))
        arguments = self._template_arguments(body) | toolbox.template_arguments
        prepared = preprocessor.chats(chat, arguments, self.max_prompt_tokens, body.n or 1, extras, **body.settings)
        return [ChatChoice(one, toolbox) for one in _streamed_if_asked(prepared, body)]

    def _template_arguments(self, body: ChatCompletion) -> dict[str, Any]:
        preprocessor = self.client.preprocessor
        preprocessor.check_template_arguments(body.chat_template_kwargs or {})
        continues = bool(body.continue_final_message)
        if continues and body.messages[-1].get("role") != "assistant":
            raise FieldError("continue_final_message", "only an assistant's message can be continued.")
        opens_a_turn = not continues and body.add_generation_prompt is not False
        arguments: dict[str, Any] = {"add_generation_prompt": opens_a_turn, "continue_final_message": continues}
        effort, template = body.reasoning_effort, str(preprocessor.model.tokenizer.chat_template)
        if effort == "none" and "enable_thinking" in template:
            arguments["enable_thinking"] = False
        elif effort and "reasoning_effort" in template:
            arguments["reasoning_effort"] = effort
        elif effort and (effort != "none" or preprocessor.raw.prompter.form.thinking):
            raise unsupported("reasoning_effort", f"is `{effort}`, which this model's chat template has no setting for")
        return arguments | (body.chat_template_kwargs or {})

    async def _answer(self, http: Request, body: SamplingFields, choices: Sequence[Choice]) -> Response:
        prepared = [choice.prepared for choice in choices]
        is_only_echo = body.max_tokens == 0 and not body.max_completion_tokens
        outputs = _no_answers(prepared) if is_only_echo else self.client.submit(prepared, http).follow(GenerateResult)
        head = self._head(body)
        if body.stream:
            return StreamingResponse(_events(outputs, choices, body, head), media_type="text/event-stream")
        results = {index: output async for index, output in outputs if isinstance(output, GenerateResult)}
        entries = [{"index": index} | (choice.take(results[index]) or {}) for index, choice in enumerate(choices)]
        return JSONResponse(head | {"choices": entries, "usage": _usage(choices, list(results.values()), body)})

    def _head(self, body: SamplingFields) -> Json:
        """The fields that a reply, and each chunk of a streamed one, begins with."""
        if not isinstance(body, ChatCompletion):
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


def _is_silent(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" and message.get("content") is None


def _streamed_if_asked(prepared: list[PreparedRequest], body: SamplingFields) -> list[PreparedRequest]:
    return [replace(one, request=replace(one.request, stream=bool(body.stream))) for one in prepared]


async def _no_answers(prepared: Sequence[PreparedRequest]) -> Outputs:
    for index, one in enumerate(prepared):
        yield index, GenerateResult(one.request.id, (), "length")


async def _events(outputs: Outputs, choices: Sequence[Choice], body: SamplingFields, head: Json) -> AsyncIterator[str]:
    """A streamed reply, as server-sent events."""
    results = []
    try:
        async for index, output in outputs:
            if isinstance(output, GenerateResult):
                results.append(output)
            if chunk := choices[index].take(output):
                yield _event(head | {"choices": [{"index": index} | chunk]})
    except ApiError as error:
        yield _event(error_body(error))
        return
    if body.stream_options and body.stream_options.include_usage:
        yield _event(head | {"choices": [], "usage": _usage(choices, results, body)})
    yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _usage(choices: Sequence[Choice], results: Sequence[GenerateResult], body: SamplingFields) -> dict[str, int]:
    read = sum(len(choice.prepared.request.prompt) for choice in choices) // (body.n or 1)
    written = sum(result.num_new_tokens for result in results)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
