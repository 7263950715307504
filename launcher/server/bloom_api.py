"""The routes of the BLOOM inference server (huggingface/transformers-bloom-inference), as of its commit 31edef5."""

import time
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from gpuplan.launcher.frontend.api_errors import ApiError, Body
from gpuplan.launcher.request import GenerateResult, ScoreResult
from gpuplan.launcher.server.async_client import AsyncPoolClient
from gpuplan.launcher.server.preprocess import PreparedRequest, PreparedScore
from gpuplan.launcher.server.transport.bodies import parsed

INPUT_TOKENS = 512
MAX_PADDED_TOKENS = 2**22
SAMPLING_TOP_K = 50  # transformers' default, which that server leaves in force
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "typical_p": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time"), ()),
    **dict.fromkeys(("bad_words_ids", "force_words_ids"), ([],)),
}


class Texts(Body):
    text: list[str] = Field(min_length=1)


class Tokenize(Texts):
    padding: bool | None = None


class Generate(Texts):
    max_new_tokens: int | None = Field(None, ge=1)
    min_length: int | None = Field(None, ge=0)
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0, le=2**31)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=1000)
    eos_token_id: int | None = Field(None, ge=0)
    num_return_sequences: int | None = Field(None, ge=1, le=128)
    remove_input_from_output: bool | None = None


class Forward(Body):
    conditioning_text: list[str] = Field(min_length=1)
    response: list[str] = Field(min_length=1)


class Bloom:
    """The routes. Each counts its own queries, as that server does."""

    def __init__(self, client: AsyncPoolClient) -> None:
        self.client = client
        self.max_prompt_tokens = client.server_limits.input_tokens or INPUT_TOKENS
        self.counts = dict.fromkeys(("generate", "tokenize", "forward"), 0)
        self.router = APIRouter()
        for end in ("/", ""):  # a redirect would lose a plain curl's body
            for name in self.counts:
                self.router.add_api_route(f"/{name}{end}", getattr(self, name), methods=["POST"])
            self.router.add_api_route(f"/query_id{end}", self.query_id)

    async def query_id(self) -> dict[str, int]:
        return {f"{name}_query_id": count for name, count in self.counts.items()}

    async def generate(self, http: Request) -> dict[str, Any]:
        self._begin(http, "generate")
        body = await parsed(http, Generate)
        body.refuse_unsupported(_UNSUPPORTED)
        self._check_batch(body.text)
        preprocessor = self.client.preprocessor
        prepared = await preprocessor.run(lambda: [one for text in body.text for one in self._prepare(text, body)])
        results = await self.client.submit(prepared, http).results(GenerateResult)
        pairs = list(zip(prepared, results, strict=True))
        if body.remove_input_from_output or preprocessor.model.shape.encoder_decoder:
            texts = [one.text(result) for one, result in pairs]
        else:
            texts = [one.processor.text(one.request.prompt + result.tokens) for one, result in pairs]
        return self._reply(http, "generate", text=texts, num_generated_tokens=[len(r.tokens) for r in results])

    async def tokenize(self, http: Request) -> dict[str, Any]:
        self._begin(http, "tokenize")
        body = await parsed(http, Tokenize)
        preprocessor = self.client.preprocessor
        rows = await preprocessor.run(
            lambda: [preprocessor.tokens(text, 16 * self.max_prompt_tokens) for text in body.text]
        )
        longest = max(map(len, rows))
        if body.padding and longest * len(rows) > MAX_PADDED_TOKENS:
            raise ApiError(400, f"padded, the texts would take over {MAX_PADDED_TOKENS:,} tokens. Divide them.")
        gaps = [longest - len(row) if body.padding else 0 for row in rows]
        pad = preprocessor.model.tokenizer.pad_token_id or 0
        return self._reply(
            http,
            "tokenize",
            token_ids=[[pad] * gap + row for gap, row in zip(gaps, rows, strict=True)],
            attention_mask=[[0] * gap + [1] * len(row) for gap, row in zip(gaps, rows, strict=True)],
        )

    async def forward(self, http: Request) -> dict[str, Any]:
        """The mean negative log-likelihood, over all the responses' tokens."""
        self._begin(http, "forward")
        body = await parsed(http, Forward)
        if len(body.conditioning_text) != len(body.response):
            raise ApiError(400, "`conditioning_text` and `response` must be lists of the same length.")
        self._check_batch(body.response)
        prepared = await self.client.preprocessor.run(
            lambda: list(map(self._prepare_score, body.conditioning_text, body.response))
        )
        results = await self.client.submit(prepared, http).results(ScoreResult)
        logprob = sum(max(result.logprob, -1e30) for result in results)  # JSON has no infinity
        return self._reply(http, "forward", nll=-logprob / sum(len(one.request.continuation) for one in prepared))

    def _prepare(self, text: str, body: Generate) -> list[PreparedRequest]:
        preprocessor = self.client.preprocessor
        allowed = self.client.server_limits.bloom_new_tokens
        temperature = 1.0 if body.temperature is None else body.temperature
        tokens = preprocessor.tokens(text, self.max_prompt_tokens)
        max_new_tokens = min(body.max_new_tokens or allowed, allowed)
        # transformers' `min_length` counts a decoder's prompt, or an encoder-decoder's start token.
        counted = 1 if preprocessor.model.shape.encoder_decoder else len(tokens)
        params = replace(
            preprocessor.defaults,
            max_new_tokens=max_new_tokens,
            temperature=temperature if body.do_sample else 0.0,
            top_p=body.top_p or 1.0,
            top_k=SAMPLING_TOP_K if body.top_k is None else body.top_k,
            repetition_penalty=body.repetition_penalty or 1.0,
            stop=(),
            min_tokens=min(max(0, (body.min_length or 0) - counted), max_new_tokens),
            no_repeat_tokens=body.no_repeat_ngram_size or 0,
        )
        if body.eos_token_id is not None:
            params = replace(params, ignore_eos=True, stop_token_ids=(body.eos_token_id,))
        return preprocessor.completions(tokens, self.max_prompt_tokens, body.num_return_sequences or 1, params)

    def _prepare_score(self, condition: str, response: str) -> PreparedScore:
        preprocessor = self.client.preprocessor
        framed = preprocessor.model.shape.encoder_decoder
        continuation = preprocessor.tokens(response, self.max_prompt_tokens, framed)
        if not continuation:
            raise ApiError(400, "a `response` is empty.")
        return preprocessor.score(condition, continuation, self.max_prompt_tokens)

    def _begin(self, http: Request, name: str) -> None:
        http.state.query_id = self.counts[name]
        http.state.method = name
        http.state.started = time.monotonic()
        self.counts[name] += 1
        self.client.require_ready()

    def _check_batch(self, texts: list[str]) -> None:
        max_texts = self.client.server_limits.bloom_texts
        if len(texts) > max_texts:
            raise ApiError(400, f"the request has {len(texts)} texts, and MAX_BATCH_SIZE is {max_texts}. Divide it.")

    def _reply(self, http: Request, method: str, **fields: Any) -> dict[str, Any]:
        seconds = time.monotonic() - http.state.started
        return fields | {
            "query_id": http.state.query_id,
            "total_time_taken": f"{seconds * 1000:.2f} msecs" if method == "tokenize" else f"{seconds:.2f} secs",
            "is_encoder_decoder": self.client.preprocessor.model.shape.encoder_decoder,
            "method": method,
        }
