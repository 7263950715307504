import random
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.launcher.engine.scheduling.scheduler import MAX_DELAYED_STEPS, Scheduler
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.plan import BatchLimits


def drive(rows, batch, stages=1, can_share_prefix=True, max_new_tokens=None):
    """Run a model whose cache entry for a token is the whole prefix up to it. Returns the steps.

    A row is a prompt and its answer's length, which is also its limit unless `max_new_tokens` is given.
    """
    scheduler = Scheduler(batch, stages, can_share_prefix=can_share_prefix, can_rewind=True)
    table = SlotTable(batch.max_sequences, 4, torch.device("cpu"))
    cache, steps, in_flight, finished = {}, [], deque(), []
    for id, (prompt, new_tokens) in enumerate(rows):
        scheduler.add(GenerateRequest(id, tuple(prompt), max_new_tokens or new_tokens), list(prompt))
    while scheduler.running or scheduler.waiting:
        while len(in_flight) < stages and (due := scheduler.schedule()):
            in_flight.append(due)
        step, sequences = in_flight.popleft()
        steps.append(step)
        assert len(step.tokens) <= batch.step_tokens
        assert len(scheduler.running) <= batch.max_sequences
        table.update(step)
        tokens, prefixes = iter(step.tokens.tolist()), []
        for row, (num_tokens, slots) in zip(step.rows, table.segments(step), strict=True):
            slots = slots.tolist()
            assert table.tensor[row, : len(slots)].tolist() == slots
            for at in range(len(slots) - num_tokens, len(slots)):
                cache[slots[at]] = (*(cache[slots[at - 1]] if at else ()), next(tokens))
                prefixes.append(cache[slots[at]])
            assert [cache[slot] for slot in slots] == [prefixes[-1][: n + 1] for n in range(len(slots))]
        for sequence, at in zip(sequences, step.logits_indices, strict=True):
            if sequence.running:
                assert prefixes[at] == tuple(sequence.tokens)
                sequence.tokens.append(sum(prefixes[at]) % 3)
                if sequence.num_output_tokens == rows[sequence.request.id][1]:
                    scheduler.finish(sequence)
                    finished.append(sequence.request.id)
    assert sorted(finished) == list(range(len(rows)))
    return steps


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=12), st.integers(1, 50)), min_size=1, max_size=10
    ),
    st.integers(1, 6),
    st.integers(0, 80),
    st.integers(1, 20),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_every_row_finishes_once_and_reads_only_its_own_prefix(rows, sequences, spare, step_tokens, stages, extra):
    longest = max(len(prompt) + new_tokens for prompt, new_tokens in rows)
    assert drive(rows, BatchLimits(sequences, longest + spare, step_tokens, extra), stages)


def test_a_shared_prefix_is_computed_once_even_one_row_at_a_time():
    rows = [([*range(100), 200 + n, 7], 1) for n in range(10)]
    for sequences in (1, 4):
        assert sum(len(step.tokens) for step in drive(rows, BatchLimits(sequences, 400, 32))) == 100 + 10 * 2


@pytest.mark.parametrize(("sequences", "kv_tokens", "stages"), [(1, 400, 1), (8, 700, 1), (16, 1500, 1), (16, 1500, 2)])
def test_documents_in_prefix_order_are_computed_once_though_the_cache_holds_few(sequences, kv_tokens, stages):
    rng = random.Random(0)
    documents = [[10 + n] * rng.randint(100, 300) for n in range(30)]
    rows = [([*document, *[3 + n] * 10], rng.randint(1, 40)) for document in documents for n in range(6)]
    steps = drive(rows, BatchLimits(sequences, kv_tokens, 128), stages)
    needed = sum(map(len, documents)) + sum(10 + new_tokens - 1 for _, new_tokens in rows)
    assert needed <= sum(len(step.tokens) for step in steps) <= 1.02 * needed


