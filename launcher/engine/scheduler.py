"""Decide which tokens go into each step: continuous batching, chunked prefill, prefix sharing and preemption."""

import math
from bisect import bisect_left, insort
from collections import abc, deque
from dataclasses import dataclass, field

import numpy as np

from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import Indices, SlotAllocator
from gpuplan.launcher.request import DecodeRequest
from gpuplan.planner.plan import BatchLimits

HEADROOM_TOKENS = 24  # kept free for each running sequence when another is admitted, so that preemption is rare
RUN_TOKENS = 32  # while slots are plentiful an answer takes this many at a time, so that its keys lie together


@dataclass(eq=False)
class Sequence:
    """A request's place in the KV cache."""

    request: DecodeRequest
    tokens: abc.Sequence[int]  # a read-only view of the list that the request's `DecodeState` owns
    slots: Indices = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    num_computed_tokens: int = 0  # those in the KV cache, or in a step in flight
    running: bool = False
    admission: int = 0  # a younger sequence has a higher one
    computed_prompt_tokens: int = 0  # over all its admissions

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_new_tokens(self) -> int:
        """Tokens still to go through the model. It is 0 while the sequence waits for its next to be sampled."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def headroom(self) -> int:
        """Slots that it will soon want, beyond those it has."""
        soon = min(len(self.tokens) + HEADROOM_TOKENS, self.request.max_tokens)
        return max(0, soon - len(self.slots))


class Scheduler:
    """Owns the waiting and running sequences, and their slots. It lives on the driver rank, and holds no tensors.

    A running sequence has a slot for each computed token. The oldest is never preempted, so there is always progress.
    `can_share_prefix` and `can_rewind` are the KV cache's answers.
    """

    def __init__(self, limits: BatchLimits, num_stages: int = 1, *, can_share_prefix: bool, can_rewind: bool) -> None:
        self.limits = limits
        self.num_stages = num_stages
        self.can_share_prefix = can_share_prefix
        self.can_rewind = can_rewind
        self.allocator = SlotAllocator(limits.kv_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self.min_free_seqs = 0  # delay prefill until this many can be admitted, to keep decode on CUDA graphs
        # Sequences that hold slots, sorted by prompt, so that the longest shared prefix is with a neighbour.
        self._by_prompt: list[Sequence] = []
        # The youngest of the finished sequences keeps its slots. Prompts come in prefix order, so it is the one
        # with which the next can share the most.
        self._last_finished: Sequence | None = None
        self._num_admissions = 0

    def add(self, request: DecodeRequest, tokens: abc.Sequence[int]) -> None:
        """Queue a request. The owner of `tokens` appends to it, and calls `rewind` after changing any."""
        self.waiting.append(Sequence(request, tokens))

    def rewind(self, sequence: Sequence, num_unchanged: int) -> None:
        """Drop the cache of all but the first `num_unchanged` tokens. At least one is left to compute, for logits."""
        num_valid = min(num_unchanged, len(sequence.tokens) - 1)
        if num_valid >= sequence.num_computed_tokens:
            return
        if not self.can_rewind:
            num_valid = 0
        self.allocator.release(sequence.slots[num_valid:])
        sequence.slots = sequence.slots[:num_valid]
        sequence.num_computed_tokens = num_valid

    def schedule(self) -> tuple[ForwardBatch, list[Sequence]] | None:
        """The next batch, and the sequences that get a token from it, in the order of its logits."""
        scheduled = self._schedule_running()
        token_budget = self.limits.step_tokens - sum(count for _, count in scheduled)
        decode_only = all(count == 1 for _, count in scheduled)
        if self.running and decode_only and self.limits.sequences - len(self.running) < self.min_free_seqs:
            token_budget = 0
        while token_budget and (sequence := self._admit()):
            count = min(sequence.num_new_tokens, token_budget)
            scheduled.append((sequence, count))
            sequence.num_computed_tokens += count
            token_budget -= count
        return _build_batch(scheduled) if scheduled else None

    def finish(self, sequence: Sequence, reusable: bool = True) -> None:
        """Stop running a sequence. If `reusable`, its prompt stays cached until a younger one finishes."""
        self.running.remove(sequence)
        sequence.running = False
        is_youngest = not self._last_finished or sequence.admission > self._last_finished.admission
        if reusable and self.can_share_prefix and is_youngest:
            self._evict_finished()
            self._last_finished = sequence
        else:
            self._release(sequence)

    def abort(self, ids: abc.Collection[int]) -> None:
        self.waiting = deque(sequence for sequence in self.waiting if sequence.request.id not in ids)
        for sequence in [sequence for sequence in self.running if sequence.request.id in ids]:
            self.finish(sequence, reusable=False)

    def restart(self, limits: BatchLimits) -> None:
        """Start over on an empty KV cache. Every sequence keeps its answer so far, and is prefilled again."""
        self._evict_finished()
        while self.running:
            self._preempt()
        self.limits = limits
        self.allocator = SlotAllocator(limits.kv_tokens)

    def _schedule_running(self) -> list[tuple[Sequence, int]]:
        """Running sequences, oldest first, each with the number of its tokens that go into the step."""
        scheduled: list[tuple[Sequence, int]] = []
        token_budget = self.limits.step_tokens
        # Each stage of a pipeline should be decoding its own share of the sequences.
        micro_batch_size = math.ceil(len(self.running) / self.num_stages)
        for sequence in self.running:  # `_reserve` may preempt from the end, but never this one
            num_new_tokens = sequence.num_new_tokens
            if not num_new_tokens:
                continue
            if len(scheduled) >= micro_batch_size and num_new_tokens == 1 and sequence.num_output_tokens:
                continue
            if self._reserve(sequence):
                count = min(num_new_tokens, token_budget)
                scheduled.append((sequence, count))
                sequence.num_computed_tokens += count
                token_budget -= count
                if not token_budget:
                    break
        return scheduled

    def _reserve(self, sequence: Sequence) -> bool:
        """Get slots for all its tokens, by preempting younger sequences if need be. False if it must wait."""
        needed = len(sequence.tokens) - len(sequence.slots)
        if needed <= 0:
            return True
        if self.allocator.num_free >= RUN_TOKENS * len(self.running):
            needed = max(needed, min(RUN_TOKENS, sequence.request.max_tokens - len(sequence.slots)))
        if needed > self.allocator.num_free:
            self._evict_finished()
        while needed > self.allocator.num_free:
            if self.running[-1] is sequence:
                return False
            self._preempt()
            self.num_preemptions += 1
        sequence.slots = np.concatenate((sequence.slots, self.allocator.allocate(needed)))
        return True

    def _admit(self) -> Sequence | None:
        """Start the first waiting sequence, if there is room for it."""
        if not self.waiting or len(self.running) >= self.limits.sequences:
            return None
        sequence = self.waiting[0]
        headroom = sum(other.headroom for other in self.running)
        shared = self._cached_prefix(sequence)
        needed = len(sequence.tokens) - len(shared)
        self.allocator.share(shared)
        if needed + headroom > self.allocator.num_free and not self.running:
            self._evict_finished()
        if needed + headroom > self.allocator.num_free:
            self.allocator.release(shared)
            self._trim_finished(sequence)
            return None
        sequence.slots = np.concatenate((shared, self.allocator.allocate(needed)))
        sequence.num_computed_tokens = len(shared)
        self.running.append(self.waiting.popleft())
        sequence.running = True
        self._num_admissions += 1
        sequence.admission = self._num_admissions
        insort(self._by_prompt, sequence, key=_prompt)
        return sequence

    def _cached_prefix(self, sequence: Sequence) -> Indices:
        """The slots of the longest prefix of a waiting sequence's prompt that another sequence has computed.

        A layer writes all of a step's keys before it reads any, so the other may be in the same step.
        """
        best = sequence.slots  # empty
        if not self.can_share_prefix:
            return best
        index = bisect_left(self._by_prompt, _prompt(sequence), key=_prompt)
        for other in self._by_prompt[max(0, index - 1) : index + 1]:
            length = _reusable_length(sequence, other)
            if length > len(best):
                best = other.slots[:length]
        return best

    def _preempt(self) -> None:
        """Put the youngest running sequence back at the head of the queue."""
        sequence = self.running.pop()
        sequence.running = False
        self._release(sequence)
        # A new object, so that a token from a step still in flight is not taken for its next one.
        self.waiting.appendleft(
            Sequence(sequence.request, sequence.tokens, computed_prompt_tokens=sequence.computed_prompt_tokens)
        )

    def _trim_finished(self, waiting: Sequence) -> None:
        """Free the finished sequence's slots, but for the prefix that `waiting` would have to compute again."""
        finished = self._last_finished
        if not finished:
            return
        length = _reusable_length(waiting, finished)
        self.allocator.release(finished.slots[length:])
        finished.slots = finished.slots[:length]
        finished.num_computed_tokens = length

    def _evict_finished(self) -> None:
        if self._last_finished:
            self._release(self._last_finished)
            self._last_finished = None

    def _release(self, sequence: Sequence) -> None:
        self._by_prompt.remove(sequence)
        self.allocator.release(sequence.slots)


