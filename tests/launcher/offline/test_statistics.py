"""Intervals, groups and paired differences."""

import random

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from benchmarks.coverage import CASES, coverage
from gpuplan.errors import BadInput
from gpuplan.job.metrics.agreement import Codes, LabelRows
from gpuplan.tui.plain.summary import summary_text
from tests.support.inline import run_inline

MEASURES = ["accuracy", "f1", "kappa", "pearson", "spearman"]


@pytest.mark.parametrize("seed", range(5))
def test_each_measure_is_scikit_learns_or_scipys(seed):
    rng, codes = random.Random(seed), Codes()
    gold = [rng.randint(1, 5) for _ in range(40)]
    guess = [rng.choice([one, one, rng.randint(2, 7), None]) for one in gold]
    columns = [np.array([codes.of(cell) for cell in column]) for column in (gold, guess)]
    found = LabelRows(columns, codes.numbers()).measure(MEASURES)
    answered = list(zip(*(pair for pair in zip(gold, guess, strict=True) if pair[1]), strict=True))
    guess = [one or 0 for one in guess]
    expected = [
        metrics.accuracy_score(gold, guess),
        metrics.f1_score(gold, guess, labels=sorted({*gold, *guess} - {0}), average="macro"),
        metrics.cohen_kappa_score(gold, guess),
        stats.pearsonr(*answered).statistic,
        stats.spearmanr(*answered).statistic,
    ]
    assert [found[name] for name in MEASURES] == pytest.approx(expected)
    assert all(low < found[name] < high for name, (low, high) in found["intervals"].items())


@pytest.mark.parametrize("case", ["a share", "a mean of many rows", "a difference in accuracy"])
def test_an_interval_covers_the_truth(case):
    assert 0.93 <= coverage(CASES[case], 600) <= 0.97


def test_groups_and_differences_are_those_of_their_own_rows():
    rows = [
        {
            "gold": "a b",
            "old": "a b" if index % 2 else "a c",
            "new": "a b" if index % 5 else "",
            "ward": [10, 9, None][index % 3],
        }
        for index in range(60)
    ]
    metric = {"reference": "gold", "prediction": ["old", "new"], "use": ["accuracy", "rouge"]}
    report = run_inline({"metrics": metric | {"by": "ward"}}, rows).report
    nine = run_inline({"metrics": metric}, rows[1::3]).report
    groups = report["agreement"]["new"]["by"]["ward"]
    assert list(groups) == ["9", "10", "(empty)"]
    assert groups["9"] == nine["agreement"]["new"]
    of_group = report["scores"]["old_rouge1"]["by"]["ward"]["9"]
    assert of_group["intervals"] == nine["scores"]["old_rouge1"]["intervals"]
    assert (of_group["count"], of_group["mean"]) == (20, pytest.approx(0.75))

    differences = {one["measure"]: one for one in report["differences"]}
    assert {name: one["difference"] for name, one in differences.items()} == pytest.approx(
        {"rouge1": -0.05, "rouge2": -0.3, "rougeL": -0.05, "accuracy": -0.3}
    )
    assert differences["accuracy"]["low"] < -0.3 < differences["accuracy"]["high"] < 0
    said = summary_text(report)
    assert "new agrees: accuracy 0.800 [0.682, 0.882]  n 60" in said  # Wilson's, for 48 of 60
    assert "old less new: accuracy -0.300 [" in said


@pytest.mark.parametrize("rows", [[(1, 1)], [(1, 1)] * 3, [(1, None), (2, None)], [(None, 1)]])
def test_one_row_or_one_value_gives_no_nan(rows):
    metric = {"reference": "a", "prediction": ["b", "c"], "use": [*MEASURES, "bleu"], "by": "a"}
    report = run_inline({"metrics": metric}, [{"a": a, "b": b, "c": b} for a, b in rows]).report
    assert "nan" not in str(report["scores"] | report["agreement"] | {"": report["differences"]}) + summary_text(report)
    assert report["agreement"]["b"]["intervals"]["pearson"] is None


@pytest.mark.parametrize(("by", "words"), [("id", "more than 100 groups"), ("idd", "Did you mean `id`")])
def test_a_wrong_grouping_is_refused(by, words):
    with pytest.raises(BadInput, match=words):
        metric = {"reference": "a", "prediction": "a", "use": "accuracy", "by": by}
        run_inline({"metrics": metric}, [{"id": index, "a": 1} for index in range(101)])
