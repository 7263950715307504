"""Remember what each operation gives on the meta device, where torch works that out in slow Python."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class _NotMeta(Exception):
    """An argument has values, on which the result's shape may depend."""


class MetaMemo(TorchDispatchMode):
    """A model's layers repeat a few operations on a few shapes, so most of a forward pass can be looked up."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op._schema.is_mutable:
            return op(*args, **kwargs)
        try:
            key = op, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values()))
        except _NotMeta:
            return op(*args, **kwargs)
        if key in self._layouts:
            shape, strides, dtype = self._layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = op(*args, **kwargs)
        if type(result) is Tensor and result.is_meta:
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result


def _signature(value: object) -> object:
    if isinstance(value, Tensor):
        if not value.is_meta:
            raise _NotMeta
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1 equals 1.0, but promotes otherwise
