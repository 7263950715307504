"""Turn what a client sends into requests for the pool, as a job's rows are turned."""

import asyncio
import functools
import inspect
import itertools
import json
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.detokenizer import Detokenizer
from gpuplan.job.prompts import Prompt
from gpuplan.job.spec import Job
from gpuplan.job.task import Message, Task
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.frontend.sampling_checks import sampling_obstacle
from gpuplan.launcher.request import GenerateRequest, GenerateResult, Preamble, Result, ScoreRequest
from gpuplan.launcher.server.errors import ApiError
from gpuplan.planner.backends import NATIVE, Backend

MAX_CHARACTERS_A_TOKEN = 32  # on average over a prompt; beyond it, a prompt is refused unread
SETTINGS = {"max_new_tokens", "thinking_budget", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed"}
Value = TypeVar("Value")


@dataclass(frozen=True)
class PreparedRequest:
    """A request to generate, with what turns its tokens back into text."""

    request: GenerateRequest
    processor: GenerateProcessor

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


Prepared = PreparedRequest | PreparedScore


class Preprocessor:
    """Tokenizes and checks prompts, on one thread of its own: call its methods through `run`."""

    def __init__(self, model: ModelInfo, job: Job) -> None:
        self.model = model
        self.job = job
        self._backend = NATIVE
        self._max_request_tokens = 0
        self._ids = itertools.count()
        self._thread = ThreadPoolExecutor(1)
        self._chat_processor = functools.lru_cache(maxsize=256)(self._new_chat_processor)
        self._raw = model.processor(Task.model_construct(prompt="{0}", raw=True))

    def chat_notes(self) -> list[str]:
        """What the operator should know of the chat route. Completions work even if it does not."""
        try:
            return self._chat_processor(("user",), json.dumps(self.job.template_args)).notes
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

    def tokens(self, text: str | list[int], max_tokens: int, framed: bool = True) -> list[int]:
        """Tokenize a raw prompt. Special tokens that the text spells count as such."""
        if isinstance(text, str):
            _check_characters(len(text), max_tokens)
            text = self._raw.prompter.encode([{"0": text}])[0]
            if framed:
                text = self._raw.prompter.framed(text)
        return self._checked(text, max_tokens)

    def completions(self, prompt: str | list[int], max_tokens: int, n: int, **settings: Any) -> list[PreparedRequest]:
        """`n` requests to continue a raw prompt of at most `max_tokens`."""
        return self._requests(self._raw, self.tokens(prompt, max_tokens), n, settings)

    def chats(
        self, messages: Sequence[tuple[str, str]], arguments: dict[str, Any], max_tokens: int, n: int, **settings: Any
    ) -> list[PreparedRequest]:
        """`n` requests to answer a chat. Each message is a cell, so one that spells an end-of-turn mark stays text."""
        _check_characters(sum(len(text) for _, text in messages), max_tokens)
        reserved = arguments.keys() & inspect.signature(self.model.tokenizer.apply_chat_template).parameters
        if reserved:
            raise ApiError(400, f"`{min(reserved)}` is an argument of transformers, not of the template. Leave it out.")
        roles = tuple(role for role, _ in messages)
        processor = self._chat_processor(roles, json.dumps(self.job.template_args | arguments))
        (tokens,) = processor.prompter.encode([{str(index): text for index, (_, text) in enumerate(messages)}])
        return self._requests(processor, self._checked(tokens, max_tokens), n, settings)

    def score(self, prompt: str, continuation: list[int], max_tokens: int) -> PreparedScore:
        """A request for the log-probability of `continuation` after a raw prompt."""
        tokens = self.tokens(prompt, max_tokens)
        self._answer_room(tokens, len(continuation))
        return PreparedScore(ScoreRequest(next(self._ids), tuple(tokens), tuple(continuation)), self._raw)

    def _new_chat_processor(self, roles: tuple[Any, ...], arguments: str) -> GenerateProcessor:
        messages = tuple(Message(role=role, content=f"{{{index}}}") for index, role in enumerate(roles))
        task = Task.model_construct(messages=messages, chat=self.job.chat, template_args=json.loads(arguments))
        return self.model.processor(task)

    def _checked(self, tokens: list[int], max_tokens: int) -> list[int]:
        vocab_size = self.model.shape.vocab_size
        if len(tokens) > max_tokens:
            message = f"the prompt has {len(tokens):,} tokens, and this server takes {max_tokens:,}. Shorten it."
            raise ApiError(400, message)
        if tokens and max(tokens) >= vocab_size:
            raise ApiError(400, f"the prompt holds token {max(tokens)}, but the model has {vocab_size}.")
        return tokens

    def _requests(
        self, processor: GenerateProcessor, tokens: list[int], n: int, settings: dict[str, Any]
    ) -> list[PreparedRequest]:
        """`n` samples of one prompt. A setting that the client leaves out is the job's."""
        given = {name: value for name, value in settings.items() if value is not None}
        processor = processor.with_settings(self.job.model_dump(include=SETTINGS) | given)
        prompter = processor.prompter
        room = self._answer_room(tokens, given.get("max_new_tokens", 1))
        prompt = Prompt(tuple(tokens), given.get("max_new_tokens", min(room, prompter.form.max_tokens)))
        seed = secrets.randbits(63)
        requests = [processor.request(next(self._ids), prompt, b"%d" % sample, seed) for sample in range(n)]
        if obstacle := sampling_obstacle(requests[0].sampling, self._backend):
            raise ApiError(400, f"{obstacle}. Send a value in that range.")
        if prompter.task.raw or prompt.max_new_tokens < prompter.form.min_tokens:  # thinking is then text like any
            requests = [replace(request, form=None) for request in requests]
        if prompter.task.raw and not prompter.encoder_decoder:
            requests = [replace(request, continues_prompt=True) for request in requests]
        return [PreparedRequest(request, processor) for request in requests]

    def _answer_room(self, tokens: list[int], wanted_tokens: int) -> int:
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
            raise ApiError(
                400,
                f"the prompt ({len(tokens):,} tokens) and its answer ({wanted_tokens:,}) do not fit "
                f"in {context:,} tokens. Shorten the one or ask for less of the other.",
            )
        return room


def _check_characters(characters: int, max_tokens: int) -> None:
    if characters > max_tokens * MAX_CHARACTERS_A_TOKEN:
        raise ApiError(
            400, f"the prompt has {characters:,} characters, and this server takes {max_tokens:,} tokens. Shorten it."
        )
