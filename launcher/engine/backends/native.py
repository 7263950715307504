"""The step loop: schedule, run, sample."""

import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.decoding import Decode, DecodeState
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.sampler import sample
from gpuplan.launcher.engine.scheduler import Scheduler, Sequence
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import DecodeRequest, FailedResult, Result
from gpuplan.planner.plan import BatchLimits


class NativeEngine(Engine[DecodeRequest]):
    def __init__(
        self,
        rank: Rank,
        planned: BatchLimits,
        decode: Decode,
        report: Callable[[Resized], None],
        row_tokens: int = 1,
        oom_backoff: int = 0,
    ) -> None:
        """`row_tokens` is what a usual prompt adds to a step."""
        super().__init__(planned, report, oom_backoff)
        self.rank, self.decode, self.row_tokens = rank, decode, row_tokens
        self.scheduler = Scheduler(self.batch, rank.stages)
        self.can_retry = rank.links is None  # other ranks would be left halfway through a step
        # One step more than there are stages, so that none waits while the driver schedules.
        self._depth = rank.stages + (rank.stages > 1)
        self._under_way: deque[tuple[ForwardBatch, list[Sequence]]] = deque()
        self._pool_is_stale = True

    def add(self, request: DecodeRequest) -> None:
        self.writers[request.id] = DecodeState(request, self.decode)
        self.scheduler.add(request, self.writers[request.id].tokens)
        self._pool_is_stale |= request.max_tokens > self.scheduler.batch.kv_tokens

    def cancel(self, ids: Collection[int]) -> None:
        self.scheduler.cancel(ids)
        self.writers = {id: writer for id, writer in self.writers.items() if id not in ids}

    def resized(self) -> None:
        self._pool_is_stale = True

    def held(self) -> int:
        return len(self.scheduler.waiting) + len(self.scheduler.running)

    def wanted(self) -> int:
        """Enough to fill the next steps, and no more: rows that wait here could run on another replica."""
        batch = self.batch
        ahead = math.ceil((self._depth + 1) * batch.step_tokens / self.row_tokens)
        return min(ahead - len(self.scheduler.waiting), batch.sequences + 1 + batch.sequences // 16 - self.held())

    def usage(self) -> tuple[int, float]:
        return len(self.scheduler.running), 1 - self.scheduler.slots.free / self.scheduler.slots.capacity

    def step(self) -> list[Result]:
        if self._pool_is_stale and not self._under_way:
            self._allocate()
        self.scheduler.min_free_seqs = self.batch.sequences // 8 if self.rank.graphs else 0
        while not self._pool_is_stale and len(self._under_way) < self._depth and (due := self.scheduler.schedule()):
            self.rank.announce(due[0])
            self._under_way.append(due)
        if not self._under_way:
            return []
        step, sequences = self._under_way.popleft()
        logits = self.rank.run(step)
        if not (live := [at for at, sequence in enumerate(sequences) if sequence.running]):
            return []
        if len(live) < len(sequences):  # preempted or cancelled while the step was under way
            logits, sequences = logits[live], [sequences[at] for at in live]
        choices = sample(logits, [self.writers[s.request.id].draw for s in sequences], self.rank.stage.scratch_bytes)
        results = (self._extend(sequence, *choice) for sequence, choice in zip(sequences, choices, strict=True))
        return [result for result in results if result]

    def _extend(self, sequence: Sequence, token: int, log_probabilities: list[float]) -> Result | None:
        writer, before = self.writers[sequence.request.id], len(sequence.tokens)
        if result := writer.take(token, log_probabilities):
            self.scheduler.finish(sequence, reusable=not isinstance(result, FailedResult))
            del self.writers[result.id]
        else:
            self.scheduler.rewind(sequence, writer.unchanged)
        self.new_tokens += max(0, len(sequence.tokens) - before)
        return result

    def _allocate(self) -> None:
        """A halved pool must still hold the longest row that is here."""
        held = [*self.scheduler.running, *self.scheduler.waiting]
        kv_tokens = max([self.batch.kv_tokens, *(sequence.request.max_tokens for sequence in held)])
        self.scheduler.restart(replace(self.batch, kv_tokens=kv_tokens))
        self.rank.allocate(kv_tokens, self.batch.sequences)
        self._pool_is_stale = False
