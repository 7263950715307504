"""What engines have in common that run a padded batch from start to end."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from gpuplan.launcher.engine.base import Engine, RequestKind
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.planner.plan import BatchLimits


class BatchedEngine(Engine[RequestKind]):
    def __init__(self, planned: BatchLimits, report: Callable[[Resized], None], oom_backoff: int) -> None:
        super().__init__(planned, report, oom_backoff)
        self.waiting: dict[int, RequestKind] = {}
        self._usage = (0, 0.0)

    def add(self, request: RequestKind) -> None:
        self.waiting[request.id] = request

    def cancel(self, ids: Collection[int]) -> None:
        self.waiting = {id: request for id, request in self.waiting.items() if id not in ids}

    def resized(self) -> None:
        """Nothing is held between batches."""

    def held(self) -> int:
        return len(self.waiting)

    def wanted(self) -> int:
        return self.batch.sequences - len(self.waiting)

    def usage(self) -> tuple[int, float]:
        return self._usage

    def next_batch(self, alike: Callable[[RequestKind, RequestKind], bool]) -> list[RequestKind]:
        """The longest request, and as many that are `alike` as the token budget has room for."""
        first, *others = sorted(self.waiting.values(), key=lambda request: -request.num_prompt_tokens)
        batch = self.batch
        room = min(batch.kv_tokens // first.max_tokens, batch.step_tokens // first.num_prompt_tokens)
        most = max(1, min(batch.sequences, room))
        requests = [first, *(other for other in others if alike(first, other))][:most]
        self._usage = len(requests), min(1.0, len(requests) * first.max_tokens / self.batch.kv_tokens)
        return requests


def padded(rows: Sequence[Sequence[int]], pad: int, in_front: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens and their attention mask."""
    width = max(map(len, rows))
    tokens = torch.full((len(rows), width), pad)
    mask = torch.zeros_like(tokens)
    for at, row in enumerate(rows):
        span = slice(width - len(row), width) if in_front else slice(0, len(row))
        tokens[at, span], mask[at, span] = torch.tensor(row), 1
    return tokens.to(device), mask.to(device)
