"""The incremental detokenizer. Stops, streams and final answers all use it, so they agree."""

import codecs
import functools
from collections.abc import Collection, Sequence

from gpuplan.job.prompt.tokenizer import Tokenizer, decode

REPLACEMENT = "\ufffd"  # what bytes that are not a whole character decode to
CONTEXT_TOKENS = 8  # decoded again before each new token, for its leading space and a character's first bytes


class Detokenizer:
    """Turns an answer's tokens into its text, which ends before the first stop string.

    Text is never taken back, so what a later token could change is held: part of a character, or the start of a stop.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        ends: Collection[int] = (),
        stops: Sequence[str] = (),
        after: Sequence[int] = (),
        skip_chars: int = 0,
    ) -> None:
        """`after` is a prompt that the text continues. `skip_chars` of the first token are not the answer's."""
        self.stopped = False
        self._ends = ends
        self._stops = stops
        self._stop_tokens = _special_tokens_in(tokenizer, tuple(stops))
        self._skip_chars = skip_chars
        self._held_tokens: list[int] = []
        self._held_text = ""
        self._stream = TextStream(tokenizer)
        if after:
            self._stream.feed(after[-CONTEXT_TOKENS:])
            self._stream.flush()

    def feed(self, new_tokens: Sequence[int]) -> str:
        """Add tokens, and return the text that is now final."""
        if self.stopped:
            return ""
        tokens = [*self._held_tokens, *new_tokens]
        self._held_tokens = []
        if not self._stop_tokens.isdisjoint(tokens):
            end = next(i for i, token in enumerate(tokens) if token in self._stop_tokens)
            text = self._release(self._stream.feed(tokens[:end]) + self._stream.flush(), is_last=True)
            self.stopped = True
            return text
        if tokens and tokens[-1] in self._ends:  # it need not be special, and has no text if the answer ends with it
            self._held_tokens.append(tokens.pop())
        return self._release(self._stream.feed(tokens), is_last=False)

    def finish(self, new_tokens: Sequence[int] = ()) -> str:
        """Add the last tokens, and return all the text that is left."""
        text = self.feed(new_tokens)
        if self.stopped:
            return text
        return text + self._release(self._stream.flush(), is_last=True)

    def _release(self, new_text: str, is_last: bool) -> str:
        text = self._held_text + new_text[self._skip_chars :]
        self._skip_chars = max(0, self._skip_chars - len(new_text))
        self.stopped = any(stop in text for stop in self._stops)
        if self.stopped:
            return cut_at_stop(text, self._stops)
        end = len(text) if is_last else _start_of_partial_stop(text, self._stops)
        self._held_text = text[end:]
        return text[:end]


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """Return what comes before the first stop string."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _start_of_partial_stop(text: str, stops: Sequence[str]) -> int:
    """Where the longest end of `text` that begins a stop string starts. The text's length, if none does."""
    first = max(0, len(text) - max(map(len, stops), default=0))
    starts = (i for i in range(first, len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    return next(starts, len(text))


@functools.lru_cache(maxsize=64)
def _special_tokens_in(tokenizer: Tokenizer, stops: tuple[str, ...]) -> frozenset[int]:
    """The first special token that each stop string spells. Such a token has no text, so it stops by itself."""
    special = _vocabulary(tokenizer).special
    tokens = set()
    for stop in stops:
        if spelled := [(stop.index(name), token) for token, name in special.items() if name in stop]:
            tokens.add(min(spelled)[1])
    return frozenset(tokens)


class TextStream:
    """Decodes tokens as they come, in whole characters, at a constant cost for each.

    The pieces add up to what decoding the whole gives, but for one thing: a byte-fallback decoder replaces a whole
    run of bytes if one is invalid, and here the run's complete characters survive.
    """

    def __init__(self, tokenizer: Tokenizer, spell_special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = _vocabulary(tokenizer)
        self._skipped: Collection[int] = () if spell_special else self._vocabulary.special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # holds the byte tokens of part of a character
        self._window: list[int] = []  # the last few tokens
        self._num_returned = 0  # of the characters that the window decodes to

    def feed(self, tokens: Sequence[int]) -> str:
        """Add tokens, and return the text that they complete."""
        self._window += self._whole_characters([token for token in tokens if token not in self._skipped])
        text = decode(self._tokenizer, self._window)
        num_held = 1 if text.endswith(REPLACEMENT) else 0  # in a byte-level tokenizer, the next token may complete it
        new_text = text[self._num_returned : len(text) - num_held]
        self._num_returned += len(new_text)
        if len(self._window) > 2 * CONTEXT_TOKENS:
            self._slide(num_unreturned=len(text) - self._num_returned)
        return new_text

    def flush(self) -> str:
        """Return the text that is held. Part of a character is U+FFFD."""
        self._window += self._flush_bytes()
        new_text = decode(self._tokenizer, self._window)[self._num_returned :]
        self._num_returned += len(new_text)
        return new_text

    def _slide(self, num_unreturned: int) -> None:
        start = len(self._window) - CONTEXT_TOKENS
        while 0x80 <= self._vocabulary.byte_of.get(self._window[start], 0) < 0xC0:  # inside a character
            start -= 1
        # A decoder may strip the white space round its text. If nothing else were left, that would be lost.
        if text := decode(self._tokenizer, self._window[start:]):
            self._window = self._window[start:]
            self._num_returned = len(text) - num_unreturned

    def _whole_characters(self, tokens: list[int]) -> list[int]:
        """The tokens, with their byte-fallback ones held back or replaced so that they are valid UTF-8."""
        byte_of = self._vocabulary.byte_of
        if not byte_of:
            return tokens
        whole = []
        for token in tokens:
            if token in byte_of:
                whole += self._vocabulary.byte_tokens(self._utf8.decode(bytes([byte_of[token]])))
            else:
                whole += [*self._flush_bytes(), token]
        return whole

    def _flush_bytes(self) -> list[int]:
        pending, _ = self._utf8.getstate()
        return self._vocabulary.byte_tokens(self._utf8.decode(b"", final=True)) if pending else []


class _Vocabulary:
    """A tokenizer's special tokens, and its byte-fallback tokens beyond ASCII."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = list({*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids})
        self.special = {
            token: name
            for token, name in zip(added, tokenizer.convert_ids_to_tokens(added), strict=True)
            if name.strip("▁ \t\n") and not decode(tokenizer, [token], skip_special=True)
        }

        vocab = tokenizer.get_vocab()
        self._token_of = {byte: vocab[name] for byte in range(0x80, 0x100) if (name := f"<0x{byte:02X}>") in vocab}
        falls_back = len(self._token_of) == 0x80 and decode(tokenizer, self.byte_tokens("é")) == "é"
        self.byte_of = {token: byte for byte, token in self._token_of.items()} if falls_back else {}

    def byte_tokens(self, text: str) -> list[int]:
        return [self._token_of[byte] for byte in text.encode()]


_vocabulary = functools.lru_cache(maxsize=4)(_Vocabulary)
