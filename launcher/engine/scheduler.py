"""Decides which tokens go into each step. It holds no tensors."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment
from gpuplan.launcher.engine.kv_cache import Indices, SlotAllocator
from gpuplan.launcher.request import DecodeRequest
from gpuplan.planner.plan import BatchLimits

HEADROOM_TOKENS = 24  # kept free for each running row when another is let in, so that preemption is rare
RUN_TOKENS = 32  # while slots are plentiful an answer takes this many at a time, so that its keys lie together


@dataclass(eq=False)
class Sequence:
    request: DecodeRequest
    tokens: list[int]  # the prompt, then the answer so far
    slots: Indices = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    cached: int = 0  # tokens whose keys and values are in the pool, or in a step under way
    running: bool = False

    @property
    def answer_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def headroom(self) -> int:
        """Slots that it will soon want, beyond those it has."""
        soon = min(len(self.tokens) + HEADROOM_TOKENS, self.request.max_tokens)
        return max(0, soon - len(self.slots))

    @property
    def due(self) -> int:
        """Tokens still to go through the model. None, while it waits for its next to be chosen."""
        return len(self.tokens) - self.cached


class Scheduler:
    def __init__(self, batch: BatchLimits, stages: int = 1) -> None:
        self.batch = batch
        self.stages = stages
        self.slots = SlotAllocator(batch.kv_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.min_free_seqs = 0  # new rows wait for this many, where a step of decoding alone is much the quicker kind
        # In the order of their prompts, so that the longest shared prefix is with a neighbour.
        self._by_prompt: list[Sequence] = []
        self._kept: Sequence | None = None  # the last to finish: its prompt may begin the next one

    def add(self, request: DecodeRequest, tokens: list[int] | None = None) -> None:
        """`tokens` begins as the prompt, and whoever holds it writes the answer into it."""
        self.waiting.append(Sequence(request, tokens or list(request.prompt)))

    def rewind(self, sequence: Sequence, unchanged: int) -> None:
        """Its tokens after the first `unchanged` have been replaced. At least one goes in again, for logits."""
        if (valid := min(unchanged, len(sequence.tokens) - 1)) < sequence.cached:
            self.slots.release(sequence.slots[valid:])
            sequence.slots, sequence.cached = sequence.slots[:valid], valid

    def schedule(self) -> tuple[ForwardBatch, list[Sequence]] | None:
        """The next step, and the sequences that get a token from it, in the order of `logits_at`."""
        chosen: list[tuple[Sequence, int]] = []
        budget = self.batch.step_tokens
        # Each stage of a pipeline should be at work on its own share of the rows.
        max_num_seqs = math.ceil(len(self.running) / self.stages)
        at = 0
        while at < len(self.running) and budget:
            sequence = self.running[at]
            at += 1
            count = min(sequence.due, budget)
            if (
                count
                and (max_num_seqs > 0 or sequence.due > 1 or not sequence.answer_tokens)
                and self._reserve(sequence)
            ):
                chosen.append((sequence, count))
                sequence.cached += count
                budget -= count
                max_num_seqs -= 1
        decoding = all(count == 1 for _, count in chosen)
        if self.running and decoding and self.batch.sequences - len(self.running) < self.min_free_seqs:
            budget = 0
        while budget and (admitted := self._admit()):
            count = min(admitted.due, budget)
            chosen.append((admitted, count))
            admitted.cached += count
            budget -= count
        return self._step(chosen) if chosen else None

    def finish(self, sequence: Sequence, reusable: bool = True) -> None:
        self.running.remove(sequence)
        sequence.running = False
        if reusable:
            self._drop_kept()
            self._kept = sequence
        else:
            self._release(sequence)

    def cancel(self, ids: Collection[int]) -> None:
        self.waiting = deque(sequence for sequence in self.waiting if sequence.request.id not in ids)
        for sequence in [sequence for sequence in self.running if sequence.request.id in ids]:
            self.finish(sequence, reusable=False)

    def restart(self, batch: BatchLimits) -> None:
        """On an empty pool. Every row keeps its answer so far, and is computed again."""
        self._drop_kept()
        while self.running:
            self._preempt()
        self.batch, self.slots = batch, SlotAllocator(batch.kv_tokens)

    def _reserve(self, sequence: Sequence) -> bool:
        """Slots for all its tokens, at the cost of younger rows. False if it must wait for older ones."""
        if (needed := len(sequence.tokens) - len(sequence.slots)) <= 0:
            return True
        if self.slots.free >= RUN_TOKENS * len(self.running):
            needed = max(needed, min(RUN_TOKENS, sequence.request.max_tokens - len(sequence.slots)))
        if needed > self.slots.free:
            self._drop_kept()
        while needed > self.slots.free:
            if self.running[-1] is sequence:
                return False
            self._preempt()
            self.preemptions += 1
        sequence.slots = np.concatenate((sequence.slots, self.slots.take(needed)))
        return True

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.batch.sequences:
            return None
        sequence = self.waiting[0]
        headroom = sum(other.headroom for other in self.running)
        shared = self._shared_slots(sequence)
        needed = len(sequence.tokens) - len(shared)
        self.slots.share(shared)
        if needed + headroom > self.slots.free and not self.running:
            self._drop_kept()
        if needed + headroom > self.slots.free:
            self.slots.release(shared)
            self._drop_kept()
            return None
        sequence.slots, sequence.cached = np.concatenate((shared, self.slots.take(needed))), len(shared)
        self.running.append(self.waiting.popleft())
        sequence.running = True
        insort(self._by_prompt, sequence, key=_prompt)
        return sequence

    def _shared_slots(self, sequence: Sequence) -> Indices:
        """A layer writes all of a step's keys before it reads any, so the giver may be in the same step."""
        prompt = sequence.request.prompt
        at = bisect_left(self._by_prompt, prompt, key=_prompt)
        best = sequence.slots
        for other in self._by_prompt[max(0, at - 1) : at + 1]:
            most = min(len(prompt) - 1, len(other.request.prompt), other.cached)  # a last token gives logits
            differ = np.flatnonzero(np.array(prompt[:most]) != np.array(other.request.prompt[:most]))
            length = int(differ[0]) if len(differ) else most
            if length > len(best):
                best = other.slots[:length]
        return best

    def _preempt(self) -> None:
        sequence = self.running.pop()
        sequence.running = False
        self._release(sequence)
        # A new object, so that a token from a step still under way is not taken for its next one.
        self.waiting.appendleft(Sequence(sequence.request, sequence.tokens))

    def _drop_kept(self) -> None:
        if self._kept:
            self._release(self._kept)
            self._kept = None

    def _release(self, sequence: Sequence) -> None:
        self._by_prompt.remove(sequence)
        self.slots.release(sequence.slots)

    @staticmethod
    def _step(chosen: list[tuple[Sequence, int]]) -> tuple[ForwardBatch, list[Sequence]]:
        tokens: list[int] = []
        logits_at = []
        for sequence, count in chosen:
            tokens += sequence.tokens[sequence.cached - count : sequence.cached]
            if not sequence.due:
                logits_at.append(len(tokens) - 1)
        segments = tuple(Segment(count, sequence.slots[: sequence.cached]) for sequence, count in chosen)
        step = ForwardBatch(np.array(tokens, dtype=np.int64), segments, np.array(logits_at, dtype=np.int64))
        return step, [sequence for sequence, _ in chosen if not sequence.due]


def _prompt(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.prompt
