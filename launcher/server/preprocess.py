"""Turn what a client sends into requests for the pool, as a job's rows are turned."""

import asyncio
import functools
import itertools
import json
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.decoding.answer_format import DEFAULT_THINKING_BUDGET
from gpuplan.job.decoding.detokenizer import Detokenizer
from gpuplan.job.decoding.validation import validator_of
from gpuplan.job.prompt.chats import Chat
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.task import Task
from gpuplan.launcher.frontend.api_errors import ApiError, TooLong, unsupported
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.generation_params import GenerationParams
from gpuplan.launcher.frontend.kinds.embed import EmbedProcessor
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.frontend.sampling_checks import sampling_obstacle
from gpuplan.launcher.request import (
    EncodeRequest,
    EncodeResult,
    GenerateRequest,
    GenerateResult,
    Preamble,
    Result,
    ScoreRequest,
)
from gpuplan.planner.backends import NATIVE, Backend

MAX_CHARACTERS_A_TOKEN = 32  # on average over a prompt; beyond it, a prompt is refused unread
EMBEDDING_BATCH = 32  # texts that are tokenized before the first too long is refused
_TURN_ARGUMENTS = ("add_generation_prompt", "continue_final_message")
Value = TypeVar("Value")


@dataclass(frozen=True)
class PreparedRequest:
    """A request to generate, with what turns its tokens back into text."""

    request: GenerateRequest
    processor: GenerateProcessor

    def check(self, result: GenerateResult) -> None:
        """Raise a 500 if a whole answer does not follow its schema."""
        schema = self.processor.params.schema
        if schema is not None and result.finish_reason == "stop":
            try:
                validator_of(schema).parse(self.processor.json_text(result.tokens))
            except ValueError as error:
                raise ApiError(500, f"there is no answer: {error}.") from None

    def detokenizer(self, preamble: Preamble) -> Detokenizer:
        request = replace(self.request, stop_token_ids=self.processor.ends)  # a client's own stop token keeps its text
        return request.detokenizer(self.processor.prompter.tokenizer, preamble.overlap_chars)

    def text(self, result: Result) -> str:
        """The whole answer."""
        assert isinstance(result, GenerateResult)
        return self.detokenizer(result.preamble).finish(result.tokens)


@dataclass(frozen=True)
class PreparedScore:
    request: ScoreRequest
    processor: GenerateProcessor

    def text(self, result: Result) -> str:
        """The continuation that was scored, for the dashboard."""
        return self.processor.text(self.request.continuation)


@dataclass(frozen=True)
class PreparedEmbedding:
    request: EncodeRequest
    processor: Processor

    def text(self, result: Result) -> str:
        assert isinstance(result, EncodeResult)
        return f"a vector of {len(result.vector):,} numbers"


Prepared = PreparedRequest | PreparedScore | PreparedEmbedding


