"""From what a client sends to requests for the pool, as a job's rows are. The tokenizer has one thread."""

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

from gpuplan.errors import BadInput
from gpuplan.job.prompts import BadPrompt, Prompt
from gpuplan.job.spec import Job, Message, Task
from gpuplan.launcher.engine.backends.vllm_limits import sampling_obstacle
from gpuplan.launcher.frontend.processor import ModelInfo, RequestProcessor
from gpuplan.launcher.request import Request
from gpuplan.launcher.server.errors import ApiError

MAX_CHARACTERS_A_TOKEN = 32  # on average over a prompt; beyond it, a prompt is refused unread
LEAD_TOKENS = 4
SETTINGS = {"max_new_tokens", "thinking_budget", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed"}
Value = TypeVar("Value")


@dataclass(frozen=True)
class PreparedRequest:
    request: Request
    processor: RequestProcessor

    def text(self, tokens: Sequence[int]) -> str:
        """A chat's answer stands alone. A completion follows its prompt, which decides on its first space."""
        prompter = self.processor.prompter
        alone = self.processor.text(tokens, self.request.stop)
        if not prompter.task.raw or prompter.encoder_decoder:
            return alone
        lead = self.request.prompt[-LEAD_TOKENS:]
        before, both = self.processor.text((*lead, *self.processor.ends[:1])), self.processor.text((*lead, *tokens[:1]))
        return (
            " " + alone
            if both.startswith(f"{before} ") and not self.processor.text(tokens[:1]).startswith(" ")
            else alone
        )


class Preprocessor:
    def __init__(self, model: ModelInfo, job: Job, engine: str) -> None:
        self.model, self.job, self.engine = model, job, engine
        self.kv_tokens = 0  # what one request may take; set once there is a plan
        self._ids = itertools.count()
        self._thread = ThreadPoolExecutor(1)
        self._asker = functools.lru_cache(maxsize=256)(self._new_asker)
        self._raw = model.processor(Task.model_construct(prompt="{0}", raw=True))

    async def of(self, work: Callable[[], Value]) -> Value:
        """All other methods are to be called through this."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (BadInput, BadPrompt) as error:
            raise ApiError(400, str(error)) from None

    def tokens(self, text: str | list[int], most: int, framed: bool = True) -> list[int]:
        """Special tokens that the text spells count, as in any raw prompt."""
        if isinstance(text, str):
            _check_characters(len(text), most)
            text = self._raw.prompter.encode([{"0": text}])[0]
            text = self._raw.prompter.framed(text) if framed else text
        return self._checked(text, most)

    def completions(self, prompt: str | list[int], most: int, n: int, **settings: Any) -> list[PreparedRequest]:
        return self._questions(self._raw, self.tokens(prompt, most), n, settings)

    def chats(
        self, messages: Sequence[tuple[str, str]], arguments: dict[str, Any], most: int, n: int, **settings: Any
    ) -> list[PreparedRequest]:
        """Each message is a cell, so text that spells an end-of-turn marker stays text."""
        _check_characters(sum(len(text) for _, text in messages), most)
        if own := arguments.keys() & inspect.signature(self.model.tokenizer.apply_chat_template).parameters:
            raise ApiError(400, f"`{min(own)}` is an argument of transformers, not of the template. Leave it out.")
        processor = self._asker(tuple(role for role, _ in messages), json.dumps(self.job.template_args | arguments))
        tokens = processor.prompter.encode([{str(at): text for at, (_, text) in enumerate(messages)}])[0]
        return self._questions(processor, self._checked(tokens, most), n, settings)

    def _new_asker(self, roles: tuple[Any, ...], arguments: str) -> RequestProcessor:
        messages = tuple(Message(role=role, content=f"{{{at}}}") for at, role in enumerate(roles))
        return self.model.processor(
            Task.model_construct(messages=messages, chat=self.job.chat, template_args=json.loads(arguments))
        )

    def _checked(self, tokens: list[int], most: int) -> list[int]:
        if len(tokens) > most:
            raise ApiError(400, f"the prompt has {len(tokens):,} tokens, and this server takes {most:,}. Shorten it.")
        if tokens and max(tokens) >= self.model.shape.vocab_size:
            raise ApiError(
                400, f"the prompt holds token {max(tokens)}, but the model has {self.model.shape.vocab_size}."
            )
        return tokens

    def _questions(
        self, processor: RequestProcessor, tokens: list[int], n: int, settings: dict[str, Any]
    ) -> list[PreparedRequest]:
        """A setting that the client leaves out is the job's."""
        given = {name: value for name, value in settings.items() if value is not None}
        processor = replace(
            processor, prompter=processor.prompter.with_settings(self.job.model_dump(include=SETTINGS) | given)
        )
        shape, form = self.model.shape, processor.prompter.form
        context = min(self.kv_tokens, shape.context_tokens or self.kv_tokens)
        room = min(context, self.kv_tokens - len(tokens)) - 1 if shape.encoder_decoder else context - len(tokens)
        if not tokens:
            raise ApiError(400, "the prompt is empty.")
        if len(tokens) > context or room < (wanted := given.get("max_new_tokens", 1)):
            raise ApiError(
                400,
                f"the prompt ({len(tokens):,} tokens) and its answer ({given.get('max_new_tokens', 1):,}) do not fit "
                f"in {context:,} tokens. Shorten the one or ask for less of the other.",
            )
        prompt = Prompt(tuple(tokens), wanted if "max_new_tokens" in given else min(room, form.max_tokens))
        seed = secrets.randbits(63)
        requests = [processor.request(next(self._ids), prompt, b"%d" % sample, seed) for sample in range(n)]
        if self.engine == "vllm" and (obstacle := sampling_obstacle(requests[0].sampling)):
            raise ApiError(400, f"{obstacle}. Send a value in that range.")
        if processor.prompter.task.raw or prompt.max_new_tokens < form.min_tokens:  # thinking is then text like any
            requests = [replace(request, form=None) for request in requests]
        return [PreparedRequest(request, processor) for request in requests]


def _check_characters(characters: int, max_tokens: int) -> None:
    if characters > max_tokens * MAX_CHARACTERS_A_TOKEN:
        raise ApiError(
            400, f"the prompt has {characters:,} characters, and this server takes {max_tokens:,} tokens. Shorten it."
        )
