"""The tables that `gpuplan.run` takes, to rows and back."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpuplan.api.options import Options
from gpuplan.api.tables import as_records, to_data, with_answers
from gpuplan.errors import BadInput
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.ipc.events import Finished
from gpuplan.launcher.offline.storage.row_store import RowStore

JOB = read_job({"model": "m", "prompt": "{text}"})
COLUMNS = {"id": [1, 2, 3], "text": ["a", "b", "c"]}
PNG = b"\x89PNG\r\n\x1a\n"


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, datasets.Dataset.from_dict])
def test_a_table_gives_its_rows_and_comes_back_as_its_own_kind(make):
    records = as_records(JOB, make(COLUMNS))
    assert to_data(JOB, records, Options()).source.rows == [(1, "a"), (2, "b"), (3, "c")]
    rows = [(1, "a", "x", None), (3, "c", "y", "e")]
    finished = Finished({}, ("id", "text"), ("result", "error"), rows, chosen=[0, 2])
    answered = with_answers(JOB, records, finished)
    assert type(answered) is type(make(COLUMNS))
    assert [row[:3] for row in to_data(JOB, as_records(JOB, answered), Options()).source.rows] == [
        (1, "a", "x"),
        (3, "c", "y"),
    ]


@pytest.mark.parametrize(
    "data", [pl.LazyFrame(COLUMNS), np.zeros((2, 2)), COLUMNS, b"ab", datasets.DatasetDict(), [pd.Series(["a"])], 7]
)
def test_what_is_not_rows_is_refused(data):
    with pytest.raises(BadInput):
        as_records(JOB, data)


@pytest.mark.parametrize(
    "image", [PNG, {"bytes": PNG, "path": None}, {"bytes": None, "path": "a.png"}, np.zeros((2, 2, 3))]
)
def test_an_image_is_never_put_into_a_prompt_as_text(image):
    RowStore(JOB, to_data(JOB, [{"text": "a", "picture": image}], Options()))
    with pytest.raises(BadInput, match="row 1 of `text` holds an image"):
        RowStore(JOB, to_data(JOB, [{"text": image}], Options()))
