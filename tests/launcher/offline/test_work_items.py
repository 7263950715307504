"""The order in which a table's prompts run, and which of them run at all."""

import random
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.job.decoding.answer_format import shared_length
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.storage.prefix_order import BLOCK_BYTES
from tests.support.tables import work_items


def store(rows, columns=("text",), **keys):
    job = read_job({"model": "m", "prompt": "Read this. {text}"} | keys)
    return work_items(job, rows, columns)


def questions(documents=20, each=5):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdef ", k=rng.randint(400, 420))) for _ in range(documents)]
    rows = [(text, f"question {n}" + "?" * rng.randint(1, 30)) for text in texts for n in range(each)]
    return rng.sample(rows, len(rows))


def shared_with_previous(texts):
    return sum(shared_length([text.encode() for text in pair]) // BLOCK_BYTES for pair in pairwise(texts))


@settings(max_examples=100)
@given(st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=5), min_size=1, max_size=30))
def test_prefix_order_shares_as_much_as_sorting_does_and_starts_each_branch_with_its_longest(rows):
    texts = ["".join(letter * BLOCK_BYTES for letter in row) for row in rows]
    order = [item.input.cells["text"] for item in store(texts).by_prefix()]
    assert sorted(order) == sorted(set(texts))
    assert shared_with_previous(order) == shared_with_previous(sorted(order))
    for prefix in {text[:end] for text in order for end in range(0, len(text), BLOCK_BYTES)}:
        branch = [len(text) for text in order if text.startswith(prefix)]
        assert branch[0] == max(branch)


def test_rows_that_share_only_a_start_common_to_all_run_longest_first():
    texts = ["instructions " * 30 + f"{n} " * n for n in random.Random(0).sample(range(1, 300), 150)]
    assert [item.input.cells["text"] for item in store(texts).by_prefix()] == sorted(texts, key=len, reverse=True)


def test_a_documents_tasks_and_samples_run_together():
    tasks = {"a": {"prompt": "Answer {question}"}, "b": {"prompt": "Rate {question}", "n": 3, "temperature": 1}}
    items = list(store(questions(), ("text", "question"), tasks=tasks).by_prefix())
    assert len(items) == 20 * 5 * 4
    assert sum(one.input.cells["text"] != other.input.cells["text"] for one, other in pairwise(items)) == 19


def test_only_greedy_prompts_are_repeats():
    rows = ["a", "b", "a", "", "a"]
    greedy = store(rows, n=2)
    assert {item.input.cells["text"]: item.repeats for item in greedy.by_prefix()} == {"a": 5, "b": 1}
    assert (greedy.count_to_run(), greedy.open_count()) == (2, 8)
    assert [item.repeats for item in store(rows, temperature=0.5).by_prefix()] == [0] * 4


def test_a_repeat_keeps_the_answer_that_an_earlier_release_gave_it():
    rows = store(["same"] * 3)
    (first,) = {keys[0] for keys in rows.keys_by_row()}
    second = first[:-1] + b"2"
    rows.close_answered({second}.__contains__)
    assert list(rows.finished_rows()) == [0, 1, 0]
    assert [keys[0] for keys in rows.keys_by_row()] == [first, second, first]
    assert [(item.key, item.repeats) for item in rows.by_prefix()] == [(first, 1)]
    rows.close_answered({first, second}.__contains__)
    assert all(rows.finished_rows())


def test_a_better_order_of_columns_is_suggested_only_where_it_saves_a_third():
    def advice(prompt, each=5):
        return list(column_order_advice(store(questions(each=each), ("text", "question"), prompt=prompt)))

    (note,) = advice("{question}\n{text}")
    assert "order {text}, {question}" in note
    assert "about 7" in note  # four of five copies of a document that is nine tenths of the prompt
    assert advice("{text}\n{question}") == []
    assert advice("{question}\n{text}", each=1) == []
    assert advice("{question}\n{text}" + " A long rubric." * 100) == []
