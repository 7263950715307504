"""Decide which tokens go into each step: continuous batching, chunked prefill, prefix sharing and preemption."""

import math
import statistics
from bisect import bisect_left, insort
from collections import abc, deque

import numpy as np

from gpuplan.launcher.engine.forward_batch import CachedPrefix, ForwardBatch, Indices
from gpuplan.launcher.engine.kv_cache import SlotAllocator
from gpuplan.launcher.engine.scheduling.batch_builder import Scheduled, build_batch, side_sequences
from gpuplan.launcher.engine.scheduling.sequence import Sequence
from gpuplan.launcher.request import DecodeRequest
from gpuplan.planner.plan import HEADROOM_TOKENS, BatchLimits

RUN_TOKENS = 32  # while slots are plentiful an answer takes this many at a time, so that its keys lie together
MAX_DELAYED_STEPS = 32  # that a prompt waits for others, before it is prefilled alone
RECENT_ANSWERS = 64  # by which the length of the next is guessed


class Scheduler:
    """Owns the waiting and running sequences, and their slots. It lives on the driver rank, and holds no tensors.

    A running sequence has a slot for each computed token. The oldest is never preempted, so there is always progress.
    Up to `limits.sequences` are admitted as soon as their prompts fit. The extra ones must also leave room for every
    answer to grow as long as answers have so far.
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
        self._num_delayed_steps = 0
        self._free_rows = list(range(limits.max_sequences))
        self._answer_lengths: deque[int] = deque(maxlen=RECENT_ANSWERS)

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
        scheduled, token_budget = self._schedule_running()
        decode_only = len(scheduled) == self.limits.step_tokens - token_budget
        cached_prefixes = []
        if self.waiting and not (decode_only and self._delays_prefill()):
            while token_budget and (sequence := self._admit()):
                if sequence.num_computed_tokens:
                    cached_prefixes.append(CachedPrefix(sequence.row, sequence.slots[: sequence.num_computed_tokens]))
                count = min(len(sequence.tokens) - sequence.num_computed_tokens, token_budget)
                scheduled.append((sequence, count))
                sequence.num_computed_tokens += count
                token_budget -= count
            self._num_delayed_steps = 0
        if not scheduled:
            return None
        if self._free_rows and token_budget:
            sides, side_prefixes = side_sequences(scheduled, self._free_rows, self.allocator, token_budget)
            scheduled = sides + scheduled  # their answers must reach a request before its own
            cached_prefixes += side_prefixes
        return build_batch(scheduled, tuple(cached_prefixes))

    def finish(self, sequence: Sequence, reusable: bool = True) -> None:
        """Stop running a sequence. If `reusable`, its prompt stays cached until a younger one finishes."""
        self._stop(sequence)
        if reusable:
            self._answer_lengths.append(sequence.num_output_tokens)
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
        self._free_rows = list(range(limits.max_sequences))

    def _schedule_running(self) -> tuple[Scheduled, int]:
        """The running sequences that go into the step, oldest first, and what they leave of its tokens."""
        scheduled: Scheduled = []
        token_budget = self.limits.step_tokens
        # Each stage of a pipeline should be decoding its own share of the sequences.
        micro_batch_size = math.ceil(len(self.running) / self.num_stages)
        for sequence in self.running:  # `_reserve` may preempt from the end, but never this one
            num_tokens = len(sequence.tokens)
            if sequence.placeholder is not None:
                num_tokens += 1
            count = num_tokens - sequence.num_computed_tokens
            if not count:  # it waits for its next token to be sampled
                continue
            if len(scheduled) >= micro_batch_size and count == 1 and sequence.num_output_tokens:
                continue
            if num_tokens > len(sequence.slots) and not self._reserve(sequence, num_tokens):
                continue
            if count > token_budget:
                count = token_budget
            scheduled.append((sequence, count))
            sequence.num_computed_tokens += count
            token_budget -= count
            if not token_budget:
                break
        return scheduled, token_budget

    def _delays_prefill(self) -> bool:
        """True if a step that only decodes should stay so, although there is a place for a prompt."""
        num_places = self.limits.max_sequences - len(self.running)
        if not self.running or not 0 < num_places < self.min_free_seqs:
            return False
        self._num_delayed_steps += 1
        return self._num_delayed_steps <= MAX_DELAYED_STEPS

    def _reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        """Get it slots for this many tokens, by preempting younger sequences if need be. False if it must wait."""
        num_slots = len(sequence.slots)
        run = min(RUN_TOKENS, self.allocator.num_free // len(self.running), sequence.max_tokens - num_slots)
        needed = max(num_tokens - num_slots, run)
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
        if not self.waiting or len(self.running) >= self.limits.max_sequences:
            return None
        sequence = self.waiting[0]
        headroom = self._headroom(sequence)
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
        sequence.row = self._free_rows.pop()
        self._num_admissions += 1
        sequence.admission = self._num_admissions
        insort(self._by_prompt, sequence, key=_prompt)
        return sequence

    def _headroom(self, waiting: Sequence) -> int:
        """The slots that must stay free if a sequence is admitted, so that preemption is rare."""
        if len(self.running) < self.limits.sequences:
            return sum(other.headroom(0, HEADROOM_TOKENS) for other in self.running)
        answer_tokens = waiting.request.max_new_tokens
        if self._answer_lengths:
            # Short answers finish first, so the ones that are still running count too.
            unfinished = statistics.fmean([other.num_output_tokens for other in self.running])
            answer_tokens = math.ceil(max(statistics.fmean(self._answer_lengths), 2 * unfinished))
        own = waiting.headroom(answer_tokens, HEADROOM_TOKENS) - len(waiting.tokens)
        return own + sum(other.headroom(answer_tokens, HEADROOM_TOKENS) for other in self.running)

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
        sequence = self.running[-1]
        self._stop(sequence)
        self._release(sequence)
        # A new object, so that a token from a step still in flight is not taken for its next one.
        self.waiting.appendleft(
            Sequence(sequence.request, sequence.tokens, computed_prompt_tokens=sequence.computed_prompt_tokens)
        )

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.running = False
        self._free_rows.append(sequence.row)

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


def _reusable_length(sequence: Sequence, other: Sequence) -> int:
    """How many of a sequence's first tokens `other` has computed. Never the prompt's last: its logits are needed."""
    prompt = _prompt(sequence)
    max_length = min(len(prompt) - 1, len(_prompt(other)), other.num_computed_tokens)
    mismatches = np.flatnonzero(np.array(prompt[:max_length]) != np.array(_prompt(other)[:max_length]))
    return int(mismatches[0]) if len(mismatches) else max_length


def _prompt(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.prompt
