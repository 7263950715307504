"""Read the projections that the engine merges into one buffer, so that merging them copies nothing.

Joining them after the load would leave holes all through the allocator's pages: about 15 MiB a layer, in an 8B model.
"""

import threading
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpuplan.launcher.engine.fusion.projections import GROUPS
from gpuplan.launcher.worker.weight_reader import LazyTensor


class _SharedBuffer:
    """Matrices of one width, one below the other. It is allocated when the first is read, on any loader thread."""

    def __init__(self, members: list[LazyTensor]) -> None:
        self._sizes = [member.get_shape()[0] for member in members]
        first = members[0]
        shape = (sum(self._sizes), first.get_shape()[1])
        self._allocate = partial(torch.empty, shape, dtype=first.as_dtype, device=first.device)
        self._buffer: Tensor | None = None
        self._lock = threading.Lock()

    def part(self, index: int) -> Tensor:
        with self._lock:
            if self._buffer is None:
                self._buffer = self._allocate()
        return self._buffer.split(self._sizes)[index]


def colocate_projections(tensors: dict[str, Any]) -> dict[str, Any]:
    """The same tensors, with each group of projections set to be read into one buffer."""
    tensors = dict(tensors)
    for names in GROUPS:
        suffix = f".{names[0]}.weight"
        # Experts have such names too, but are stacked as they load.
        modules = [key.removesuffix(suffix) for key in tensors if key.endswith(suffix) and ".experts." not in key]
        for module in modules:
            keys = [f"{module}.{name}.weight" for name in names]
            members = [tensors[key] for key in keys if _is_plain_matrix(tensors.get(key))]
            if len(members) == len(keys) and len({member.get_shape()[1] for member in members}) == 1:
                buffer = _SharedBuffer(members)
                for index, key in enumerate(keys):
                    tensors[key] = replace(tensors[key], destination=partial(buffer.part, index))
    return tensors


def _is_plain_matrix(tensor: object) -> bool:
    return isinstance(tensor, LazyTensor) and len(tensor.stored.shape) == 2 and tensor.as_dtype is not None
