"""An answer's text, a piece at a time, such that the pieces add up to the whole."""

from gpuplan.launcher.request import GenerateResult, Partial
from gpuplan.launcher.server.errors import ApiError
from gpuplan.launcher.server.preprocess import PreparedRequest


class IncrementalDetokenizer:
    def __init__(self, question: PreparedRequest, stripped: bool) -> None:
        self.question, self.stripped = question, stripped
        self._tokens: list[int] = []
        self._sent = ""

    def take(self, letter: Partial | GenerateResult) -> str:
        """The text that is new, and that no later token can change."""
        done = isinstance(letter, GenerateResult)
        self._tokens[letter.offset if isinstance(letter, Partial) else 0 :] = letter.tokens
        text = self.question.text(self._tokens)
        if not done:
            text = text.rstrip("\ufffd")  # the first bytes of a character
            stops = self.question.request.stop
            begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        if self.stripped:
            text = text.strip()
        if not text.startswith(self._sent):
            if not done and self._sent.startswith(text):  # it is being redone, and has not caught up
                return ""
            raise ApiError(503, "a worker was lost, and the answer came out differently when redone. Ask again.", 1)
        new, self._sent = text[len(self._sent) :], text
        return new
