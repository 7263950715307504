"""The native engine, whose step is: schedule, run, sample."""

import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.decoding.decode_state import DecodeState
from gpuplan.launcher.engine.decoding.states import ScoreState, new_decode_state
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.forward_batch import ForwardBatch, placeholder
from gpuplan.launcher.engine.sampling.metadata import NOT_FINITE, SamplingMetadata
from gpuplan.launcher.engine.sampling.sampler import Samples, start_sampling
from gpuplan.launcher.engine.scheduling.scheduler import Scheduler
from gpuplan.launcher.engine.scheduling.sequence import LogitsRows, ScoredPosition, Sequence
from gpuplan.launcher.ipc.messages import Resized
from gpuplan.launcher.request import DecodeRequest, FailedResult, GenerateRequest, Result, Sampling
from gpuplan.planner.plan import BatchLimits, Workload

_UNWANTED = SamplingMetadata(Sampling(), seen=(0,), position=0)  # cheaper than copying the other rows' logits out


# Whom a row of logits is for. The state is None if none awaits its token.
_Row = tuple[Sequence | ScoredPosition, DecodeState | None]


class _Sampling(NamedTuple):
    """A step whose tokens have yet to reach their requests."""

    samples: Samples
    rows: list[_Row]


class NativeEngine(Engine[DecodeRequest]):
    """Continuous batching over one `Rank`, which must be the replica's driver.

    It owns the scheduler and the steps in flight. The KV cache is replaced only when no step is in flight.

    The host runs a step ahead of the device. Step N+1 is scheduled and queued with placeholders for the tokens of
    step N, which the device fills in. Only then does the host wait for those, and hand them to their requests. If a
    request ends, or does anything but append its token, its row of step N+1 is dropped. Sampling is queued last, so
    it always knows every earlier token. A pipeline does not run ahead: its other micro-batches keep it busy.
    """

    def __init__(
        self,
        rank: Rank,
        planned: BatchLimits,
        tokenizer: Tokenizer,
        report: Callable[[Resized], None],
        *,
        workload: Workload,
        oom_backoff: int,
    ) -> None:
        super().__init__(planned, report, oom_backoff)
        self.rank = rank
        self.tokenizer = tokenizer
        self.workload = workload
        shape = rank.runner.shape
        self.scheduler = Scheduler(
            self.limits,
            rank.num_stages,
            window=shape.max_window,
            recurrent=shape.is_recurrent,
            scored_tokens=workload.scored_tokens,
            block_tokens=shape.spliced_tower.block_tokens if shape.spliced_tower else 0,
        )
        self.can_retry = rank.communicator is None  # other ranks would be left halfway through a step
        # A pipeline has one step more than it has stages, so that none waits while the driver schedules.
        self._max_in_flight = rank.num_stages + 1 if rank.num_stages > 1 else 1
        self._in_flight: deque[tuple[ForwardBatch, LogitsRows]] = deque()  # scheduled, and not yet run here
        self._sampling: _Sampling | None = None
        self._unlogged: ForwardBatch | None = None  # a step that the device may still be running
        self._results: list[Result] = []  # kept here, so that a step that runs out of memory loses none
        self._cache_is_stale = True

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight or self._sampling)

    def add_request(self, request: DecodeRequest) -> None:
        state = new_decode_state(request, self.tokenizer)
        self.states[request.id] = state
        if rope := self.rank.runner.shape.scaled_rope:
            request = replace(request, rope_tokens=rope.scale_tokens(len(state.tokens)))
        self.scheduler.add(request, state.tokens)
        if request.max_tokens > self.scheduler.limits.kv_tokens:
            self._cache_is_stale = True

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)
        self.states = {id: state for id, state in self.states.items() if id not in ids}
        self._results = [result for result in self._results if result.id not in ids]

    def reset_cache(self) -> None:
        self._cache_is_stale = True

    def num_unfinished(self) -> int:
        return len(self.scheduler.waiting) + len(self.scheduler.running) + len(self._results)

    def num_wanted(self) -> int:
        """Enough to fill the next steps, and no more: requests that wait here could run on another replica."""
        limits = self.limits
        max_waiting = math.ceil((self._max_in_flight + 1) * limits.step_tokens / self.workload.prefill_tokens)
        # Extra sequences are asked for only as they are admitted, and no sooner.
        batch_size = max(limits.sequences, len(self.scheduler.running))
        max_unfinished = batch_size + 1 + batch_size // 16
        return min(max_waiting - len(self.scheduler.waiting), max_unfinished - self.num_unfinished())

    def usage(self) -> tuple[int, float]:
        allocator = self.scheduler.allocator
        return len(self.scheduler.running), 1 - allocator.num_free / allocator.capacity

    def step(self) -> list[Result]:
        if not self._results:  # those of a failed step go out first, since the next may fail too
            self._advance()
        results, self._results = self._results, []
        return results

    def _advance(self) -> None:
        if not self._cache_is_stale:
            self._schedule()
        elif not self.has_steps_in_flight:
            self._allocate_cache()
            self._schedule()

        if self._in_flight:
            batch, sequences = self._in_flight.popleft()
            logits = self.rank.run(batch, self._sampling.samples.tokens if self._sampling else None)
            self._finish_sampling()
            self._log_step()
            self._unlogged = batch
            self._start_sampling(logits, sequences)
            if not self._should_run_ahead(batch, sequences):
                self._finish_sampling()
            if logits.is_cpu or not self._sampling:
                self._log_step()
        else:
            self._finish_sampling()
            self._log_step()

    def _log_step(self) -> None:
        if self._unlogged:
            self.step_log.record(self._unlogged.work)
            self._unlogged = None

    def _schedule(self) -> None:
        """Start steps on the earlier stages, until the pipeline is full."""
        self.scheduler.min_free_seqs = self.scheduler.limits.sequences // 8 if self.rank.graphs else 0
        while len(self._in_flight) < self._max_in_flight and (scheduled := self.scheduler.schedule()):
            batch, _ = scheduled
            self.rank.broadcast(batch)
            self._in_flight.append(scheduled)

    def _should_run_ahead(self, batch: ForwardBatch, sequences: LogitsRows) -> bool:
        """False if most rows would sit the next step out, which would halve the batch. A full step leaves work over."""
        if not self.rank.can_overlap:
            return False
        num_going_on = len([row for row in sequences if isinstance(row, Sequence) and row.placeholder is not None])
        return 2 * num_going_on >= len(sequences) or len(batch.tokens) >= self.scheduler.full_step_tokens

    def _start_sampling(self, logits: Tensor, sequences: LogitsRows) -> None:
        """Queue the sampling of a step, and give a placeholder to each sequence that is expected to go on."""
        rows: list[_Row] = []
        metadata = []
        for sequence in sequences:
            if isinstance(sequence, ScoredPosition):
                scored = self.states.get(sequence.sequence.request.id) if sequence.sequence.running else None
                rows.append((sequence, scored))
                metadata.append(scored.metadata_at(sequence.position) if isinstance(scored, ScoreState) else _UNWANTED)
            # It may have ended, been preempted or changed its tokens since the step was scheduled.
            elif sequence.running and sequence.num_computed_tokens == len(sequence.tokens):
                state = self.states[sequence.request.id]
                rows.append((sequence, state))
                metadata.append(state.sampling_metadata)
            elif sequence.side_of:
                queries, suffix = sequence.side_of
                rows.append((sequence, None))
                metadata.append(replace(_UNWANTED, candidates=queries.candidates[suffix]))
            else:
                rows.append((sequence, None))
                metadata.append(_UNWANTED)
        if not rows:
            return
        samples = start_sampling(logits, metadata, self.rank.runner.scratch_bytes, self.rank.draw)
        self._sampling = _Sampling(samples, rows)
        # On a CPU the tokens are there already, so a row that has stopped need not run once more.
        known_tokens = samples.tokens.tolist() if samples.tokens.is_cpu else None
        for index, (sequence, awaiting) in enumerate(rows):
            # A state that asks for a token will most likely append it. One that weighs candidates must wait.
            if isinstance(sequence, ScoredPosition):
                continue
            if not awaiting or awaiting.query.candidates or sequence.num_computed_tokens + 1 >= sequence.max_tokens:
                continue
            if self.scheduler.recurrent and _has_fields(sequence.request):  # a state cannot take a token back
                continue
            if known_tokens is None or not _is_stop_token(sequence.request, known_tokens[index]):
                sequence.placeholder = placeholder(index)

    def _finish_sampling(self) -> None:
        """Wait for the tokens that are being sampled, if any, and hand them to their requests."""
        if self._sampling is None:
            return
        samples, rows = self._sampling
        self._sampling = None
        rope = self.rank.runner.shape.scaled_rope
        for (sequence, state), (token, logprobs, detail) in zip(rows, samples.wait(), strict=True):
            if isinstance(sequence, ScoredPosition):
                if isinstance(state, ScoreState):
                    state.record(sequence.position, logprobs[0], detail)
                    self.num_generated_tokens += 1
                continue
            if state is None or not sequence.running:
                if sequence.side_of and token != NOT_FINITE:  # as a main query, it will fail the request
                    queries, suffix = sequence.side_of
                    queries.logprobs[suffix] = logprobs
                continue
            sequence.placeholder = None
            tokens = state.tokens
            num_before = len(tokens)
            was_tentative = sequence.side_queries is not None
            state.computed_prompt_tokens = sequence.computed_prompt_tokens
            result = state.advance(token, logprobs, detail)
            sequence.side_queries = state.query.side
            num_added = len(tokens) - num_before
            if num_added > 0:
                self.num_generated_tokens += num_added
            if result is not None:
                self.scheduler.finish(sequence, reusable=not isinstance(result, FailedResult))
                del self.states[result.id]
                self._results.append(result)
            elif rope and rope.recomputes and rope.scale_tokens(len(tokens)) > sequence.request.rope_tokens:
                self.scheduler.requeue(sequence, replace(sequence.request, rope_tokens=rope.scale_tokens(len(tokens))))
            elif (
                was_tentative
                or num_added < 1
                or tokens[num_before] != token
                or state.num_unchanged_tokens != num_before
            ):
                self.scheduler.rewind(sequence, state.num_unchanged_tokens)

    def _allocate_cache(self) -> None:
        """Replace the KV cache. However far the limits have backed off, it must hold the longest request here."""
        limits = self.limits
        unfinished = [*self.scheduler.running, *self.scheduler.waiting]
        kv_tokens = max([limits.kv_tokens, *(sequence.max_tokens for sequence in unfinished)])
        self.scheduler.restart(replace(limits, kv_tokens=kv_tokens))
        self.rank.allocate(self.scheduler.cache_size(self.workload.max_sequence_tokens))
        self._cache_is_stale = False


def _has_fields(request: DecodeRequest) -> bool:
    return (
        isinstance(request, GenerateRequest)
        and request.answer_format is not None
        and bool(request.answer_format.fields)
    )


def _is_stop_token(request: DecodeRequest, token: int) -> bool:
    return isinstance(request, GenerateRequest) and token in request.stop_token_ids
