"""Count a forward pass's live activations and its FLOPs, on the meta device."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


class _Counter(TorchFunctionMode):
    """A storage counts from the call that returns it until it is freed. Attention is taken to be a fused kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_elements = 0
        self.flops = 0
        self._live: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            query, key, value = args[:3]
            self.flops += 4 * query.numel() * key.shape[-2]
            result = query.new_empty(*query.shape[:-1], value.shape[-1])
        else:
            result = function(*args, **kwargs or {})
        if function is F.linear or function in _CONVOLUTIONS:
            self.flops += 2 * result.numel() * args[1][0].numel()
        if isinstance(result, Tensor) and not any(_shares_storage(result, given) for given in args):
            self.count(result)
        return result

    def count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._live[storage] = storage.nbytes() // tensor.element_size()
        self.peak_elements = max(self.peak_elements, sum(self._live.values()))


def pass_costs(forward: Callable[..., object], inputs: Mapping[str, Tensor]) -> tuple[int, int]:
    """The most elements that are alive at once, with the inputs, and the FLOPs of products and convolutions."""
    counter = _Counter()
    on_meta = {name: tensor.to("meta") for name, tensor in inputs.items()}
    for tensor in on_meta.values():
        counter.count(tensor)
    with torch.no_grad(), counter:
        forward(**on_meta)
    return counter.peak_elements, counter.flops


def _shares_storage(result: Tensor, given: object) -> bool:
    return isinstance(given, Tensor) and given.untyped_storage() is result.untyped_storage()
