"""Decide which tokens go into each step: continuous batching, chunked prefill, prefix sharing and preemption."""

import math
import statistics
from collections import abc, deque
from dataclasses import replace

import numpy as np

from gpuplan.launcher.engine.base import MIN_STEP_TOKENS
from gpuplan.launcher.engine.forward_batch import DISCARDED_STATE, FIRST_STATE, ZERO_STATE, ForwardBatch
from gpuplan.launcher.engine.kv_cache import CacheSize, SlotAllocator
from gpuplan.launcher.engine.scheduling.batch_builder import build_batch
from gpuplan.launcher.engine.scheduling.prefix_cache import NeighbourCache, PrefixCache
from gpuplan.launcher.engine.scheduling.sequence import LogitsRows, Scheduled, Sequence
from gpuplan.launcher.engine.scheduling.side_sequences import side_sequences
from gpuplan.launcher.engine.scheduling.snapshots import SnapshotCache
from gpuplan.launcher.engine.scheduling.windows import WindowAllocator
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

    `window` is the model's largest, and `recurrent` says that it has states. Each row has room for both.
    """

    def __init__(
        self,
        limits: BatchLimits,
        num_stages: int = 1,
        *,
        window: int | None = None,
        recurrent: bool = False,
        scored_tokens: int = 0,
        block_tokens: int = 0,
    ) -> None:
        """`scored_tokens` bounds a step's logits inside scored texts, beyond one for each sequence.

        With `block_tokens`, a run of image tokens is that long, and must go into one step whole.
        """
        self.block_tokens = block_tokens
        self.scored_tokens = scored_tokens
        self._scored_budget = 0  # what this step has left of those
        self.num_stages = num_stages
        self.window = window
        self.recurrent = recurrent
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self.min_free_seqs = 0  # delay prefill until this many can be admitted, to keep decode on CUDA graphs
        self._num_admissions = 0
        self._num_delayed_steps = 0
        self._answer_lengths: deque[int] = deque(maxlen=RECENT_ANSWERS)
        self.restart(limits)

    def restart(self, limits: BatchLimits) -> None:
        """Start over on an empty KV cache. Every sequence keeps its answer so far, and is prefilled again."""
        while self.running:
            self._preempt()
        if self.block_tokens:
            least = self.block_tokens + max(limits.max_sequences, MIN_STEP_TOKENS)
            limits = replace(limits, step_tokens=max(limits.step_tokens, least))
        self.limits = limits
        self.full_step_tokens = limits.step_tokens - self.block_tokens  # the rest is room to finish a block
        self._free_rows: list[int] = list(range(limits.max_sequences))
        self.allocator = SlotAllocator(limits.kv_tokens)
        self.windows: WindowAllocator | None = None  # without it, windowed layers keep every token as the others do
        if self.window and limits.window_tokens(self.window) < limits.kv_tokens:
            self.windows = WindowAllocator(self.window, limits.window_tokens(self.window))
        self._snapshots: SnapshotCache | None = None
        if self.windows or self.recurrent:
            snapshot_rows = range(FIRST_STATE + limits.max_sequences, limits.num_states)
            self._snapshots = SnapshotCache(self.allocator, self.windows, snapshot_rows)
        self._prefixes: PrefixCache = self._snapshots or NeighbourCache(self.allocator)

    def cache_size(self, max_seq_len: int) -> CacheSize:
        """The cache that its batches refer to."""
        return CacheSize(
            num_slots=self.limits.kv_tokens,
            max_num_seqs=self.limits.max_sequences,
            max_seq_len=max_seq_len,
            num_window_slots=self.windows.allocator.capacity if self.windows else None,
            num_snapshots=self.limits.snapshots,
        )

    def add(self, request: DecodeRequest, tokens: abc.Sequence[int]) -> None:
        """Queue a request. The owner of `tokens` appends to it, and calls `rewind` after changing any."""
        self.waiting.append(Sequence(request, tokens))

    def rewind(self, sequence: Sequence, num_unchanged: int) -> None:
        """Drop the cache of all but the first `num_unchanged` tokens. At least one is left to compute, for logits.

        If its state or its window has gone past that point, it is computed again from its start.
        """
        num_valid = min(num_unchanged, len(sequence.tokens) - 1, sequence.num_computed_tokens)
        if self.recurrent:
            num_valid = sequence.num_state_tokens if sequence.num_state_tokens <= num_valid else 0
        if num_valid == sequence.num_computed_tokens:
            return
        if self.windows:
            if not self.windows.can_rewind(sequence, num_valid):
                num_valid = 0
            self.windows.rewind(sequence, num_valid)
        if not num_valid:
            sequence.state_index = ZERO_STATE
            sequence.num_state_tokens = 0
        self.allocator.release(sequence.slots[num_valid:])
        sequence.slots = sequence.slots[:num_valid]
        sequence.num_computed_tokens = num_valid

    def schedule(self) -> tuple[ForwardBatch, LogitsRows] | None:
        """The next batch, and whom each row of its logits is for."""
        self._scored_budget = self.scored_tokens
        if self._snapshots:
            self._snapshots.begin_step()
        if self.windows:
            for running in self.running:
                self.windows.slide(running)
        scheduled, token_budget = self._schedule_running()
        decode_only = len(scheduled) == self.full_step_tokens - token_budget
        started: Scheduled = []
        if self.waiting and not (decode_only and self._delays_prefill()):
            while token_budget > 0 and (sequence := self._admit()):
                started.append((sequence, sequence.num_computed_tokens))
                count = self._advance(sequence, len(sequence.tokens) - sequence.num_computed_tokens, token_budget)
                scheduled.append((sequence, count))
                token_budget -= count
            self._num_delayed_steps = 0
        if not scheduled:
            return None
        if self._free_rows and token_budget > 0:
            sides = side_sequences(
                scheduled, self._free_rows, token_budget, self.allocator, self.windows, self.recurrent
            )
            scheduled = sides + scheduled  # their answers must reach a request before its own
            started += [(side, side.num_computed_tokens - count) for side, count in sides]
        return build_batch(scheduled, started, has_windows=bool(self.windows), has_states=self.recurrent)

    def finish(self, sequence: Sequence, reusable: bool = True) -> None:
        """Stop running a sequence. If `reusable`, its prompt may stay cached for later ones."""
        if reusable:
            self._answer_lengths.append(sequence.num_output_tokens)
        self.running.remove(sequence)
        sequence.running = False
        self._free_rows.append(sequence.table_row)
        if self.windows:
            self.windows.rewind(sequence, 0)
        self._prefixes.release(sequence, reusable)

    def requeue(self, sequence: Sequence, request: DecodeRequest) -> None:
        """Put a running sequence back at the head of the queue, to be computed again for this request."""
        self.finish(sequence, reusable=False)
        # A new object, so that a token from a step still in flight is not taken for its next one.
        again = Sequence(request, sequence.tokens, computed_prompt_tokens=sequence.computed_prompt_tokens)
        again.side_queries = sequence.side_queries
        self.waiting.appendleft(again)

    def abort(self, ids: abc.Collection[int]) -> None:
        self.waiting = deque(sequence for sequence in self.waiting if sequence.request.id not in ids)
        for sequence in [sequence for sequence in self.running if sequence.request.id in ids]:
            self.finish(sequence, reusable=False)

    def _schedule_running(self) -> tuple[Scheduled, int]:
        """The running sequences that go into the step, oldest first, and what they leave of its tokens."""
        scheduled: Scheduled = []
        token_budget = self.full_step_tokens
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
            if sequence.side_queries and self.recurrent and token_budget < count <= self.limits.step_tokens:
                continue  # tokens that it may take back must go into one step, or its state would have to keep them
            if num_tokens > len(sequence.slots) and not self._reserve(sequence, num_tokens):
                continue
            count = self._advance(sequence, count, token_budget)
            scheduled.append((sequence, count))
            token_budget -= count
            if token_budget <= 0:
                break
        return scheduled, token_budget

    def _advance(self, sequence: Sequence, num_left: int, token_budget: int) -> int:
        """Put as many of its `num_left` tokens into the step as can go. Returns their number."""
        count = num_left if num_left < token_budget else token_budget
        if self.block_tokens and sequence.images:
            count = sequence.images.block_end(sequence.num_computed_tokens + count) - sequence.num_computed_tokens
        if sequence.is_scored:
            free_tokens = max(1, sequence.num_prompt_tokens - sequence.num_computed_tokens)  # they need one row at most
            count = min(count, free_tokens + self._scored_budget)
            self._scored_budget -= max(0, count - free_tokens)
        if self._snapshots is None:
            sequence.num_computed_tokens += count
            return count

        start = sequence.num_computed_tokens
        queries = sequence.side_queries
        if sequence.pauses:
            count = min(count, sequence.pauses[0] - start)
        if self.recurrent and queries and start < queries.start:
            count = min(count, queries.start - start)
        if self.windows:
            self.windows.extend(sequence, count)
        sequence.num_computed_tokens += count

        if queries and start == queries.start and count == num_left:  # its state stays where the field's options part
            sequence.step_states = (sequence.state_index, DISCARDED_STATE)
            return count
        target = None
        if sequence.pauses and sequence.num_computed_tokens == sequence.pauses[0]:
            target = self._snapshots.take(sequence, self.running)
        if target is None:
            target = FIRST_STATE + sequence.table_row
        sequence.step_states = (sequence.state_index, target)
        sequence.state_index = target
        sequence.num_state_tokens = sequence.num_computed_tokens
        return count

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
        while needed > self.allocator.num_free:
            self._prefixes.evict()
            if needed <= self.allocator.num_free:
                break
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
        prefix = self._prefixes.find(sequence)
        if prefix is None:
            return None
        needed = len(sequence.tokens) - len(prefix.slots)
        wanted = needed + self._headroom(sequence)
        if wanted > self.allocator.num_free:
            self._prefixes.trim(sequence)
        if wanted > self.allocator.num_free:
            return None
        self.allocator.share(prefix.slots)
        sequence.slots = np.concatenate((prefix.slots, self.allocator.allocate(needed)))
        sequence.num_computed_tokens = sequence.num_state_tokens = len(prefix.slots)
        sequence.state_index = prefix.state_index
        if self.windows:
            self.windows.start(sequence, prefix.window_slots)
        self.running.append(self.waiting.popleft())
        sequence.running = True
        sequence.table_row = self._free_rows.pop()
        self._num_admissions += 1
        sequence.admission = self._num_admissions
        self._prefixes.add(sequence, self.waiting[0] if self.waiting else None)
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

    def _preempt(self) -> None:
        """Put the youngest running sequence back at the head of the queue."""
        self.requeue(self.running[-1], self.running[-1].request)
