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
SENDS_UNDER_WAY = 2


class LinkFault(Exception):
    pass


class Communicator(ABC):
    def __init__(self, rank: int, ranks: int, tensor: int, device: torch.device) -> None:
        self.rank, self.ranks, self.tensor, self.device = rank, ranks, tensor, device
        self.peers = range(rank - rank % tensor, rank - rank % tensor + tensor)  # this stage's ranks

    @abstractmethod
    def send(self, tensor: Tensor) -> None:
        """To the same rank of the next stage."""

    @abstractmethod
    def receive(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """From the same rank of the previous stage."""

    @abstractmethod
    def sum(self, tensor: Tensor) -> Tensor:
        """Over this stage's ranks."""

    @abstractmethod
    def gather(self, tensor: Tensor) -> Tensor:
        """This stage's ranks' tensors, joined along the last dimension."""

    def test(self) -> None:
        """Send a pattern over each link in use. A bad link reports success, so only a comparison shows it."""
        # NCCL connects two ranks at their first message. With even stages sending first and odd ones receiving
        # first, that takes two rounds however long the pipeline is.
        sends_first = (self.rank // self.tensor) % 2 == 0
        for size in PATTERN_SIZES:
            if sends_first:
                self._test_send(size)
                self._test_receive(size)
            else:
                self._test_receive(size)
                self._test_send(size)
            if self.tensor > 1:
                patterns = [pattern(size, peer) for peer in self.peers]
                expect_pattern(self.gather(pattern(size, self.rank).to(self.device)), torch.cat(patterns), "gather")
                expect_pattern(self.sum(pattern(size, self.rank).to(self.device)), torch.stack(patterns).sum(0), "sum")

    def _test_send(self, size: int) -> None:
        if self.rank < self.ranks - self.tensor:
            self.send(pattern(size, self.rank).to(self.device))

    def _test_receive(self, size: int) -> None:
        if self.rank >= self.tensor:
            expect_pattern(self.receive((size,), torch.float32), pattern(size, self.rank - self.tensor), "send")


def pattern(size: int, seed: int) -> Tensor:
    """Whole numbers, so that their sums are exact in any order."""
    return torch.randint(1, 2**16, (size,), generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def expect_pattern(arrived: Tensor, expected: Tensor, operation: str) -> None:
    """Raise `LinkFault` unless the two are equal."""
    if wrong := int((arrived.cpu() != expected).sum()):
        raise LinkFault(f"a test pattern arrived corrupted ({wrong:,} of {len(expected):,} numbers in a {operation})")


class DistCommunicator(Communicator):
    """torch.distributed. The ranks meet through a file, so no port is fixed. Making one waits for all of them."""

    def __init__(self, rank: int, ranks: int, tensor: int, device: torch.device, backend: str, rendezvous: str) -> None:
        super().__init__(rank, ranks, tensor, device)
        # The supervisor watches for hangs; a first stage may rightly wait long for a last one to load.
        patience = timedelta(hours=12)
        store = dist.FileStore(rendezvous, ranks)
        # NCCL's group is made with no peer present. Without this, a rank whose imports are slow would look like a
        # hung link to the others.
        store.set(f"arrived {rank}", "")
        store.wait([f"arrived {other}" for other in range(ranks)], patience)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=patience)
        self.group: Any = None
        if 1 < tensor < ranks:  # every rank must take part in making every group
            groups = [dist.new_group(list(range(at, at + tensor)), patience) for at in range(0, ranks, tensor)]
            self.group = groups[rank // tensor]
        self.wire = device if backend == "nccl" else torch.device("cpu")
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def send(self, tensor: Tensor) -> None:
        while len(self._sends) >= SENDS_UNDER_WAY:
            self._sends.popleft()[0].wait()
        tensor = tensor.to(self.wire).contiguous()
        self._sends.append((dist.isend(tensor, self.rank + self.tensor), tensor))

    def receive(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self.wire)
        dist.recv(tensor, self.rank - self.tensor)
        return tensor.to(self.device)

    def sum(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.wire).contiguous()
        dist.all_reduce(tensor, group=self.group)
        return tensor.to(self.device)

    def gather(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.wire).contiguous()
        parts = [torch.empty_like(tensor) for _ in self.peers]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.cat(parts, dim=-1).to(self.device)


class HostCommunicator(Communicator):
    """Each card copies to and from host memory only, and the bytes cross in a pipe."""

    def __init__(
        self, rank: int, ranks: int, tensor: int, device: torch.device, pipes: Mapping[int, Connection]
    ) -> None:
        super().__init__(rank, ranks, tensor, device)
        self.pipes = pipes

    def send(self, tensor: Tensor) -> None:
        self._put(self.rank + self.tensor, tensor)

    def receive(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._get(self.rank - self.tensor, size, dtype)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._exchange(tensor).sum(0)

    def gather(self, tensor: Tensor) -> Tensor:
        return torch.cat(self._exchange(tensor).unbind(), dim=-1)

    def _exchange(self, tensor: Tensor) -> Tensor:
        """All the peers' tensors, stacked, by way of the first peer."""
        leader, *others = self.peers
        if self.rank != leader:
            self._put(leader, tensor)
            return self._get(leader, (self.tensor, *tensor.shape), tensor.dtype)
        stacked = torch.stack([tensor, *(self._get(peer, tuple(tensor.shape), tensor.dtype) for peer in others)])
        for peer in others:
            self._put(peer, stacked)
        return stacked

    def _put(self, rank: int, tensor: Tensor) -> None:
        if tensor.numel():
            self.pipes[rank].send_bytes(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)

    def _get(self, rank: int, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(size, dtype=dtype)
        if tensor.numel():
            self.pipes[rank].recv_bytes_into(tensor.flatten().view(torch.uint8).numpy().data)
        return tensor.to(self.device)
