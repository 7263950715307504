"""Sequences that exist for one step, to answer a field's side queries along with its main one."""

from collections.abc import Iterator

import numpy as np

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.decoding.decode_state import SideQueries
from gpuplan.launcher.engine.forward_batch import DISCARDED_STATE, Indices
from gpuplan.launcher.engine.kv_cache import SlotAllocator
from gpuplan.launcher.engine.scheduling.sequence import Scheduled, Sequence
from gpuplan.launcher.engine.scheduling.windows import WindowAllocator


def side_sequences(
    scheduled: Scheduled,
    free_rows: list[int],
    token_budget: int,
    allocator: SlotAllocator,
    windows: WindowAllocator | None,
    recurrent: bool,
) -> Scheduled:
    """A sequence for each side query of the scheduled ones, as far as the step has rows, slots and tokens to spare.

    They only borrow those: steps run in order, so the next may use the same again.
    """
    sides: Scheduled = []
    spare_slots = allocator.peek(token_budget)
    spare_window_slots = windows.allocator.peek(token_budget) if windows else spare_slots
    for parent, queries in _parents(scheduled, windows, recurrent):
        tokens = parent.tokens[: queries.start]
        # Suffixes that begin alike share those slots. A layer writes all of a step's keys before it reads any.
        slots_of: dict[Tokens, Indices] = {(): parent.slots[: queries.start]}
        for suffix in queries.candidates:
            num_shared = max(length for length in range(len(suffix)) if suffix[:length] in slots_of)
            count = len(suffix) - num_shared
            if len(sides) == len(free_rows) or count > len(spare_slots):
                return sides
            slots = np.concatenate((slots_of[suffix[:num_shared]], spare_slots[:count]))
            spare_slots = spare_slots[count:]
            side = Sequence(parent.request, [*tokens, *suffix], slots, len(slots), images=parent.images)
            side.table_row = free_rows[len(sides)]
            side.side_of = (queries, suffix)
            side.step_states = (parent.state_index, DISCARDED_STATE)
            sides.append((side, count))
            if windows:
                side.window_slots = np.concatenate((parent.window_slots[: queries.start], spare_window_slots[:count]))
                spare_window_slots = spare_window_slots[count:]
            elif not recurrent:  # a state cannot be taken up in the middle of another sequence's tokens
                for length in range(num_shared + 1, len(suffix) + 1):
                    slots_of[suffix[:length]] = slots[: queries.start + length]
    return sides


def _parents(
    scheduled: Scheduled, windows: WindowAllocator | None, recurrent: bool
) -> Iterator[tuple[Sequence, SideQueries]]:
    """Those that get logits in this step, have side queries, and still have the cache from which those start."""
    for parent, _ in scheduled:
        queries = parent.side_queries
        if queries is None or parent.num_computed_tokens < len(parent.tokens):
            continue
        if recurrent and parent.num_state_tokens != queries.start:
            continue
        if windows is None or windows.can_rewind(parent, queries.start):
            yield parent, queries
