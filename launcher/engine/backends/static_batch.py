"""Static batching: a padded batch runs from start to end before the next begins."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.base import Engine, RequestKind
from gpuplan.launcher.engine.transfers import upload
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.planner.plan import BatchLimits


class StaticBatchEngine(Engine[RequestKind]):
    """A request stays in `waiting` until it has its result, so a batch that fails loses nothing."""

    def __init__(self, planned: BatchLimits, report: Callable[[Resized], None], oom_backoff: int) -> None:
        super().__init__(planned, report, oom_backoff)
        self.waiting: dict[int, RequestKind] = {}
        self._usage = (0, 0.0)

    def add_request(self, request: RequestKind) -> None:
        self.waiting[request.id] = request

    def abort(self, ids: Collection[int]) -> None:
        self.waiting = {id: request for id, request in self.waiting.items() if id not in ids}

    def reset_cache(self) -> None:
        """Nothing is held between batches."""

    def num_unfinished(self) -> int:
        return len(self.waiting)

    def num_wanted(self) -> int:
        return self.limits.max_sequences - len(self.waiting)

    def usage(self) -> tuple[int, float]:
        return self._usage

    def next_batch(self, alike: Callable[[RequestKind, RequestKind], bool]) -> list[RequestKind]:
        """The longest request, and as many that are `alike` as the token budget has room for."""
        first, *others = sorted(self.waiting.values(), key=lambda request: -request.num_prompt_tokens)
        limits = self.limits
        room = min(limits.kv_tokens // first.max_tokens, limits.step_tokens // first.num_prompt_tokens)
        max_num_seqs = max(1, min(limits.max_sequences, room))
        requests = [first, *(other for other in others if alike(first, other))][:max_num_seqs]
        self._usage = len(requests), min(1.0, len(requests) * first.max_tokens / self.limits.kv_tokens)
        return requests


def padded(
    rows: Sequence[Sequence[int]], pad_token_id: int, device: torch.device, *, left: bool
) -> tuple[Tensor, Tensor]:
    """Token ids padded to the longest row, and their attention mask."""
    width = max(map(len, rows))
    tokens = np.full((len(rows), width), pad_token_id, dtype=np.int64)
    mask = np.zeros_like(tokens)
    for i, row in enumerate(rows):
        span = slice(width - len(row), width) if left else slice(0, len(row))
        tokens[i, span] = row
        mask[i, span] = 1
    return upload(tokens, device), upload(mask, device)
