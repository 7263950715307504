"""OpenAI's replies: each choice, whole or in chunks, and errors."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from gpuplan.job.decoding.grammar import vocabulary
from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.frontend.api_errors import ApiError, FieldError, TooLong
from gpuplan.launcher.frontend.openai_requests import ChatCompletion
from gpuplan.launcher.request import GenerateResult, Partial, TokenLogprob
from gpuplan.launcher.server.call_formats import ToolCall
from gpuplan.launcher.server.preprocess import PreparedRequest
from gpuplan.launcher.server.reply_stream import ReplyStream
from gpuplan.launcher.server.tools import MAY_OPEN_A_CALL, Toolbox, call_json

MIN_LOGPROB = -9999.0  # JSON has no infinity
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
Json = dict[str, Any]


class Choice:
    """Turns one request's outputs into an entry of `choices`. A reply that is not streamed is its one last chunk."""

    def __init__(self, prepared: PreparedRequest, stripped: bool) -> None:
        self.prepared = prepared
        self._text = ReplyStream(prepared, stripped)
        self._num_logprobs = 0  # sent so far; an answer that is redone gives them again

    def take(self, output: Partial | GenerateResult) -> Json | None:
        """The next chunk, or None if there is nothing new to send."""
        raise NotImplementedError

    def _new_logprobs(self, output: Partial | GenerateResult) -> Sequence[TokenLogprob]:
        offset = output.offset if isinstance(output, Partial) else 0
        new = output.logprobs[max(0, self._num_logprobs - offset) :]
        self._num_logprobs += len(new)
        return new


class CompletionChoice(Choice):
    def __init__(self, prepared: PreparedRequest, echo: str = "", scored: Sequence[TokenLogprob] = ()) -> None:
        """`echo` goes before the answer, and `scored` before its log-probabilities."""
        super().__init__(prepared, stripped=False)
        self._echo = echo
        self._scored = scored
        self._offset = 0  # of the next token, in the text

    def take(self, output: Partial | GenerateResult) -> Json | None:
        text, entries = self._echo + self._text.take(output), [*self._scored, *self._new_logprobs(output)]
        has_prompt, self._echo, self._scored = bool(self._scored), "", ()
        reason = output.finish_reason if isinstance(output, GenerateResult) else None
        if not (text or entries or reason):
            return None
        wanted = self.prepared.request.top_logprobs is not None
        return {
            "text": text,
            "logprobs": self._logprobs(entries, has_prompt) if wanted else None,
            "finish_reason": reason,
        }

    def _logprobs(self, entries: Sequence[TokenLogprob], has_prompt: bool) -> Json:
        tokenizer = self.prepared.processor.tokenizer
        texts = [_token_text(tokenizer, entry.token) for entry in entries]
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        own: list[float | None] = [max(entry.logprob, MIN_LOGPROB) for entry in entries]
        top: list[Json | None] = [_by_text(tokenizer, entry) for entry in entries]
        if has_prompt:  # nothing predicts its first token
            own[0] = top[0] = None
        return {"tokens": texts, "token_logprobs": own, "top_logprobs": top, "text_offset": offsets}


class ChatChoice(Choice):
    """With tools on offer, text that may be a call is held until the answer has ended."""

    def __init__(self, prepared: PreparedRequest, toolbox: Toolbox | None, body: ChatCompletion) -> None:
        """With no `toolbox`, the answer is no call."""
        request = prepared.request
        super().__init__(
            prepared,
            stripped=not (request.continues_prompt or (request.answer_format and request.answer_format.grammar)),
        )
        self._toolbox = toolbox if toolbox and toolbox.functions else None
        self._body = body
        self._marks = set(prepared.processor.tokenizer.added_tokens_decoder if self._toolbox else ())
        self.mended_calls: list[ToolCall] | None = None  # to send in place of those that the answer has
        self._is_open = False
        self._sent = ""
        self._held: str | None = None  # once there is any, all that follows is held too

    def take(self, output: Partial | GenerateResult) -> Json | None:
        said: Json = {} if self._is_open else {"role": "assistant"}
        if output.preamble.thinking and not self._is_open and self._body.include_reasoning is not False:
            said["reasoning"] = said["reasoning_content"] = output.preamble.thinking
        self._is_open = True
        said["content"] = self._text.take(output)
        reason: str | None = output.finish_reason if isinstance(output, GenerateResult) else None
        if self._toolbox:
            said["content"] = self._before_any_call(said["content"], output)
        if self._toolbox and isinstance(output, GenerateResult):
            said |= self._ending(output)
            reason = "tool_calls" if "tool_calls" in said and reason == "stop" else reason
        entries = [entry for entry in self._new_logprobs(output) if entry.token not in self.prepared.processor.ends]
        if not (any(said.values()) or entries or reason):
            return None
        wanted = self.prepared.request.top_logprobs is not None
        logprobs = {"content": list(map(self._logprob, entries))} if wanted else None
        return {
            "delta" if self._body.stream else "message": said,
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    def _before_any_call(self, text: str, output: Partial | GenerateResult) -> str:
        """The part of new text that can be sent at once."""
        if self._held is None and (isinstance(output, GenerateResult) or self._marks.intersection(output.tokens)):
            self._held = ""
        if self._held is not None:
            self._held += text
            return ""
        if opening := MAY_OPEN_A_CALL.search(text):
            self._held = text[len(text[: opening.start()].rstrip()) :]
            text = text.removesuffix(self._held)
        self._sent += text
        return text

    def _ending(self, result: GenerateResult) -> Json:
        """The calls, if there are any, and the text that has been held and is none."""
        assert self._toolbox is not None
        content, calls = self._toolbox.calls_in(self._sent + (self._held or ""), self.prepared.request, result)
        calls = self.mended_calls or calls
        unsent = content[len(self._sent) :]
        if not calls:
            return {"content": unsent}
        numbered = ({"index": index} if self._body.stream else {} for index in range(len(calls)))
        return {
            "content": unsent or None,
            "tool_calls": [n | call_json(c) for n, c in zip(numbered, calls, strict=True)],
        }

    def _logprob(self, entry: TokenLogprob) -> Json:
        tokenizer = self.prepared.processor.tokenizer

        def described(token: int, logprob: float) -> Json:
            spelling = list(_token_bytes(tokenizer, token))
            return {"token": _token_text(tokenizer, token), "logprob": max(logprob, MIN_LOGPROB), "bytes": spelling}

        return described(entry.token, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}


def error_body(error: ApiError) -> Json:
    """`code` is OpenAI's name for the error, and the status where it has none."""
    message, field, code = error.message, None, _CODES.get(error.status, error.status)
    if isinstance(error, FieldError):
        field, code = error.field, error.code
    if isinstance(error, TooLong):  # LiteLLM and LangChain know it by these words
        code = "context_length_exceeded"
        message = f"This model's maximum context length is {error.max_tokens} tokens ({code}): {message}"
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": code, **error.more}}


def _by_text(tokenizer: Tokenizer, entry: TokenLogprob) -> Json:
    """The likeliest tokens and the chosen one. Where two have one text, the likelier stands."""
    ranked = sorted([*entry.top, (entry.token, entry.logprob)], key=lambda pair: -pair[1])
    by_text: Json = {}
    for token, logprob in ranked:
        by_text.setdefault(_token_text(tokenizer, token), max(logprob, MIN_LOGPROB))
    return by_text


def _token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    known = vocabulary(tokenizer)
    return known.decode_bytes([token]) if token < known.vocab_size else b""


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    return _token_bytes(tokenizer, token).decode(errors="backslashreplace")
