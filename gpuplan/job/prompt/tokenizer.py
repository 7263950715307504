"""Loading a model's tokenizer, and encoding and decoding with it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gpuplan.errors import BadInput, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
Tokens = tuple[int, ...]


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    """Load the tokenizer in `folder`, or raise `BadInput`."""
    from transformers import AutoTokenizer

    # Where mistral-common is installed, transformers would prefer its tokenizer, which has no template to read.
    options = {"mistral_format": False} if (folder / "tekken.json").exists() else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # each tokenizer class fails in its own way
        raise BadInput(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one from a config
        raise BadInput(f"{folder} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def any_of(token_names: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of these names that it can. With none, it never matches."""
    alternatives = "|".join(map(re.escape, sorted(token_names, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def encode_all(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenize a batch, adding no special tokens."""
    if backend := plain_backend(tokenizer, tokenizer.split_special_tokens):
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    return list(tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])


def plain_backend(tokenizer: Tokenizer, split_special_tokens: bool) -> Any:
    """The `tokenizers` backend, set to cut and pad nothing. None if the tokenizer's class does more than call it.

    transformers' offsets and wrappers take a third of the time. It sets the backend again at each of its own calls.
    """
    if not _delegates_to_backend(type(tokenizer), "__call__", "_encode_plus"):
        return None
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = split_special_tokens
    return backend


def _delegates_to_backend(kind: type, *methods: str) -> bool:
    """Whether a tokenizer class leaves `methods` to the `tokenizers` library. False for one that transformers lacks."""
    import transformers

    base = transformers.TokenizersBackend
    return all(hasattr(base, name) and getattr(kind, name, None) is getattr(base, name) for name in methods)


def decode(tokenizer: Tokenizer, tokens: Sequence[int], skip_special: bool = False) -> str:
    """Decode tokens as they are, with no cleaning up of spaces."""
    if _delegates_to_backend(type(tokenizer), "decode", "_decode"):
        return tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=skip_special)
    return str(tokenizer.decode(list(tokens), skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))
