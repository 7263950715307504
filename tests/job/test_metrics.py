"""Scores beyond English, and of rows that lack a side."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from gpuplan.job.metrics.lexical import lexical_scorer
from tests.support.inline import run_inline

ENGLISH = st.lists(st.sampled_from(["running", "runs", "The", "dogs'", "x_2", "3.5", "is", "-", "\n"])).map(" ".join)


@pytest.mark.parametrize(
    "text", ["Пациент жалуется на высокую температуру", "病人发烧并且咳嗽。", "ผู้ป่วยมีไข้สูง", "मरीज़ को तेज़ बुखार है"]
)
def test_equal_texts_in_any_script_score_one(text):
    assert lexical_scorer("rouge")(text, text) == {"rouge1": 1, "rouge2": 1, "rougeL": 1}
    assert lexical_scorer("bleu")(text, text) == {"bleu": 1}


def test_letters_beyond_ascii_count():
    rouge = lexical_scorer("rouge")
    assert rouge("Größe", "Grüße")["rouge1"] == 0
    assert rouge("每天2片", "共有2人")["rouge1"] == 0.25


@given(ENGLISH, ENGLISH)
def test_ascii_scores_as_in_the_reference_library(reference, prediction):
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(reference, prediction)
    assert lexical_scorer("rouge")(reference, prediction) == {name: one.fmeasure for name, one in expected.items()}


def test_a_blank_prediction_is_wrong_and_a_row_with_no_reference_is_left_out():
    rows = [{"gold": gold, "guess": guess} for gold, guess in [("1", "1"), ("2", "2"), ("1", ""), ("2", ""), ("", "1")]]
    measures = ["rouge", "accuracy", "f1", "pearson"]
    ran = run_inline({"metrics": {"reference": "gold", "prediction": "guess", "use": measures}}, rows)
    assert ran["guess_rouge1"] == [1, 1, 0, 0, None]
    del ran.report["agreement"]["guess"]["intervals"]
    assert ran.report["agreement"]["guess"] == pytest.approx({"accuracy": 0.5, "f1": 2 / 3, "pearson": 1, "count": 4})
