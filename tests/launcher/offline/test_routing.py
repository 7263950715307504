"""`where` and `otherwise`."""

import statistics

import pytest

from gpuplan.errors import BadInput
from gpuplan.job.spec import where
from tests.support.inline import run_inline
from tests.support.models import sentences

ROWS = [{"text": text, "size": size, "gold": "yes"} for size, text in enumerate(sentences(8))]
LABEL = {"prompt": "{text}", "fields": {"label": ["yes", "no"]}}


@pytest.mark.parametrize(
    ("test", "passing", "failing"),
    [
        ("Urgent", ["urgent ", "URGENT"], ["", "not urgent"]),
        (3, ["3", "3.0", " 3e0"], ["30", "three"]),
        ("9007199254740993", ["9007199254740993"], ["9007199254740992"]),
        (["a", "> 5"], ["A", "5.5"], ["b", "5", ""]),
        ("< 0.9", ["0.89", "-1", "1e-7"], ["0.9", "", "nan", "-inf"]),
        (">= 2 and <4", ["2", "3.9"], ["4", "1"]),
        ("!= none", ["", "some"], ["None"]),
        ("", ["", " "], ["0"]),
        ("!=", ["0"], [""]),
        ("== <unk>", ["<unk>"], ["unk"]),
        ("!important", ["!important"], ["important"]),
        ("__import__('os').abort()", ["__import__('os').abort()"], ["1"]),
    ],
)
def test_a_test_passes_the_cells_that_it_names(test, passing, failing):
    parsed = where.Test.parse(test)
    assert [cell for cell in passing + failing if parsed.passes(cell)] == passing


def cascade(tiny, threshold, **keys):
    large = {"model": str(tiny("qwen3")), "where": {"small_label_prob": f"< {threshold}"}, "otherwise": "small"}
    return LABEL | {"tasks": {"small": {"model": str(tiny("llama"))}, "large": large | keys}}


def test_a_cascade_asks_the_large_model_only_where_the_small_one_is_unsure(tiny, tmp_path):
    sure = run_inline(cascade(tiny, 0), ROWS, tmp_path)
    assert sure.loads == [str(tiny("llama"))]
    assert sure["large_label_prob"] == sure["small_label_prob"]

    alone = run_inline(LABEL | {"model": str(tiny("qwen3"))}, ROWS)
    threshold = statistics.median(sure["small_label_prob"])
    half = run_inline(cascade(tiny, threshold), ROWS, tmp_path)
    for row, large in zip(half.rows, alone.rows, strict=True):
        is_unsure = row["small_label_prob"] < threshold
        assert row["large_label"] == (large["label"] if is_unsure else row["small_label"])
        assert row["large_label_prob"] == pytest.approx(
            large["label_prob"] if is_unsure else row["small_label_prob"], abs=1e-4
        )
    assert (half["error"], half.loads) == ([None] * 8, [str(tiny("qwen3"))])
    assert "leaves 4 of 8 rows" in half.said

    every = run_inline(cascade(tiny, 2), ROWS, tmp_path)
    assert half.report["prompt_tokens"] + every.report["prompt_tokens"] == alone.report["prompt_tokens"]
    again = run_inline(cascade(tiny, threshold), ROWS, tmp_path)
    assert (again.rows, again.loads) == (half.rows, [])


def test_other_rows_are_empty_no_failure_and_left_out_of_metrics_and_of_later_tasks(tiny):
    tasks = {
        "first": LABEL | {"where": {"size": ">= 5"}},
        "second": {"prompt": "{first_label}", "max_new_tokens": 2},
    }
    metrics = {"reference": "gold", "prediction": "first_label", "use": ["accuracy", "bleu"]}
    ran = run_inline({"model": tiny("llama"), "tasks": tasks, "metrics": metrics}, ROWS)
    for name in ("first_label", "second_result", "first_label_bleu"):
        assert [cell is None for cell in ran[name]] == [True] * 5 + [False] * 3
    assert ran["error"] == [None] * 8
    assert (ran.report["rows_failed"], ran.report["rows_left_out"]) == (0, 5)
    assert ran.report["agreement"]["first_label"]["count"] == 3


def test_a_row_whose_tested_answer_has_failed_fails_and_takes_nothing(tiny):
    ran = run_inline(cascade(tiny, 2), [{"text": "far too long " * 5000}, {"text": "short"}])
    assert [label is None for label in ran["large_label"]] == [True, False]
    assert ran.report["rows_failed"] == 1


def test_a_jobs_tests_and_a_tasks_both_hold_and_equal_rows_keep_their_own_samples(tiny):
    rows = [{"text": "the same", "size": size} for size in range(6)]
    job = {"model": tiny("llama"), "prompt": "{text}", "temperature": 1.5, "seed": 1, "max_new_tokens": 4}
    whole = run_inline(job, rows)["result"]
    some = run_inline(job | {"where": {"size": "> 1"}, "tasks": {"t": {"where": {"text": "The Same"}}}}, rows)
    assert len(set(whole)) == 6
    assert some["t_result"] == [None, None, *whole[2:]]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"where": {"small_label_porb": "< 1"}}, "Did you mean `small_label_prob`"),
        ({"where": {"small_label_prob": "=< 1"}}, "is no comparison"),
        ({"where": {"small_label_prob": "< high"}}, "needs a number"),
        ({"where": {"small_label_prob": "below 0.8"}}, "it holds numbers"),
        ({"where": {"small_label_prob": None}}, "Write a value"),
        ({"where": {"small_label": ["!= yes", "!= no"]}}, "cannot be one"),
        ({"where": {"small_label": "< 1"}}, "holds no numbers"),
        ({"where": {"small_label": "yess"}}, "Did you mean `yes`"),
        ({"where": {"gold": "< 1"}}, "row 1 of `gold` is `yes`"),
        ({"where": {"large_label": "yes"}}, "must come earlier"),
        ({"where": {}}, "no `where`"),
        ({"otherwise": "large"}, "must name an earlier task"),
        ({"fields": {"verdict": ["yes", "no"]}}, "has no `verdict`"),
        ({"fields": {"label": "1..5"}}, "has no `label` of that type"),
    ],
)
def test_a_wrong_key_column_or_comparison_is_refused_before_any_load(keys, words, tiny, monkeypatch):
    monkeypatch.setattr("tests.support.inline.InlinePool", None)
    with pytest.raises(BadInput, match=words):
        run_inline(cascade(tiny, 0.8, **keys), ROWS)
