"""A checkpoint's tensors, each read only when transformers asks for it.

They are read in long runs rather than by page faults, which are what makes a load from a network mount
take many minutes. Workers share the page cache, so the disk is read once however many there are.
"""

import math
import mmap
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuplan.errors import first_line
from gpuplan.planner.cost.sizing import LOAD_CHUNK_BYTES
from gpuplan.planner.model.files.safetensors_index import StoredTensor, damaged, read_header

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # a biased power of two, which torch can do little with
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Shard(NamedTuple):
    """One tensor-parallel rank's part of a tensor."""

    dimension: int
    rank: int
    num_ranks: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.chunk(self.num_ranks, self.dimension)[self.rank]


class WeightFile:
    """An open weights file. `on_read` gets the number of bytes of each read."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self.path = path
        self.on_read = on_read
        self.file = path.open("rb", buffering=0)

    @cached_property
    def mapping(self) -> mmap.mmap:
        return mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)

    def read(self, offset: int, n_bytes: int, ahead_bytes: int = 0) -> Tensor:
        if ahead_bytes and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), offset + n_bytes, ahead_bytes, os.POSIX_FADV_WILLNEED)
        buffer = torch.empty(n_bytes, dtype=torch.uint8)
        view = buffer.numpy().data
        while view:
            n = os.preadv(self.file.fileno(), [view], offset + n_bytes - len(view))
            if not n:
                raise damaged(self.path, "it is truncated")
            view = view[n:]
        self.on_read(n_bytes)
        return buffer


@dataclass
class LazyTensor:
    """A tensor that is read when it is indexed. It stands where transformers expects a safetensors slice."""

    file: WeightFile
    stored: StoredTensor
    as_dtype: torch.dtype | None = None  # converted piece by piece, so that both forms are never held
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    shard: Shard | None = None
    may_map: bool = False  # used as it is on the CPU, so replicas can share the file's pages
    destination: Callable[[], Tensor] | None = None  # gives the memory to read into, in place of a new tensor

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.stored.dtype]

    def get_dtype(self) -> str:
        return self.stored.dtype

    def get_shape(self) -> list[int]:
        shape = list(self.stored.shape)
        if self.shard:
            shape[self.shard.dimension] //= self.shard.num_ranks
        return shape

    @property
    def read_bytes(self) -> int:
        if self.shard and self.shard.dimension == 0:  # other ranks' rows are skipped
            return self.stored.n_bytes // self.shard.num_ranks
        return self.stored.n_bytes

    def __getitem__(self, index: Any) -> Tensor:
        stored = self.stored
        dtype = self.as_dtype if self.as_dtype and self.dtype.is_floating_point else self.dtype
        if stored.strides is not None or not stored.shape or not stored.n_bytes:
            whole = self.file.read(stored.offset, stored.n_bytes).view(self.dtype)
            whole = whole.as_strided(stored.shape, stored.strides) if stored.strides else whole.view(stored.shape)
            if self.shard:
                whole = self.shard.of(whole)
            return whole.contiguous()[index]
        if self.may_map and dtype == self.dtype and not self.shard and stored.offset % dtype.itemsize == 0:
            return self._mapped()[index]
        if self.destination:
            tensor = self.destination()
        else:
            tensor = torch.empty(self.get_shape(), dtype=dtype, device=self.device)
        for start, rows in self._pieces():
            tensor[start : start + len(rows)] = rows
        return tensor[index]

    def _pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Read the shard in chunks of rows. Yield each with the index of its first row."""
        n_rows, *rest = self.get_shape()[:1] + list(self.stored.shape[1:])
        row_bytes = self.stored.n_bytes // self.stored.shape[0]
        first = n_rows * self.shard.rank if self.shard and self.shard.dimension == 0 else 0
        chunk_rows = max(1, LOAD_CHUNK_BYTES // row_bytes)
        for start in range(0, n_rows, chunk_rows):
            n = min(chunk_rows, n_rows - start)
            ahead = min(chunk_rows, n_rows - start - n) * row_bytes
            rows = self.file.read(self.stored.offset + (first + start) * row_bytes, n * row_bytes, ahead)
            rows = rows.view(self.dtype).view(n, *rest)
            if self.shard and self.shard.dimension:
                rows = self.shard.of(rows)
            yield start, rows

    def _mapped(self) -> Tensor:
        for _ in self._pieces():  # into the page cache
            pass
        count = math.prod(self.stored.shape)
        tensor = torch.frombuffer(self.file.mapping, dtype=self.dtype, count=count, offset=self.stored.offset)
        tensor.view(torch.uint8)[:: mmap.PAGESIZE].max()  # and into this process, where its budget counts them
        return tensor.view(self.stored.shape)


def open_tensors(path: Path, on_read: Callable[[int], None]) -> dict[str, LazyTensor | Tensor]:
    try:
        stored = read_header(path) if path.suffix == ".safetensors" else _read_pickle_index(path)
        if stored is None:
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (RuntimeError, EOFError, OSError, AttributeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise damaged(path, first_line(error)) from None
    file = WeightFile(path, on_read)
    return {tensor.name: LazyTensor(file, tensor) for tensor in stored}


def _read_pickle_index(path: Path) -> list[StoredTensor] | None:
    """Where a .bin file's tensors lie. None for the format before torch 1.6, which can only be read whole."""
    if not zipfile.is_zipfile(path):
        return None
    names = {dtype: name for name, dtype in DTYPES.items()}
    stored = []
    for name, tensor in torch.load(path, map_location="meta", weights_only=True).items():
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if start is None:
            return None
        span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
        stored.append(
            StoredTensor(
                name,
                names[tensor.dtype],
                tuple(tensor.shape),
                start + tensor.storage_offset() * tensor.itemsize,
                span * tensor.itemsize if tensor.numel() else 0,
                None if tensor.is_contiguous() else tensor.stride(),
            )
        )
    return stored
