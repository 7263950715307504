"""How tensors travel between the ranks of a replica: directly, or through host memory.

Hidden states only ever go forward, in the order of the steps and with no tags, and a send may block
until it is received. Those are NCCL's rules.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PATTERN_SIZES = (1024, 2**20)  # NCCL changes protocol with the size of a message
MAX_SENDS_IN_FLIGHT = 2


class LinkFault(Exception):
    """A link has corrupted a test pattern, or failed to carry it."""


class Communicator(ABC):
    """One rank's links to the others. Ranks are numbered stage by stage, `tensor_parallel` of them to a stage."""

    def __init__(self, rank: int, world_size: int, tensor_parallel: int, device: torch.device) -> None:
        self.rank = rank
        self.world_size = world_size
        self.tensor_parallel = tensor_parallel
        self.device = device
        first_peer = rank - rank % tensor_parallel
        self.peers = range(first_peer, first_peer + tensor_parallel)  # this stage's ranks

    @abstractmethod
    def send(self, tensor: Tensor) -> None:
        """Send to the same rank of the next stage."""

    @abstractmethod
    def receive(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Receive from the same rank of the previous stage."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over this stage's ranks."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """This stage's ranks' tensors, joined along the last dimension."""

    def test(self) -> None:
        """Send a pattern over each link in use. A bad link reports success, so only a comparison shows it."""
        # NCCL connects two ranks at their first message. With even stages sending first and odd ones receiving
        # first, that takes two rounds however long the pipeline is.
        sends_first = (self.rank // self.tensor_parallel) % 2 == 0
        for size in PATTERN_SIZES:
            if sends_first:
                self._test_send(size)
                self._test_receive(size)
            else:
                self._test_receive(size)
                self._test_send(size)
            if self.tensor_parallel > 1:
                patterns = [pattern(size, peer) for peer in self.peers]
                own = pattern(size, self.rank).to(self.device)
                expect_pattern(self.all_gather(own), torch.cat(patterns), "gather")
                expect_pattern(self.all_reduce(own), torch.stack(patterns).sum(0), "sum")

    def _test_send(self, size: int) -> None:
        if self.rank < self.world_size - self.tensor_parallel:
            self.send(pattern(size, self.rank).to(self.device))

    def _test_receive(self, size: int) -> None:
        if self.rank >= self.tensor_parallel:
            expect_pattern(
                self.receive((size,), torch.float32), pattern(size, self.rank - self.tensor_parallel), "send"
            )


def pattern(size: int, seed: int) -> Tensor:
    """A test pattern of whole numbers, so that their sums are exact in any order."""
    return torch.randint(1, 2**16, (size,), generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def expect_pattern(arrived: Tensor, expected: Tensor, operation: str) -> None:
    """Raise `LinkFault` unless the two are equal."""
    wrong = int((arrived.cpu() != expected).sum())
    if wrong:
        raise LinkFault(f"a test pattern arrived corrupted ({wrong:,} of {len(expected):,} numbers in a {operation})")


class DistCommunicator(Communicator):
    """torch.distributed. The ranks meet through a file, so no port is fixed. Making one waits for all of them."""

    def __init__(
        self, rank: int, world_size: int, tensor_parallel: int, device: torch.device, backend: str, rendezvous: str
    ) -> None:
        super().__init__(rank, world_size, tensor_parallel, device)
        # The supervisor watches for hangs; a first stage may rightly wait long for a last one to load.
        timeout = timedelta(hours=12)
        store = dist.FileStore(rendezvous, world_size)
        # NCCL's group is made with no peer present. Without this, a rank whose imports are slow would look like a
        # hung link to the others.
        store.set(f"arrived {rank}", "")
        store.wait([f"arrived {other}" for other in range(world_size)], timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        self.group: Any = None
        if 1 < tensor_parallel < world_size:  # every rank must take part in making every group
            stages = [range(first, first + tensor_parallel) for first in range(0, world_size, tensor_parallel)]
            groups = [dist.new_group(list(stage), timeout) for stage in stages]
            self.group = groups[rank // tensor_parallel]
        self.transport_device = device if backend == "nccl" else torch.device("cpu")
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def send(self, tensor: Tensor) -> None:
        while len(self._sends) >= MAX_SENDS_IN_FLIGHT:
            self._sends.popleft()[0].wait()
        tensor = tensor.to(self.transport_device).contiguous()
        self._sends.append((dist.isend(tensor, self.rank + self.tensor_parallel), tensor))

    def receive(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self.transport_device)
        dist.recv(tensor, self.rank - self.tensor_parallel)
        return tensor.to(self.device)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.transport_device).contiguous()
        dist.all_reduce(tensor, group=self.group)
        return tensor.to(self.device)

    def all_gather(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.transport_device).contiguous()
        parts = [torch.empty_like(tensor) for _ in self.peers]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.cat(parts, dim=-1).to(self.device)


class HostCommunicator(Communicator):
    """Each card copies to and from host memory only, and the bytes cross in a pipe."""

    def __init__(
        self, rank: int, world_size: int, tensor_parallel: int, device: torch.device, pipes: Mapping[int, Connection]
    ) -> None:
        super().__init__(rank, world_size, tensor_parallel, device)
        self.pipes = pipes

    def send(self, tensor: Tensor) -> None:
        self._send_to(self.rank + self.tensor_parallel, tensor)

    def receive(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._receive_from(self.rank - self.tensor_parallel, size, dtype)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._exchange(tensor).sum(0)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.cat(self._exchange(tensor).unbind(), dim=-1)

    def _exchange(self, tensor: Tensor) -> Tensor:
        """All the peers' tensors, stacked, by way of the first peer."""
        leader, *others = self.peers
        if self.rank != leader:
            self._send_to(leader, tensor)
            return self._receive_from(leader, (self.tensor_parallel, *tensor.shape), tensor.dtype)
        stacked = torch.stack(
            [tensor, *(self._receive_from(peer, tuple(tensor.shape), tensor.dtype) for peer in others)]
        )
        for peer in others:
            self._send_to(peer, stacked)
        return stacked

    def _send_to(self, rank: int, tensor: Tensor) -> None:
        if tensor.numel():
            self.pipes[rank].send_bytes(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)

    def _receive_from(self, rank: int, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(size, dtype=dtype)
        if tensor.numel():
            self.pipes[rank].recv_bytes_into(tensor.flatten().view(torch.uint8).numpy().data)
        return tensor.to(self.device)