def _build_batch(scheduled: list[tuple[Sequence, int]]) -> tuple[ForwardBatch, list[Sequence]]:
    tokens: list[int] = []
    segments = []
    logits_indices = []
    to_sample = []
    for sequence, count in scheduled:
        end = sequence.num_computed_tokens
        tokens += sequence.tokens[end - count : end]
        sequence.computed_prompt_tokens += max(0, min(end, len(sequence.request.prompt)) - (end - count))
        segments.append(Segment(count, sequence.slots[:end]))
        if not sequence.num_new_tokens:
            logits_indices.append(len(tokens) - 1)
            to_sample.append(sequence)
    batch = ForwardBatch(np.array(tokens, dtype=np.int64), tuple(segments), np.array(logits_indices, dtype=np.int64))
    return batch, to_sample


def _reusable_length(sequence: Sequence, other: Sequence) -> int:
    """How many of a sequence's first tokens `other` has computed. Never the prompt's last: its logits are needed."""
    prompt = _prompt(sequence)
    max_length = min(len(prompt) - 1, len(_prompt(other)), other.num_computed_tokens)
    mismatches = np.flatnonzero(np.array(prompt[:max_length]) != np.array(_prompt(other)[:max_length]))
    return int(mismatches[0]) if len(mismatches) else max_length


def _prompt(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.prompt
