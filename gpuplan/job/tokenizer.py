"""A model's tokenizer, and the tokens that end its answers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput, first_line


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each tokenizer class fails in its own way
        raise BadInput(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one from a config
        raise BadInput(f"{folder} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def encode_all(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """With nothing added. Where transformers only hands texts on, its offsets and wrappers are a third of the time."""
    if _hands_on(tokenizer, "__call__", "_encode_plus"):
        backend = tokenizer.backend_tokenizer
        if not (backend.truncation or backend.padding):
            backend.encode_special_tokens = tokenizer.split_special_tokens
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    return list(tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])


def _hands_on(tokenizer: Any, *methods: str) -> bool:
    """True if it leaves these to the `tokenizers` library. False too for a private name that transformers has lost."""
    import transformers

    base = transformers.TokenizersBackend
    return all(hasattr(base, name) and getattr(type(tokenizer), name, None) is getattr(base, name) for name in methods)


def stop_token_ids(tokenizer: Any, configs: Iterable[Mapping[str, Any]], chat: bool) -> tuple[int, ...]:
    """Those of the first config that names any; for a chat, the tokenizer's own too."""
    named: Any = next((ids for config in configs if (ids := config.get("eos_token_id")) not in (None, [])), [])
    ends = list(named) if isinstance(named, list) else [named]
    if (chat or not ends) and tokenizer.eos_token_id is not None:
        ends.append(tokenizer.eos_token_id)
    return tuple(dict.fromkeys(ends))


def answer_text(tokenizer: Any, tokens: Sequence[int], ends: Sequence[int], stops: Sequence[str]) -> str:
    """Without its end token, which need not be a special one, and cut before the first stop."""
    tokens = tokens[:-1] if tokens and tokens[-1] in ends else tokens
    text: str
    if _hands_on(tokenizer, "decode", "_decode"):
        text = tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)
    else:
        text = tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
