"""The host's copy of the offloaded weights: one sparse file, which all of a pool's replicas open.

Each part has a region, at an offset that every replica works out alike. They all write the same bytes there, so they
need not take turns.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gpuplan.planner.cost.sizing import LOAD_CHUNK_BYTES
from gpuplan.planner.offload import KINDS, Part

ALIGNMENT = 512


@dataclass(eq=False)
class Region:
    """One part's tensors, end to end."""

    descriptor: int
    start: int
    n_bytes: int = 0

    def append(self, data: Tensor) -> int:
        """Write these bytes, a piece at a time, and return their offset."""
        offset = self.n_bytes
        with open(self.descriptor, "r+b", closefd=False) as file:
            file.seek(self.start + offset)
            for piece in data.split(LOAD_CHUNK_BYTES):
                file.write(piece.cpu().numpy().data)
            file.write(bytes(-len(data) % ALIGNMENT))
            self.n_bytes = file.tell() - self.start
        return offset

    def copy_to(self, target: Tensor, offset: int) -> None:
        """Queue a copy of the bytes at this offset on the current stream."""
        if target.is_cuda:
            target.copy_(self._mapped[offset : offset + len(target)], non_blocking=True)
            return
        for index, piece in enumerate(target.split(LOAD_CHUNK_BYTES)):  # mapped pages would count in a CPU's budget
            os.preadv(self.descriptor, [piece.numpy().data], self.start + offset + index * LOAD_CHUNK_BYTES)

    def pin(self) -> bool:
        """Pin its pages where they lie. False if the driver refuses.

        `Tensor.pin_memory` would copy them, and round the size up to a power of two. A refusal of the runtime's own
        call would stay pending, and fail the next kernel.
        """
        address, n_bytes = ctypes.c_void_p(self._mapped.data_ptr()), ctypes.c_size_t(self.n_bytes)
        return not ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2(address, n_bytes, 0)

    @cached_property
    def _mapped(self) -> Tensor:
        return torch.frombuffer(mmap.mmap(self.descriptor, self.n_bytes, offset=self.start), dtype=torch.uint8)


class HostStore:
    def __init__(self, path: str, parts: Iterable[Part], max_layer_bytes: int) -> None:
        descriptor = os.open(path, os.O_RDWR)
        stride = (2 * max_layer_bytes // LOAD_CHUNK_BYTES + 1) * LOAD_CHUNK_BYTES
        self.regions = {
            part: Region(descriptor, (part.layer * len(KINDS) + KINDS.index(part.kind)) * stride) for part in parts
        }

    def pin(self, parts: Iterable[Part]) -> int:
        """Pin these parts, and return the bytes of those that the driver has refused."""
        regions = (self.regions[part] for part in parts)
        return sum(region.n_bytes for region in regions if region.n_bytes and not region.pin())
