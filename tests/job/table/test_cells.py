from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from gpuplan.errors import BadInput
from gpuplan.job.table import cell_text, find_column


@pytest.mark.parametrize("value", [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "s")])
def test_a_missing_value_adds_nothing_to_a_prompt(value):
    assert cell_text(value) == ""


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (" NaN ", " NaN "),
        ("a\ud800", "a\ufffd"),
        (0, "0"),
        (np.int64(7), "7"),
        (np.float32(0.1), "0.1"),
        (Decimal("1E+3"), "1000"),
        (datetime(2024, 3, 4), "2024-03-04"),
        (pd.Timestamp("2024-03-04 05:06"), "2024-03-04 05:06:00"),
        ({"a": ["é", None]}, '{"a": ["é", null]}'),
        (np.array([1, 2]), "[1, 2]"),
        ("é".encode(), "é"),
        (b"\xff", "/w=="),
    ],
)
def test_a_cell_reads_as_a_person_would_write_it(value, text):
    assert cell_text(value) == text


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        (["Text", "text"], "text"),
        (["", " TEXT\xa0"], "text"),
        (["a", "cafe\u0301"], "café"),
        (["a", "b", "a"], "b"),
    ],
)
def test_a_column_is_found_exactly_or_else_nearly(columns, name):
    assert find_column(columns, name) == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["id", "texts"], "Did you mean `texts`"),
        (["Text", "TEXT"], "columns 1 and 2"),
        ([""], "no named columns"),
    ],
)
def test_an_absent_or_repeated_column_is_named(columns, message):
    with pytest.raises(BadInput, match=message):
        find_column(columns, "text")
