"""The native engine, whose step is: schedule, run, sample."""

import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.decoding import Detokenize, new_decode_state
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.forward_batch import ForwardBatch
from gpuplan.launcher.engine.sampler import sample
from gpuplan.launcher.engine.scheduler import Scheduler, Sequence
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import DecodeRequest, FailedResult, Result
from gpuplan.planner.plan import BatchLimits


class NativeEngine(Engine[DecodeRequest]):
    """Continuous batching over one `Rank`, which must be the replica's driver.

    It owns the scheduler and the steps in flight. The KV cache is replaced only when no step is in flight.
    """

    def __init__(
        self,
        rank: Rank,
        planned: BatchLimits,
        detokenize: Detokenize,
        report: Callable[[Resized], None],
        *,
        typical_prefill_tokens: int,
        oom_backoff: int,
    ) -> None:
        super().__init__(planned, report, oom_backoff)
        self.rank = rank
        self.detokenize = detokenize
        self.typical_prefill_tokens = typical_prefill_tokens
        kv_cache = rank.runner.kv_cache
        self.scheduler = Scheduler(
            self.limits, rank.num_stages, can_share_prefix=kv_cache.can_share_prefix, can_rewind=kv_cache.can_rewind
        )
        self.can_retry = rank.communicator is None  # other ranks would be left halfway through a step
        # A pipeline has one step more than it has stages, so that none waits while the driver schedules.
        self._max_in_flight = rank.num_stages + 1 if rank.num_stages > 1 else 1
        self._in_flight: deque[tuple[ForwardBatch, list[Sequence]]] = deque()
        self._cache_is_stale = True

    def add_request(self, request: DecodeRequest) -> None:
        state = new_decode_state(request, self.detokenize)
        self.states[request.id] = state
        self.scheduler.add(request, state.tokens)
        if request.max_tokens > self.scheduler.limits.kv_tokens:
            self._cache_is_stale = True

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)
        self.states = {id: state for id, state in self.states.items() if id not in ids}

    def reset_cache(self) -> None:
        self._cache_is_stale = True

    def num_unfinished(self) -> int:
        return len(self.scheduler.waiting) + len(self.scheduler.running)

    def num_wanted(self) -> int:
        """Enough to fill the next steps, and no more: requests that wait here could run on another replica."""
        limits = self.limits
        max_waiting = math.ceil((self._max_in_flight + 1) * limits.step_tokens / self.typical_prefill_tokens)
        max_unfinished = limits.sequences + 1 + limits.sequences // 16
        return min(max_waiting - len(self.scheduler.waiting), max_unfinished - self.num_unfinished())

    def usage(self) -> tuple[int, float]:
        allocator = self.scheduler.allocator
        return len(self.scheduler.running), 1 - allocator.num_free / allocator.capacity

    def step(self) -> list[Result]:
        if self._cache_is_stale and not self._in_flight:
            self._allocate_cache()
        if not self._cache_is_stale:
            self._schedule()
        if not self._in_flight:
            return []
        batch, sequences = self._in_flight.popleft()
        logits = self.rank.run(batch)

        live = [i for i, sequence in enumerate(sequences) if sequence.running]
        if not live:
            return []
        if len(live) < len(sequences):  # preempted or aborted while the step was in flight
            logits = logits[live]
            sequences = [sequences[i] for i in live]
        metadata = [self.states[sequence.request.id].sampling_metadata for sequence in sequences]
        samples = sample(logits, metadata, self.rank.runner.scratch_bytes)
        results = (self._advance(sequence, *sampled) for sequence, sampled in zip(sequences, samples, strict=True))
        return [result for result in results if result]

    def _schedule(self) -> None:
        """Start steps on the earlier stages, until the pipeline is full."""
        self.scheduler.min_free_seqs = self.limits.sequences // 8 if self.rank.graphs else 0
        while len(self._in_flight) < self._max_in_flight and (scheduled := self.scheduler.schedule()):
            batch, _ = scheduled
            self.rank.broadcast(batch)
            self._in_flight.append(scheduled)

    def _advance(self, sequence: Sequence, token: int, logprobs: list[float]) -> Result | None:
        state = self.states[sequence.request.id]
        num_tokens_before = len(state.tokens)
        state.computed_prompt_tokens = sequence.computed_prompt_tokens
        result = state.advance(token, logprobs)
        if result:
            self.scheduler.finish(sequence, reusable=not isinstance(result, FailedResult))
            del self.states[result.id]
        else:
            self.scheduler.rewind(sequence, state.num_unchanged_tokens)
        self.num_generated_tokens += max(0, len(state.tokens) - num_tokens_before)
        return result

    def _allocate_cache(self) -> None:
        """Replace the KV cache. However far the limits have backed off, it must hold the longest request here."""
        unfinished = [*self.scheduler.running, *self.scheduler.waiting]
        kv_tokens = max([self.limits.kv_tokens, *(sequence.request.max_tokens for sequence in unfinished)])
        self.scheduler.restart(replace(self.limits, kv_tokens=kv_tokens))
        self.rank.allocate(kv_tokens, self.limits.sequences)
        self._cache_is_stale = False
