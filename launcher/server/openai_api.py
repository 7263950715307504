"""OpenAI's completion, chat, embedding and model routes."""

import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from gpuplan.job.decoding.grammar import vocabulary
from gpuplan.job.prompt.tokenizer import Tokens, decode
from gpuplan.launcher.frontend.api_errors import ApiError, FieldError, unsupported
from gpuplan.launcher.frontend.assumed_prompts import SERVED_PROMPT_TOKENS
from gpuplan.launcher.frontend.generation_params import GenerationParams
from gpuplan.launcher.frontend.kinds.embed import packed_vector, shortened
from gpuplan.launcher.frontend.openai_requests import (
    UNSUPPORTED,
    ChatCompletion,
    Completion,
    Embeddings,
    SamplingFields,
)
from gpuplan.launcher.request import EncodeResult, GenerateResult, Partial, ScoreResult, TokenLogprob
from gpuplan.launcher.server.async_client import AsyncPoolClient
from gpuplan.launcher.server.chats import ChatRequest
from gpuplan.launcher.server.openai_replies import Choice, CompletionChoice, Json, error_body
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.transport.bodies import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, parsed

MAX_EMBEDDING_INPUTS = 2048  # OpenAI's limit, which is taken whatever the queue holds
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
        prepared = [choice.prepared for choice in choices]
        is_only_echo = body.max_tokens == 0 and not body.max_completion_tokens
        outputs = _no_answers(prepared) if is_only_echo else self.client.submit(prepared, http).follow(GenerateResult)
        return await self._answer(body, choices, outputs)

    async def chat(self, http: Request) -> Response:
        self.client.require_ready()
        preprocessor = self.client.preprocessor
        max_bytes = MAX_BODY_BYTES_WITH_IMAGES if preprocessor.takes_images else MAX_BODY_BYTES
        body = await parsed(http, ChatCompletion, max_bytes)
        self._admit(body, 1)
        body.check_fields()
        chat = await preprocessor.run(
            lambda: ChatRequest(self.client, body, self._params(body), self.max_prompt_tokens)
        )
        stream = self.client.submit([choice.prepared for choice in chat.choices], http)

        async def outputs() -> Outputs:
            async for index, output in stream.follow(GenerateResult):
                yield index, await chat.settled(index, output, http) if isinstance(output, GenerateResult) else output

        return await self._answer(body, chat.choices, outputs())

    async def embed(self, http: Request) -> Response:
        self.client.require_ready()
        body = await parsed(http, Embeddings)
        self._check_name(body.model)
        body.check_fields()
        if len(body.texts) > MAX_EMBEDDING_INPUTS:
            self.client.require_room(len(body.texts))
        preprocessor = self.client.preprocessor
        prepared = await preprocessor.run(lambda: preprocessor.embeddings(body.texts, self.max_prompt_tokens))
        dimensions = preprocessor.dimensions(body.dimensions)
        vectors = []
        step = max(1, self.client.capacity // 2)  # so that other clients have room too
        for start in range(0, len(prepared), step):
            results = await self.client.submit(prepared[start : start + step], http).results(EncodeResult)
            vectors += [shortened(result.vector, dimensions) for result in results]
        encoded = (packed_vector(v) if body.encoding_format == "base64" else v.tolist() for v in vectors)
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

    def _params(self, body: SamplingFields) -> GenerationParams:
        if body.num_top_logprobs is not None:
            try:
                vocabulary(self.client.preprocessor.model.tokenizer)  # built now, and not on the event loop
            except ValueError:
                raise unsupported(
                    "logprobs", "needs each token's bytes, which this model's tokenizer does not give"
                ) from None
        return body.params(self.client.preprocessor.defaults)

    def _prepare_completions(self, body: Completion) -> list[list[PreparedRequest]]:
        """Each prompt's requests."""
        prepare, params = self.client.preprocessor.completions, self._params(body)
        return [prepare(prompt, self.max_prompt_tokens, body.n or 1, params) for prompt in body.prompts]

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

    async def _answer(self, body: SamplingFields, choices: Sequence[Choice], outputs: Outputs) -> Response:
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