class Preprocessor:
    """Tokenizes and checks prompts, on one thread of its own: call its methods through `run`."""

    def __init__(self, model: ModelInfo, job: Job, takes_images: bool = False) -> None:
        self.model = model
        self.job = job
        self.takes_images = takes_images
        self.defaults = replace(GenerationParams.of(job), max_new_tokens=None)  # of what a client leaves out
        self._backend = NATIVE
        self._max_request_tokens = 0
        self._ids = itertools.count()
        self._thread = ThreadPoolExecutor(1)
        self._chat_processor = functools.lru_cache(maxsize=256)(self._new_chat_processor)
        self._embedder: EmbedProcessor | None = None
        self._completer: GenerateProcessor | None = None
        if model.shape.output == "hidden_states":
            keys = job.model_dump(include={"prompt_name", "too_long", "dimensions"})
            task = Task(kind="embed", prompt="{text}", **keys)
            self._embedder = EmbedProcessor(ProcessorArgs(model, task))
        else:
            self._completer = GenerateProcessor.of(ProcessorArgs(model, Task(prompt="{text}", raw=True)))

    def notes(self) -> list[str]:
        """What the operator should know. Completions work even if chats do not."""
        if self._embedder:
            return self._embedder.notes
        try:
            processor = self._chat_processor(json.dumps(self.job.template_args))
            return [*processor.notes, *processor.warnings]
        except BadInput as error:
            return [f"Chats will be refused: {error}"]

    def set_pool(self, backend: Backend, max_request_tokens: int) -> None:
        """Note what the pool takes. The pool's thread calls this before the first request, and after a replan."""
        self._backend = backend
        self._max_request_tokens = max_request_tokens

    async def run(self, work: Callable[[], Value]) -> Value:
        """Call `work` on the tokenizer's thread. A bad prompt becomes a 400."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (BadInput, BadPrompt) as error:
            raise ApiError(400, str(error)) from None

    @property
    def raw(self) -> GenerateProcessor:
        """The processor of prompts that get no chat template."""
        if self._completer is None:
            raise ApiError(400, f"{self.model.shape.name} embeds texts, and writes none. Use POST /v1/embeddings.")
        return self._completer

    @property
    def uses_template(self) -> bool:
        """False if a chat's turns are only joined."""
        return bool(self.raw.tokenizer.chat_template) and self.job.chat is not False

    def tokens(self, text: str | list[int], max_tokens: int, framed: bool = True) -> list[int]:
        """Tokenize a raw prompt. Special tokens that the text spells count as such."""
        prompter = self.raw.prompter
        if isinstance(text, str):
            _check_characters(len(text), max_tokens)
            text = prompter.encode([{"text": text}])[0]
            if framed:
                text = prompter.framed(text)
        _check_length(len(text), max_tokens)
        self._check_tokens(text, "the prompt")
        return text

    def completions(
        self, prompt: str | list[int], max_tokens: int, n: int, params: GenerationParams
    ) -> list[PreparedRequest]:
        """`n` requests to continue a raw prompt of at most `max_tokens`."""
        return self._requests(self.raw, Prompt(tuple(self.tokens(prompt, max_tokens)), 0), n, params)

    def chats(
        self, chat: Chat, arguments: dict[str, Any], max_tokens: int, n: int, params: GenerationParams
    ) -> list[PreparedRequest]:
        """`n` requests to answer a chat. Each message is a cell, so one that spells an end-of-turn mark stays text.

        `arguments` are the chat template's. A last turn of the assistant's is continued only if they say so.
        """
        _check_characters(sum(map(len, chat.cells.values())), max_tokens)
        if chat.images and not self.takes_images:
            cure = "Start it with --images" if self.model.shape.tower else "Its model reads only text"
            raise ApiError(400, f"this server takes no images. {cure}.")
        processor = self._chat_processor(json.dumps(self.job.template_args | arguments))
        prompter, cells = processor.row_prompts.for_chat(chat, RowInput({"messages": ""}))
        prompt = prompter.with_context(None).prompt(cells)
        _check_length(len(prompt.tokens), max_tokens)
        prompt = replace(prompt, continues=prompt.continues and bool(arguments.get("continue_final_message")))
        return self._requests(processor, prompt, n, params)

    def score(
        self, prompt: str | list[int], continuation: list[int], max_tokens: int, top_logprobs: int | None = None
    ) -> PreparedScore:
        """A request for the log-probability of `continuation` after a raw prompt."""
        tokens = self.tokens(prompt, max_tokens)
        self._answer_room(tokens, len(continuation))
        return PreparedScore(ScoreRequest(next(self._ids), tuple(tokens), tuple(continuation), top_logprobs), self.raw)

    def embeddings(self, texts: Sequence[str], max_tokens: int) -> list[PreparedEmbedding]:
        if self._embedder is None:
            raise ApiError(400, f"{self.model.shape.name} is served to write text. For its vectors: --set kind=embed.")
        prepared = []
        batches = (texts[start : start + EMBEDDING_BATCH] for start in range(0, len(texts), EMBEDDING_BATCH))
        embedder = self._embedder
        prompts = (
            prompt for batch in batches for prompt in embedder.prompts([RowInput({"text": text}) for text in batch])
        )
        for text, prompt in zip(texts, prompts, strict=True):
            if isinstance(prompt, BadPrompt):
                advice = f"{prompt}. Shorten it, or serve with --set too_long=truncate."
                raise TooLong(self._embedder.texts.max_tokens, advice) if text.strip() else prompt
            _check_length(len(prompt.tokens), max_tokens)
            request = self._embedder.request(next(self._ids), prompt, b"", 0)
            assert isinstance(request, EncodeRequest)
            prepared.append(PreparedEmbedding(request, self._embedder))
        return prepared

    def dimensions(self, asked: int | None) -> int | None:
        """How many of a vector's numbers to keep, where that is not all. A wrong number gets a 400."""
        assert self._embedder is not None
        own = self._embedder.own_dimensions
        config = self.model.checkpoint.json("config.json")
        if asked is None or asked == own:
            return None if asked else self.job.dimensions
        if not (config.get("is_matryoshka") or config.get("matryoshka_dimensions") or self.job.dimensions):
            cure = "If it was trained for fewer, serve it with --set dimensions=N"
            raise unsupported("dimensions", f"can only be this model's own, {own}. {cure}")
        if asked not in (listed := config.get("matryoshka_dimensions") or range(1, own + 1)):
            allowed = f"1 to {own}" if isinstance(listed, range) else ", ".join(map(str, listed))
            raise unsupported("dimensions", f"can be {allowed}")
        return asked

    def _new_chat_processor(self, arguments: str) -> GenerateProcessor:
        template_args = json.loads(arguments)
        if not self.uses_template:
            template_args = {key: value for key, value in template_args.items() if key not in _TURN_ARGUMENTS}
        task = Task(messages="{messages}", chat=self.job.chat, image_args=self.job.image_args)
        # A client's arguments are typed already, so they are not validated as a job file's are.
        return GenerateProcessor.of(ProcessorArgs(self.model, task.model_copy(update={"template_args": template_args})))

    def _check_tokens(self, tokens: Sequence[int], holder: str) -> None:
        if tokens and max(tokens) >= (vocab_size := self.model.shape.vocab_size):
            raise ApiError(400, f"{holder} holds token {max(tokens)}, but the model has {vocab_size}.")

    def _requests(
        self, processor: GenerateProcessor, prompt: Prompt, n: int, asked: GenerationParams
    ) -> list[PreparedRequest]:
        """`n` samples of one prompt."""
        is_raw = processor.task.raw
        limit = asked.max_new_tokens
        room = self._answer_room(prompt.tokens, 1 if limit is None else limit)
        is_limited = is_raw or "max_new_tokens" in self.job.model_fields_set  # clients expect a chat's whole answer
        params = replace(asked, continues_prompt=(is_raw or prompt.continues) and not self.model.shape.encoder_decoder)
        if limit is None:
            params = replace(params, max_new_tokens=self.job.max_new_tokens if is_limited else room)
        if params.thinking_budget is None and not (is_raw or params.grammar or params.min_tokens):
            params = replace(params, thinking_budget=DEFAULT_THINKING_BUDGET)  # the model may think unannounced
        processor = processor.with_params(params)
        answer_format = processor.prompter.answer_format
        max_new_tokens = min(room, answer_format.max_tokens) if limit is None else limit
        if is_raw or max_new_tokens < answer_format.min_tokens:  # thinking is then text like any
            answer_format = replace(answer_format, thinking=None)
        prompt = replace(prompt, max_new_tokens=max_new_tokens, answer_format=answer_format)
        processor.check_params(max_new_tokens)
        seed = secrets.randbits(63)
        requests = [processor.request(next(self._ids), prompt, b"%d" % sample, seed) for sample in range(n)]
        if obstacle := sampling_obstacle(requests[0].sampling, self._backend):
            raise ApiError(400, f"{obstacle}. Send a value in that range.")
        return [PreparedRequest(request, processor) for request in requests]

    def _answer_room(self, tokens: Sequence[int], wanted_tokens: int) -> int:
        """How many tokens can follow this prompt. Raises a 400 if that is fewer than are wanted."""
        if not tokens:
            raise ApiError(400, "the prompt is empty.")
        shape = self.model.shape
        context = min(self._max_request_tokens, shape.context_tokens or self._max_request_tokens)
        if shape.encoder_decoder:  # the decoder has a context of its own, and starts with one token
            room = min(context, self._max_request_tokens - len(tokens)) - 1
        else:
            room = context - len(tokens)
        if len(tokens) > context or room < wanted_tokens:
            raise TooLong(
                context,
                f"the prompt ({len(tokens):,} tokens) and its answer ({wanted_tokens:,}) do not fit "
                f"in {context:,} tokens. Shorten the one or ask for less of the other.",
            )
        return room


def _check_length(num_tokens: int, max_tokens: int) -> None:
    if num_tokens > max_tokens:
        message = f"the prompt has {num_tokens:,} tokens, and this server takes {max_tokens:,}. Shorten it."
        raise TooLong(max_tokens, message)


def _check_characters(characters: int, max_tokens: int) -> None:
    if characters > max_tokens * MAX_CHARACTERS_A_TOKEN:
        message = f"the prompt has {characters:,} characters, and this server takes {max_tokens:,} tokens. Shorten it."
        raise TooLong(max_tokens, message)
