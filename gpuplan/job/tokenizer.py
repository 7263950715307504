"""Loading a model's tokenizer, encoding prompts and decoding answers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gpuplan.errors import BadInput, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
REPLACEMENT = "\ufffd"  # what bytes that are not a whole character decode to


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    """Load the tokenizer in `folder`, or raise `BadInput`."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each tokenizer class fails in its own way
        raise BadInput(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one from a config
        raise BadInput(f"{folder} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def encode_all(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenize a batch, adding no special tokens.

    Where it can, this calls the `tokenizers` backend itself: transformers' offsets and wrappers take a third of
    the time.
    """
    if _delegates_to_backend(tokenizer, "__call__", "_encode_plus"):
        backend = tokenizer.backend_tokenizer
        if not (backend.truncation or backend.padding):
            backend.encode_special_tokens = tokenizer.split_special_tokens
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    return list(tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])


def _delegates_to_backend(tokenizer: Tokenizer, *methods: str) -> bool:
    """Whether the tokenizer leaves `methods` to the `tokenizers` library. False for one that transformers lacks."""
    import transformers

    base = transformers.TokenizersBackend
    return all(hasattr(base, name) and getattr(type(tokenizer), name, None) is getattr(base, name) for name in methods)


def stop_token_ids(tokenizer: Tokenizer, configs: Iterable[Mapping[str, Any]], chat: bool) -> tuple[int, ...]:
    """The `eos_token_id` of the first config that has one. The tokenizer's is added for a chat, or if none has."""
    ends: list[int] = []
    for config in configs:
        ids = config.get("eos_token_id")
        if ids is not None and ids != []:
            ends = list(ids) if isinstance(ids, list) else [ids]
            break
    if (chat or not ends) and tokenizer.eos_token_id is not None:
        ends.append(tokenizer.eos_token_id)
    return tuple(dict.fromkeys(ends))


def answer_text(tokenizer: Tokenizer, tokens: Sequence[int], ends: Sequence[int], stops: Sequence[str]) -> str:
    """Decode an answer without its end token, which need not be a special one, and cut it at the first stop."""
    if tokens and tokens[-1] in ends:
        tokens = tokens[:-1]
    text = _decode(tokenizer, tokens)
    if REPLACEMENT in text and _decodes_in_backend(tokenizer):
        # A byte-fallback decoder replaces a whole run of byte tokens if one is invalid. A stream keeps the
        # characters that were complete before it, and has sent them to its client already.
        stream = TextStream(tokenizer)
        text = "".join(map(stream.step, tokens)) + stream.pending_text()
    return cut_at_stop(text, stops)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """Return what comes before the first stop string."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class TextStream:
    """Decodes an answer a token at a time, in whole characters, with `tokenizers`' `DecodeStream`.

    A tokenizer that decodes in Python cannot use that, and decodes the whole answer at each step.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stream = _new_decode_stream() if _decodes_in_backend(tokenizer) else None
        self._context: list[int] = []  # tokens whose text has been returned; they decide on the next space
        self._pending: list[int] = []  # tokens whose text has not

    def step(self, token: int) -> str:
        """Add a token, and return the text that it completes."""
        self._pending.append(token)
        if self._stream is None:
            text = self.pending_text()
            if text.endswith(REPLACEMENT):
                return ""
            self._context += self._pending
        else:
            backend = self._tokenizer.backend_tokenizer
            try:
                text = self._stream.step(backend, token)
            except Exception:  # it has no class of its own: an invalid byte has changed text that was returned
                text = self.pending_text()
                self._stream = _new_decode_stream()
                self._stream.step(backend, token)
            if not text:
                return ""
            self._context = self._pending
        self._pending = []
        return text

    def pending_text(self) -> str:
        """The text that is held back. An incomplete character in it is U+FFFD."""
        before = _decode(self._tokenizer, self._context)
        after = _decode(self._tokenizer, self._context + self._pending)
        if after.startswith(before):
            return after.removeprefix(before)
        return _decode(self._tokenizer, self._pending)


def _new_decode_stream() -> Any:
    from tokenizers.decoders import DecodeStream

    return DecodeStream(skip_special_tokens=True)


def _decodes_in_backend(tokenizer: Tokenizer) -> bool:
    return _delegates_to_backend(tokenizer, "decode", "_decode")


def _decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    if _decodes_in_backend(tokenizer):
        return tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)
    return tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
