"""A step's sequences, as its recurrent layers see them."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import ForwardBatch, Indices
from gpuplan.launcher.engine.transfers import upload


class StateSegments:
    """For each sequence: its first token in the step, its number of tokens, and the rows of its state before and after.

    All layers of the step share it. No sequence's target is another's source, so they may run in any order.
    """

    def __init__(self, tensor: Tensor, num_tokens: int, host: Indices | None = None) -> None:
        self.tensor = tensor  # int64 [sequences, 4]
        self.first_tokens, self.counts, self.sources, self.targets = tensor.unbind(1)
        self.num_tokens = num_tokens
        self._host = host  # None within a CUDA graph, where every sequence has one token
        self._tiles: dict[int, Tensor] = {}

    @classmethod
    def of_batch(cls, batch: ForwardBatch, device: torch.device) -> "StateSegments":
        assert batch.state_indices is not None
        host = np.column_stack((np.cumsum(batch.query_lens) - batch.query_lens, batch.query_lens, batch.state_indices))
        return cls(upload(host, device), len(batch.tokens), host)

    @classmethod
    def of_graph(cls, sources: Tensor, targets: Tensor) -> "StateSegments":
        tokens = torch.arange(len(sources), device=sources.device)
        return cls(torch.stack((tokens, torch.ones_like(tokens), sources, targets), dim=1), len(tokens))

    @property
    def is_decode(self) -> bool:
        return self.num_tokens == len(self.tensor)

    @cached_property
    def decodes(self) -> Tensor:
        """The rows of `tensor` that have one token."""
        if self._host is None or self.is_decode:
            return self.tensor
        return upload(self._host[self._host[:, 1] == 1], self.tensor.device)

    @cached_property
    def prefills(self) -> list[list[int]]:
        """The other rows, on the host."""
        return [] if self._host is None else self._host[self._host[:, 1] > 1].tolist()

    @cached_property
    def sequence_of_token(self) -> Tensor:
        return torch.repeat_interleave(self.counts, output_size=self.num_tokens)

    @cached_property
    def prefill_tensor(self) -> Tensor:
        """`prefills`, on the device."""
        return upload(np.array(self.prefills), self.tensor.device)

    def tiles(self, tile_tokens: int) -> Tensor:
        """Cut the sequences into runs of so many tokens. Each is its row of `tensor`, and the tokens before it."""
        if tile_tokens not in self._tiles:
            self._tiles[tile_tokens] = self._cut(tile_tokens)
        return self._tiles[tile_tokens]

    def _cut(self, tile_tokens: int) -> Tensor:
        if self._host is None:
            return F.pad(self.tensor, (0, 1))
        tiles = [(*row, offset) for row in self._host.tolist() for offset in range(0, row[1], tile_tokens)]
        return upload(np.array(tiles), self.tensor.device)
