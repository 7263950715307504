"""Tell one model from another: by its commit, or by a digest of its folder that does not depend on paths or times."""

import hashlib
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import read_header
from gpuplan.units import GIB

_SETTINGS = re.compile(
    r"^((generation_|adapter_|tokenizer_|(video_)?preprocessor_|processor_|(hf_)?quant(ize|ization)?_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|chat_template|vocab|merges)\.(json|jinja|txt)"
    r"|modules\.json|sentence_bert_config\.json|config_sentence_transformers\.json|\d+_\w+/.*"
    r"|\w[\w.]*\.model|\w*token\w*\.tiktoken|qwen\.tiktoken|(modeling|configuration|tokenization)\w*\.py)$"
)
_LIKE_SETTINGS = re.compile(r"^(?!\d+_\w+/).*(config|token|template|vocab|merges|\.model$)|^modeling.*\.py$")
_DIGESTED = re.compile(rf"{_SETTINGS.pattern}|^sentence_[\w-]+_config\.json$")
_WHOLE_BYTES = GIB  # a model up to this size is digested whole
_SAMPLE_BYTES = 65536
_TENSOR_SAMPLE_BYTES = 4096

Span = tuple[int, int]  # an offset in a file, and a length


def fingerprint(checkpoint: Checkpoint, pinned: str | None = None) -> str:
    """The model's fingerprint. `pinned` is a journal's: it stands if an older formula gives it."""
    current = _with_adapter(checkpoint, _digest)
    older = (_with_adapter(checkpoint, partial(_sampled_digest, names)) for names in (_SETTINGS, _LIKE_SETTINGS))
    return pinned if pinned and pinned != current and pinned in older else current


def _with_adapter(checkpoint: Checkpoint, digest: Callable[[Checkpoint], str]) -> str:
    own = checkpoint.commit or digest(checkpoint)
    return f"{own}+{_with_adapter(checkpoint.adapter, digest)}" if checkpoint.adapter else own


def _digest(checkpoint: Checkpoint) -> str:
    """Of the settings, and of every tensor: all of a small one, and a sample of a large one in a large model."""
    digest = hashlib.sha256()
    is_large = checkpoint.weight_file_bytes > _WHOLE_BYTES
    for name in _files(checkpoint, _DIGESTED):
        path = checkpoint.folder / name
        digest.update(f"{name}:{checkpoint.sizes[name]}".encode())
        if not (is_large and name in checkpoint.weight_files):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        elif zipfile.is_zipfile(path):  # torch.save's, which has a checksum of each tensor
            with zipfile.ZipFile(path) as archive:
                digest.update(repr([entry.CRC for entry in archive.infolist()]).encode())
        else:
            for piece in _read(path, [*_even_spans(checkpoint.sizes[name]), *_tensor_spans(path)]):
                digest.update(piece)
    return digest.hexdigest()[:40]


def _sampled_digest(settings: re.Pattern[str], checkpoint: Checkpoint) -> str:
    """The formula of older journals. It misses small tensors. The first took in all that looked like a setting."""
    digest = hashlib.sha256()
    for name in _files(checkpoint, settings):
        digest.update(f"{name}:{checkpoint.sizes[name]}".encode())
        for piece in _read(checkpoint.folder / name, _even_spans(checkpoint.sizes[name])):
            digest.update(piece)
    return digest.hexdigest()[:40]


def _files(checkpoint: Checkpoint, settings: re.Pattern[str]) -> list[str]:
    return sorted({*filter(settings.search, checkpoint.sizes), *checkpoint.weight_files} & checkpoint.sizes.keys())


def _even_spans(num_bytes: int) -> list[Span]:
    return [(offset, _SAMPLE_BYTES) for offset in range(0, num_bytes, max(_SAMPLE_BYTES, num_bytes // 256))]


def _tensor_spans(path: Path) -> Iterator[Span]:
    for tensor in read_header(path) if path.suffix == ".safetensors" else ():
        length = tensor.n_bytes if tensor.n_bytes <= _SAMPLE_BYTES else _TENSOR_SAMPLE_BYTES
        yield tensor.offset + tensor.n_bytes - length, length  # its end, where the rows of added tokens are


def _read(path: Path, spans: list[Span]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for offset, length in spans:
            file.seek(offset)
            yield file.read(length)
