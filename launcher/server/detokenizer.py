"""Incremental detokenization: an answer's text in pieces that add up to the final text."""

import io
from collections.abc import Sequence

from gpuplan.job.tokenizer import TextStream, answer_text, cut_at_stop
from gpuplan.launcher.request import GenerateResult, Partial
from gpuplan.launcher.server.errors import ApiError
from gpuplan.launcher.server.preprocess import PreparedRequest


class IncrementalDetokenizer:
    """Turns one request's outputs into text for its client, on the server's event loop.

    Text that has been sent is never taken back, so whatever a later token could change is held: part of a
    character, the start of a stop string and, if `stripped`, trailing white space. An answer that is redone on
    another replica is checked against what was sent, and goes on from there.
    """

    def __init__(self, prepared: PreparedRequest, stripped: bool) -> None:
        self._prepared = prepared
        self._stripped = stripped
        self._tokenizer = prepared.processor.prompter.tokenizer
        self._stop_token_ids = prepared.processor.ends
        self._stops = prepared.request.stop
        self._sent = io.StringIO(newline="")  # its position is how far the current attempt has come
        self._restart()

    def take(self, output: Partial | GenerateResult) -> str:
        """Return the text that is new, and that no later token can change."""
        if isinstance(output, GenerateResult):
            return self._finish(output)
        if output.offset == 0:
            self._restart()
            if not self._stripped:
                return self._send(self._leading_space(output.tokens) + self._advance(output.tokens))
        return self._send(self._advance(output.tokens))

    def _restart(self) -> None:
        self._stream = TextStream(self._tokenizer)
        self._held_tokens: list[int] = []
        self._held_text = ""
        self._sent.seek(0)

    def _leading_space(self, tokens: Sequence[int]) -> str:
        """The space between a completion and its prompt, which decoding the answer alone would drop."""
        alone = answer_text(self._tokenizer, tokens[:1], self._stop_token_ids, self._stops)
        return self._prepared.text(tokens[:1]).removesuffix(alone)

    def _advance(self, new_tokens: Sequence[int]) -> str:
        """Decode `new_tokens`, and return the text that need no longer be held."""
        tokens = [*self._held_tokens, *new_tokens]
        self._held_tokens = []
        if tokens and tokens[-1] in self._stop_token_ids:  # it has no text if the answer ends with it
            self._held_tokens.append(tokens.pop())
        text = self._held_text + "".join(map(self._stream.step, tokens))

        ready = cut_at_stop(text, self._stops)
        ready = ready[: len(ready) - _partial_stop_length(ready, self._stops)]
        if self._stripped:
            ready = ready.rstrip()
        self._held_text = text[len(ready) :]
        if self._stripped and self._sent.tell() == 0:
            return ready.lstrip()
        return ready

    def _finish(self, result: GenerateResult) -> str:
        """Decode the whole answer once, and return the part that has not been sent."""
        text = self._prepared.text(result.tokens)
        if self._stripped:
            text = text.strip()
        sent = self._sent.getvalue()
        if not text.startswith(sent):
            raise _diverged()
        return text.removeprefix(sent)

    def _send(self, text: str) -> str:
        """Record `text` as sent, and return it less what an earlier attempt has sent."""
        sent_before = self._sent.read(len(text))
        if not text.startswith(sent_before):
            raise _diverged()
        new_text = text.removeprefix(sent_before)
        self._sent.write(new_text)
        return new_text


def _partial_stop_length(text: str, stops: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins a stop string."""
    return max((n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)


def _diverged() -> ApiError:
    return ApiError(503, "a worker was lost, and the answer came out differently when redone. Ask again.", 1)