def test_prompts_are_packed_and_logits_are_for_last_positions_only():
    (step,) = drive([([1, 2, 3], 1), ([4], 1), ([5, 6], 1)], BatchLimits(4, 100, 32))
    assert step.tokens.tolist() == [1, 2, 3, 4, 5, 6]
    assert step.packed()[1].tolist() == [0, 1, 2, 0, 0, 1]
    assert step.logits_indices.tolist() == [2, 3, 5]


def test_a_finished_rows_place_is_taken_while_the_others_go_on():
    steps = drive([([1], 9), ([2], 3), ([3], 3), ([4], 3)], BatchLimits(2, 100, 32))
    assert [len(step.rows) for step in steps] == [2] * 9


def test_an_answers_slots_lie_in_runs_while_the_cache_has_room():
    steps = drive([([n], 65) for n in range(4)], BatchLimits(4, 1000, 32))
    slots = np.array([step.new_slots for step in steps])
    assert (np.diff(slots, axis=0) != 1).sum(0).tolist() == [2] * 4


def test_answers_that_end_short_of_their_limit_make_room_for_more_rows():
    """The cache holds two rows at their limit, and about twenty as they really are."""
    rng = random.Random(0)
    rows = [([n + 3] * 20, rng.randint(10, 30)) for n in range(100)]
    steps = drive(rows, BatchLimits(2, 1040, 64, extra_sequences=30), max_new_tokens=500)
    assert max(len(step.rows) for step in steps) >= 16
    assert len(steps) < len(drive(rows, BatchLimits(2, 1040, 64), max_new_tokens=500)) / 5
    assert sum(len(step.tokens) for step in steps) == sum(20 + new_tokens - 1 for _, new_tokens in rows)


def test_answers_that_reach_their_limit_are_not_crowded_into_preemption():
    rows = [([n + 3] * 20, 100) for n in range(12)]
    steps = drive(rows, BatchLimits(3, 360, 64, extra_sequences=30))
    assert sum(len(step.tokens) for step in steps) == 12 * (20 + 99)


def test_a_prompt_waits_for_others_to_share_its_step_but_not_for_long():
    scheduler = Scheduler(BatchLimits(2, 1000, 32), can_share_prefix=True, can_rewind=True)
    scheduler.min_free_seqs = 2
    tokens = [1]
    scheduler.add(GenerateRequest(0, (1,), 100), tokens)
    scheduler.schedule()
    scheduler.add(GenerateRequest(1, (2, 3), 100), [2, 3])
    while scheduler.waiting:
        tokens.append(0)
        scheduler.schedule()
    assert len(tokens) == 2 + MAX_DELAYED_STEPS


def test_each_stage_of_a_pipeline_gets_its_share_of_the_decoding_rows():
    steps = drive([([n], 6) for n in range(8)], BatchLimits(8, 400, 32), stages=2)
    assert {len(step.rows) for step in steps[1:]} == {4}


def test_nothing_is_shared_over_a_cache_that_cannot_share():
    rows = [([*range(100), 200 + n, 7], 1) for n in range(10)]
    steps = drive(rows, BatchLimits(4, 400, 32), can_share_prefix=False)
    assert sum(len(step.tokens) for step in steps) == 10 * 102


@pytest.mark.parametrize(("can_rewind", "recomputed"), [(True, [8, 9]), (False, [1, 2, 3, 8, 9])])
def test_replaced_tokens_are_computed_again_from_where_the_cache_allows(can_rewind, recomputed):
    scheduler = Scheduler(BatchLimits(1, 20, 32), can_share_prefix=True, can_rewind=can_rewind)
    tokens = [1, 2, 3, 4, 5]
    scheduler.add(GenerateRequest(0, (1, 2, 3), 4), tokens)
    _, (sequence,) = scheduler.schedule()
    tokens[3:] = [8, 9]
    scheduler.rewind(sequence, 3)
    step, _ = scheduler.schedule()
    assert step.tokens.tolist() == recomputed
    scheduler.abort([0])
    assert scheduler.allocator.num_free == 20
