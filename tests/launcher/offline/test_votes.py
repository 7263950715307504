"""Majorities of `n` samples, and `compare`."""

from collections import Counter

import pytest

from gpuplan.errors import BadInput
from gpuplan.job.output.answer_columns import written_columns
from gpuplan.job.output.answers import NOT_REACHED, UNANSWERED, Answer
from gpuplan.job.output.votes import vote_of
from gpuplan.job.spec.task import Task
from tests.support.inline import run_inline
from tests.support.models import sentences

FAILED = Answer(error="it broke")


def counted(task, *answers):
    answer = vote_of(task, written_columns(task)).count(answers)
    return answer.error or answer.extra["cells"]


def chose(name, option, probability=1.0):
    return Answer(extra={"fields": {name: (option, probability)}})


def test_a_failed_sample_is_no_vote_a_tie_goes_to_the_first_and_a_half_done_row_has_no_majority():
    task = Task(n=4, fields={"label": ["a", "b"]})
    a, b = chose("label", "a"), chose("label", "b")
    assert counted(task, a, b, b, b) == ["b", 0.75]
    assert counted(task, b, a, a, b) == ["b", 0.5]
    assert counted(task, FAILED, FAILED, FAILED, a) == ["a", 0.25]
    assert counted(task, FAILED, FAILED, FAILED, FAILED) == "it broke"
    assert counted(task, a, a, a, UNANSWERED) == NOT_REACHED


def test_a_column_wins_only_in_both_orders():
    task = Task(prompt="{A} {B}", compare=["old", "new"]).with_verdict()
    assert counted(task, chose("winner", "A", 0.9), chose("winner", "B", 0.7)) == ["old", 0.8]
    assert counted(task, chose("winner", "B", 0.6), chose("winner", "A", 1.0)) == ["new", 0.8]
    assert counted(task, chose("winner", "A", 0.9), chose("winner", "A", 0.9)) == ["tie", 0.5]
    assert counted(task, chose("winner", "A"), FAILED) == "it broke"


def test_a_later_task_and_a_metric_read_the_majority(tiny):
    tasks = {
        "poll": {"prompt": "{text}", "n": 5, "temperature": 20, "seed": 0, "fields": {"stars": "1..3"}},
        "unsure": {"prompt": "{poll_stars}", "max_new_tokens": 2, "where": {"poll_stars_share": "< 0.7"}},
    }
    metrics = {"reference": "gold", "prediction": "poll_stars", "use": "accuracy"}
    rows = [{"text": text, "gold": 2} for text in sentences(8)]
    ran = run_inline({"model": tiny("llama"), "tasks": tasks, "metrics": metrics}, rows)
    for row in ran.rows:
        votes = Counter(row[f"poll_stars_{sample}"] for sample in range(1, 6))
        assert votes[row["poll_stars"]] == max(votes.values()) == round(5 * row["poll_stars_share"])
        assert (row["unsure_result"] is not None) == (row["poll_stars_share"] < 0.7)
    assert min(ran["poll_stars_share"]) < 0.7
    assert ran.report["agreement"]["poll_stars"]["accuracy"] == ran["poll_stars"].count(2) / 8


def test_a_comparison_equals_its_two_orders_asked_apart(tiny):
    texts = sentences(8)
    rows = [{"old": old, "new": new} for old, new in zip(texts[:4], [*texts[4:7], texts[3]], strict=True)]
    job = {"model": tiny("llama"), "include": "prompt"}
    ran = run_inline(job | {"prompt": "A: {A} B: {B}", "compare": ["old", "new"]}, rows)
    tasks = {"one": {"prompt": "A: {old} B: {new}"}, "two": {"prompt": "A: {new} B: {old}"}}
    apart = run_inline(
        job | {"fields": {"winner": ["A", "B"]}, "tasks": tasks, "include": ["prompt", "probabilities"]}, rows
    )
    assert (ran["prompt_1"], ran["prompt_2"]) == (apart["one_prompt"], apart["two_prompt"])
    for row, orders in zip(ran.rows, apart.rows, strict=True):
        assert row["winner"] == {"AB": "old", "BA": "new"}.get(orders["one_winner"] + orders["two_winner"], "tie")
        of_old = (orders["one_winner_probabilities"]["A"] + orders["two_winner_probabilities"]["B"]) / 2
        assert row["winner_prob"] == pytest.approx(max(of_old, 1 - of_old), abs=1e-4)
    assert (ran.rows[3]["winner"], ran.rows[3]["winner_prob"]) == ("tie", 0.5)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"compare": ["old"]}, "two different columns"),
        ({"compare": ["old", "neww"]}, "Did you mean `new`"),
        ({"prompt": "{old} {new}"}, "must name {A} and {B}"),
        ({"n": 2}, "Leave out `n`"),
    ],
)
def test_a_wrong_comparison_is_refused(keys, words, tiny):
    with pytest.raises(BadInput, match=words):
        run_inline(
            {"model": tiny("llama"), "prompt": "{A} {B}", "compare": ["old", "new"]} | keys, [{"old": "a", "new": "b"}]
        )
