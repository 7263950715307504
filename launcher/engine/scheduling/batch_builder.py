"""Turn the sequences that a step runs into its `ForwardBatch`."""

import numpy as np

from gpuplan.launcher.engine.forward_batch import CachedPrefix, ForwardBatch, Indices
from gpuplan.launcher.engine.kv_cache import SlotAllocator
from gpuplan.launcher.engine.scheduling.sequence import Sequence
from gpuplan.launcher.request import Tokens

Scheduled = list[tuple[Sequence, int]]  # each with the number of its tokens that go into the step


def build_batch(scheduled: Scheduled, cached_prefixes: tuple[CachedPrefix, ...]) -> tuple[ForwardBatch, list[Sequence]]:
    """The batch, and the sequences that get logits from it, in their order."""
    tokens: list[int] = []
    new_slots: list[int] = []
    logits_indices = []
    to_sample = []
    for sequence, count in scheduled:
        end = sequence.num_computed_tokens
        if sequence.placeholder is not None:
            tokens.append(sequence.placeholder)
            new_slots.append(sequence.slots.item(end - 1))
        else:
            start = end - count
            tokens += sequence.tokens[start:end]
            new_slots += sequence.slots[start:end].tolist()
            sequence.computed_prompt_tokens += max(0, min(end, sequence.num_prompt_tokens) - start)
        if end >= len(sequence.tokens):
            logits_indices.append(len(tokens) - 1)
            to_sample.append(sequence)
    batch = ForwardBatch(
        tokens=_indices(tokens),
        new_slots=_indices(new_slots),
        rows=_indices([sequence.row for sequence, _ in scheduled]),
        query_lens=_indices([count for _, count in scheduled]),
        seq_lens=_indices([sequence.num_computed_tokens for sequence, _ in scheduled]),
        logits_indices=_indices(logits_indices),
        cached_prefixes=cached_prefixes,
    )
    return batch, to_sample


def _indices(values: list[int]) -> Indices:
    return np.array(values, dtype=np.int64)


def side_sequences(
    scheduled: Scheduled, free_rows: list[int], allocator: SlotAllocator, token_budget: int
) -> tuple[Scheduled, list[CachedPrefix]]:
    """A sequence for each side query of the scheduled ones, as far as the step has rows, slots and tokens to spare.

    They only borrow those: steps run in order, so the next may use the same again.
    """
    sides: Scheduled = []
    cached_prefixes: list[CachedPrefix] = []
    spare_slots = allocator.peek(token_budget)
    for parent, _ in scheduled:
        queries = parent.side_queries
        if queries is None or parent.num_computed_tokens < len(parent.tokens):
            continue
        tokens = parent.tokens[: queries.start]
        # Suffixes that begin alike share those slots. A layer writes all of a step's keys before it reads any.
        slots_of: dict[Tokens, Indices] = {(): parent.slots[: queries.start]}
        for suffix in queries.candidates:
            num_shared = max(length for length in range(len(suffix)) if suffix[:length] in slots_of)
            count = len(suffix) - num_shared
            if len(sides) == len(free_rows) or count > len(spare_slots):
                return sides, cached_prefixes
            shared = slots_of[suffix[:num_shared]]
            slots = np.concatenate((shared, spare_slots[:count]))
            spare_slots = spare_slots[count:]
            for length in range(num_shared + 1, len(suffix) + 1):
                slots_of[suffix[:length]] = slots[: queries.start + length]
            row = free_rows[len(sides)]
            side = Sequence(parent.request, [*tokens, *suffix], slots, len(slots), row=row, side_of=(queries, suffix))
            sides.append((side, count))
            cached_prefixes.append(CachedPrefix(row, shared))
    return sides, cached_prefixes
