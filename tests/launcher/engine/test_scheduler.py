import random
from collections import deque
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.launcher.engine.decoding.decode_state import SideQueries
from gpuplan.launcher.engine.forward_batch import DISCARDED_STATE, FIRST_STATE, ZERO_STATE
from gpuplan.launcher.engine.scheduling.scheduler import MAX_DELAYED_STEPS, Scheduler
from gpuplan.launcher.engine.slot_table import SlotTable
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.plan import BatchLimits

FORGETFUL = [{"window": 5}, {"recurrent": True}]


class Model:
    """A model whose cache entry for a token, and whose state after it, is the whole prefix up to it."""

    def __init__(self, size, window):
        self.window = window
        self.table, self.window_table = (SlotTable(size.max_num_seqs, 4, torch.device("cpu")) for _ in range(2))
        self.size = size
        self.cache, self.window_cache, self.states = {}, {}, {ZERO_STATE: ()}

    def run(self, step):
        """The prefix at each token, once it has checked all that each sequence would read."""
        self.table.update(step)
        segments = self.table.segments(step)
        for row, (_, slots) in zip(step.rows, segments, strict=True):
            assert self.table.tensor[row, : len(slots)].tolist() == slots.tolist()
        table = self.table.tensor.numpy()
        _, positions, rows, new_slots = step.packed()
        for at in positions.argsort():
            before = self.cache[table[rows[at], positions[at] - 1]] if positions[at] else ()
            self.cache[new_slots[at]] = (*before, int(step.tokens[at]))
        prefixes = [self.cache[slot] for slot in new_slots]
        wholes = [prefixes[end - 1] for end in step.query_lens.cumsum()]
        for (_, slots), whole in zip(segments, wholes, strict=True):
            assert [self.cache[slot] for slot in slots.tolist()] == [whole[: n + 1] for n in range(len(slots))]
        if step.window:
            self._check_windows(step, prefixes, wholes)
        if step.state_indices is not None:
            self._check_states(step, wholes)
        return prefixes

    def _check_windows(self, step, prefixes, wholes):
        assert step.window.new_slots.max() < self.size.num_window_slots
        self.window_table.update(step.for_windows())
        self.window_cache |= zip(step.window.new_slots.tolist(), prefixes, strict=True)
        for (num_tokens, slots), whole in zip(self.window_table.segments(step), wholes, strict=True):
            for at in range(max(0, len(slots) - num_tokens - self.window + 1), len(slots)):
                assert self.window_cache[slots[at]] == whole[: at + 1]

    def _check_states(self, step, wholes):
        rows = step.state_indices.tolist()
        for n, ((source, target), count, whole) in enumerate(zip(rows, step.query_lens, wholes, strict=True)):
            assert self.states[source] == whole[:-count]
            assert ZERO_STATE < target < FIRST_STATE + self.size.max_num_seqs + self.size.num_snapshots
            if target != DISCARDED_STATE:
                assert target not in {row for others in rows[:n] + rows[n + 1 :] for row in others}
                self.states[target] = whole


def drive(rows, batch, stages=1, max_new_tokens=None, rng=None, **kind):
    """Run rows through a `Model`, and return the steps. With `rng`, answers also try tokens out and take them back.

    A row is a prompt and its answer's length, which is also its limit unless `max_new_tokens` is given.
    """
    scheduler = Scheduler(batch, stages, **kind)
    model = Model(scheduler.cache_size(4), kind.get("window"))
    steps, in_flight, finished = [], deque(), []
    for id, (prompt, new_tokens) in enumerate(rows):
        scheduler.add(GenerateRequest(id, tuple(prompt), max_new_tokens or new_tokens), list(prompt))
    while scheduler.running or scheduler.waiting:
        while len(in_flight) < stages and (due := scheduler.schedule()):
            in_flight.append(due)
        step, sequences = in_flight.popleft()
        steps.append(step)
        assert len(step.tokens) <= batch.step_tokens
        assert len(scheduler.running) <= batch.max_sequences
        prefixes = model.run(step)
        for sequence, at in zip(sequences, step.logits_indices, strict=True):
            assert prefixes[at] == tuple(sequence.tokens) or not (sequence.running or sequence.side_of)
            if not sequence.running:
                continue
            if rng and rng.random() < 0.2 and change_mind(scheduler, sequence, rng):
                continue
            sequence.side_queries = None
            sequence.tokens.append(sum(prefixes[at]) % 3)
            scheduler.rewind(sequence, len(sequence.tokens) - 1)
            if sequence.num_output_tokens >= rows[sequence.request.id][1]:
                scheduler.finish(sequence)
                finished.append(sequence.request.id)
    assert sorted(finished) == list(range(len(rows)))
    return steps


