"""Where a checkpoint's tensors lie and how large they are, without reading them."""

import contextlib
import json
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.hub_errors import hub_errors

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int
    n_bytes: int
    strides: tuple[int, ...] | None = None  # where a .bin file holds it other than row by row


def read_header(path: Path) -> list[StoredTensor]:
    """The tensors of a safetensors file, which is checked to be as long as they need."""
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        tensors = []
        for name, entry in header.items():
            start, end = entry["data_offsets"]  # from the end of the header
            tensors.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start))
    except (OSError, struct.error, ValueError, KeyError, TypeError, AttributeError):
        raise damaged(path, "it is not a safetensors file") from None
    needed = max((tensor.offset + tensor.n_bytes for tensor in tensors), default=0)
    if path.stat().st_size < needed:
        raise damaged(path, f"it is truncated, at {path.stat().st_size:,} of {needed:,} bytes")
    return tensors


def damaged(path: Path, how: str) -> BadInput:
    real = f"the file that it links to, {path.resolve()}" if path.is_symlink() else "it"  # a cache would link it again
    return BadInput(f"the weights file {path} is damaged: {how}. Delete {real}, and download or copy it again.")


def stored_tensors(checkpoint: Checkpoint, remote: bool) -> Iterable[StoredTensor]:
    """The checkpoint's tensors, from the headers on disk or, if `remote`, on the Hub. Empty if neither has them."""
    paths = [checkpoint.folder / name for name in checkpoint.weight_files]
    if not paths or paths[0].suffix != ".safetensors":
        return []
    if all(path.exists() for path in paths):
        return [tensor for path in paths for tensor in read_header(path)]
    if remote and checkpoint.commit:
        from huggingface_hub import get_safetensors_metadata, parse_safetensors_file_metadata

        with contextlib.suppress(GpuplanError), hub_errors(checkpoint.name, checkpoint.folder):
            name, commit = checkpoint.name, checkpoint.commit
            if len(paths) == 1:  # whatever it is called
                files = [parse_safetensors_file_metadata(name, paths[0].name, revision=commit)]
            else:
                files = list(get_safetensors_metadata(name, revision=commit).files_metadata.values())
            return [
                StoredTensor(key, t.dtype, tuple(t.shape), 0, t.data_offsets[1] - t.data_offsets[0])
                for file in files
                for key, t in file.tensors.items()
            ]
    return []
