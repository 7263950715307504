"""An answer's text for its client, in pieces that add up to the final text."""

import io

from gpuplan.launcher.frontend.api_errors import ApiError
from gpuplan.launcher.request import GenerateResult, Partial, Preamble
from gpuplan.launcher.server.preprocess import PreparedRequest


class ReplyStream:
    """Turns one request's outputs into text for its client, on the server's event loop.

    If `stripped`, white space at the start is dropped, and any at the end is held. An answer that is redone on another
    replica is checked against what was sent, and goes on from there.
    """

    def __init__(self, prepared: PreparedRequest, stripped: bool) -> None:
        self._prepared = prepared
        self._stripped = stripped
        self._sent = io.StringIO(newline="")  # its position is how far the current attempt has come
        self._tokens: list[int] = []  # of the current attempt

    def take(self, output: Partial | GenerateResult) -> str:
        """Return the text that is new, and that no later token can change."""
        if isinstance(output, GenerateResult):
            return self._finish(output)
        if output.offset == 0:
            self._restart(output.preamble)
        self._tokens += output.tokens
        return self._send(self._strip(self._detokenizer.feed(output.tokens)))

    def _restart(self, preamble: Preamble) -> None:
        self._detokenizer = self._prepared.detokenizer(preamble)
        self._tokens = []
        self._held_space = ""
        self._sent.seek(0)

    def _finish(self, result: GenerateResult) -> str:
        if not self._tokens or list(result.tokens[: len(self._tokens)]) != self._tokens:
            self._restart(result.preamble)
        text = self._send(self._strip(self._detokenizer.finish(result.tokens[len(self._tokens) :])))
        if self._sent.read():
            raise _diverged()
        return text

    def _strip(self, text: str) -> str:
        if not self._stripped:
            return text
        words = text.rstrip()
        if not words:
            self._held_space += text
            return ""
        ready = self._held_space + words
        self._held_space = text[len(words) :]
        return ready if self._sent.tell() else ready.lstrip()

    def _send(self, text: str) -> str:
        """Record `text` as sent, and return it less what an earlier attempt has sent."""
        sent_before = self._sent.read(len(text))
        if not text.startswith(sent_before):
            raise _diverged()
        new_text = text.removeprefix(sent_before)
        self._sent.write(new_text)
        return new_text


def _diverged() -> ApiError:
    return ApiError(503, "a worker was lost, and the answer came out differently when redone. Ask again.", 1)