def change_mind(scheduler, sequence, rng):
    """As a field does: go back to some point, and ask what follows other tokens there. False if there is no room."""
    tokens = sequence.tokens
    start = sequence.side_queries.start if sequence.side_queries else len(tokens)
    if rng.random() < 0.2:
        start = rng.randint(sequence.num_prompt_tokens, start)
    if start + 4 > sequence.max_tokens:
        return False
    tokens[start:] = rng.choices([3, 4], k=rng.randint(1, 3))
    sequence.side_queries = SideQueries(start, {(5,): (0,), (5, 6): (0,), (7,): (0,)})
    scheduler.rewind(sequence, start)
    return True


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


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [{}, *FORGETFUL, {"window": 3, "recurrent": True}], ids=str)
def test_rows_that_share_prefixes_and_take_tokens_back_read_only_their_own_windows_and_states(kind, seed):
    rng = random.Random(seed)
    for _ in range(10):
        pieces = [[n] * rng.choice([1, 9, 20, 60]) for n in range(3)]
        prompts = (chain(*rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 10)))
        rows = [(list(prompt), rng.randint(1, 50)) for prompt in prompts]
        if rng.random() < 0.7:
            rows.sort()
        longest = max(len(prompt) + new_tokens for prompt, new_tokens in rows)
        batch = BatchLimits(
            rng.randint(1, 6), longest + rng.choice([0, 30, 200, 900]), rng.randint(2, 40), rng.randint(0, 6)
        )
        assert drive(rows, batch, stages=rng.randint(1, 3), rng=rng, **kind)


@pytest.mark.parametrize("kind", [{}, *FORGETFUL], ids=str)
def test_a_shared_prefix_is_computed_once_even_one_row_at_a_time(kind):
    rows = [([*range(100), 200 + n, 7], 1) for n in range(10)]
    for sequences in (1, 4):
        assert sum(len(step.tokens) for step in drive(rows, BatchLimits(sequences, 400, 32), **kind)) == 100 + 10 * 2


@pytest.mark.parametrize(("sequences", "kv_tokens", "stages"), [(1, 400, 1), (8, 700, 1), (16, 1500, 1), (16, 1500, 2)])
@pytest.mark.parametrize("kind", [{}, *FORGETFUL], ids=str)
def test_documents_in_prefix_order_are_computed_once_though_the_cache_holds_few(kind, sequences, kv_tokens, stages):
    rng = random.Random(0)
    documents = [[10 + n] * rng.randint(100, 300) for n in range(12)]
    rows = [([*document, *[3 + n] * 10], rng.randint(1, 40)) for document in documents for n in range(6)]
    steps = drive(rows, BatchLimits(sequences, kv_tokens, 128), stages, **kind)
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
    scheduler = Scheduler(BatchLimits(2, 1000, 32))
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


@pytest.mark.parametrize(("recurrent", "recomputed"), [(False, [8, 9]), (True, [1, 2, 3, 8, 9])])
def test_replaced_tokens_are_computed_again_from_where_the_cache_allows(recurrent, recomputed):
    scheduler = Scheduler(BatchLimits(1, 20, 32), recurrent=recurrent)
    tokens = [1, 2, 3, 4, 5]
    scheduler.add(GenerateRequest(0, (1, 2, 3), 4), tokens)
    _, (sequence,) = scheduler.schedule()
    tokens[3:] = [8, 9]
    scheduler.rewind(sequence, 3)
    step, _ = scheduler.schedule()
    assert step.tokens.tolist() == recomputed
    scheduler.abort([0])
    assert scheduler.allocator.num_free == 20


@pytest.mark.parametrize("kind", FORGETFUL, ids=str)
def test_a_rubric_and_each_document_after_it_are_kept_apart(kind):
    rows = [([*[1] * 50, *[10 + document] * 40, question, 2], 5) for document in range(8) for question in (3, 4, 5)]
    steps = drive(rows, BatchLimits(8, 2000, 64), **kind)
    # The rubric is computed twice: only the second document shows where it ends.
    assert sum(len(step.tokens) for step in steps) == 2 * 50 + 8 * 40 + len(rows) * (2 + 4)


def test_a_windowed_layer_holds_little_more_than_its_window():
    steps = drive([([n] * 900, 100) for n in range(4)], BatchLimits(4, 4000, 64), window=50)
    assert max(step.window.new_slots.max() for step in steps) < 4 * (50 + 32) + 64
