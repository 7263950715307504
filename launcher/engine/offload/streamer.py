"""Copy each offloaded part to the device on a side stream, while earlier layers compute.

Parts of a kind take turns in two buffers, and a module's weights are views of its buffer for good. So the fast paths
need know nothing of this. A place in a buffer always holds some layer's matrix of that size, which does for a trial.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpuplan.launcher.engine.offload.host_store import HostStore, Region
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention
from gpuplan.planner.offload import NUM_BUFFERS, Part, PartKind, copies_chosen_experts


class _Copy(NamedTuple):
    owner: nn.Module
    target: Tensor  # bytes, as [experts or rows, the rest]
    offset: int  # in the part's region


@dataclass(eq=False)
class _Buffer:
    places: dict[Hashable, Tensor] = field(default_factory=dict)
    holds: "_Streamed | None" = None  # whole, once the copies that are queued have run
    arrival: Any = None  # the event that follows them, until the compute stream has been made to wait for it


@dataclass(eq=False)
class _Streamed:
    region: Region
    buffer: _Buffer
    copies: list[_Copy] = field(default_factory=list)
    sizes: Counter[Hashable] = field(default_factory=Counter)  # how many of its tensors have each
    successor: "_Streamed | None" = None  # in its buffer
    routed_share: float | None = None  # of its experts, that a token takes. None until they have been called


class WeightStreamer:
    """Takes the offloaded tensors as they load, and then brings them back through hooks on their modules."""

    def __init__(self, store: HostStore, device: torch.device) -> None:
        self.store = store
        self._streams = torch.get_device_module(device)
        self._side = self._streams.Stream()
        self._parts: dict[tuple[int, PartKind], _Streamed] = {}
        by_kind: dict[PartKind, list[Part]] = defaultdict(list)
        for part in sorted(store.regions, key=lambda part: part.layer):
            by_kind[part.kind].append(part)
        for parts in by_kind.values():
            for turn in range(NUM_BUFFERS):
                buffer = _Buffer()
                sharing = [_Streamed(store.regions[part], buffer) for part in parts[turn::NUM_BUFFERS]]
                for index, part in enumerate(parts[turn::NUM_BUFFERS]):
                    self._parts[part.layer, part.kind] = sharing[index]
                    sharing[index - 1].successor = sharing[index]

    def streams(self, layer: int, kind: PartKind) -> bool:
        return (layer, kind) in self._parts

    @property
    def owners(self) -> set[nn.Module]:
        """The modules whose weights it brings."""
        return {copy.owner for part in self._parts.values() for copy in part.copies}

    def take(self, layer: int, kind: PartKind, owner: nn.Module, tensor: Tensor) -> Tensor:
        """Move a tensor to the host, and return the place in a buffer that is to stand for it."""
        part = self._parts[layer, kind]
        tensor = tensor.detach().contiguous()
        size = (tensor.shape, tensor.dtype)
        part.sizes[size] += 1
        if (size, part.sizes[size]) not in part.buffer.places:
            part.buffer.places[size, part.sizes[size]] = tensor.clone()
        place = part.buffer.places[size, part.sizes[size]]
        part.copies.append(_Copy(owner, _as_bytes(place), part.region.append(_as_bytes(tensor).view(-1))))
        return place

    def attach(self, blocks: Sequence[nn.Module]) -> None:
        """Hook the model's layers, once it has loaded."""
        for (layer, kind), part in sorted(self._parts.items(), reverse=True):  # a layer's linear part comes first
            owners = {copy.owner for copy in part.copies}
            if kind == "linear":  # on each of them too, since some are called from outside their layer
                for module in (blocks[layer], *owners):
                    module.register_forward_pre_hook(partial(self._before_linear, part))
                blocks[layer].register_forward_hook(partial(self._after_linear, part))
            elif owners:
                for module in owners:
                    module.register_forward_pre_hook(partial(self._before_experts, part))
                blocks[layer].register_forward_hook(partial(self._after_experts, part))

    def _before_linear(self, part: _Streamed, *_: object) -> None:
        self._fetch(part)
        self._await(part.buffer)

    def _after_linear(self, part: _Streamed, *_: object) -> None:
        self._fetch(part.successor or part)

    def _before_experts(self, part: _Streamed, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        """A small step waits for the router, and copies only the experts that it has chosen."""
        own = [copy for copy in part.copies if copy.owner is module]
        top_k_index = arguments[1] if len(arguments) == 3 else None
        part.routed_share = 1.0 if top_k_index is None else top_k_index.shape[-1] / len(own[0].target)
        is_small = top_k_index is not None and copies_chosen_experts(part.routed_share, len(top_k_index))
        if top_k_index is not None and is_small and part.buffer.holds is not part:
            self._queue(part, own, list(_runs(top_k_index.flatten().tolist())))
        else:
            self._fetch(part)
        self._await(part.buffer)

    def _after_experts(self, part: _Streamed, _block: nn.Module, _inputs: object, output: Any) -> None:
        if part.routed_share is None:
            raise UnknownAttention("its layers read their experts without calling them, so those cannot be offloaded")
        hidden = output[0] if isinstance(output, tuple) else output
        if not copies_chosen_experts(part.routed_share, hidden.shape[-2]):
            self._fetch(part.successor or part)

    def _fetch(self, part: _Streamed) -> None:
        if part.buffer.holds is not part:
            self._queue(part, part.copies, [slice(0, None)])
            part.buffer.holds = part

    def _queue(self, part: _Streamed, copies: Iterable[_Copy], runs: Sequence[slice]) -> None:
        """Queue copies into the part's buffer. They wait for all compute that is queued, which may still read it."""
        part.buffer.holds = None
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            for _, target, offset in copies:
                for run in runs:
                    part.region.copy_to(target[run].view(-1), offset + run.start * target.shape[1])
        part.buffer.arrival = self._side.record_event()

    def _await(self, buffer: _Buffer) -> None:
        """Make the compute stream, and not the host, wait for the buffer's copies."""
        if buffer.arrival is not None:
            self._streams.current_stream().wait_event(buffer.arrival)
            buffer.arrival = None


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), -1).view(torch.uint8)


def _runs(experts: Iterable[int]) -> Iterator[slice]:
    """Join neighbouring numbers, so that each run is one copy."""
    for _, group in groupby(enumerate(sorted(set(experts))), key=lambda pair: pair[1] - pair[0]):
        run = [expert for _, expert in group]
        yield slice(run[0], run[-1] + 1)
