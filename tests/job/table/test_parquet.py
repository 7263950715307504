import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuplan.job.table import write_table
from tests.job.table.reading import read


def test_types_and_values_come_back_unharmed(tmp_path):
    original = pa.table(
        {
            "text": pa.array(["007", None], pa.large_string()),
            "small": pa.array([1, None], pa.int8()),
            "huge": pa.array([2**64 - 1, 0], pa.uint64()),
            "single": pa.array([0.1, None], pa.float32()),
            "price": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
            "day": [date(2024, 3, 4), None],
            "moment": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
            "label": pa.array(["a", "b"]).dictionary_encode(),
            "nested": [{"tags": ["x"], "blob": b"\xff"}, None],
            "pairs": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "nothing": pa.nulls(2),
        }
    )
    pq.write_table(original, tmp_path / "in.parquet")
    table = read(tmp_path / "in.parquet")
    rows, style = pickle.loads(pickle.dumps((table.rows, table.style)))
    assert write_table(tmp_path / "out.parquet", table.columns, rows, style, {}) == []
    assert pq.read_table(tmp_path / "out.parquet").equals(pq.read_table(tmp_path / "in.parquet"))


@pytest.mark.parametrize("rows", [[], [(None, None, None)]])
def test_generated_columns_are_typed_even_when_empty(rows, tmp_path):
    write_table(tmp_path / "t.parquet", ["a", "b", "c"], rows, None, {0: str, 1: int, 2: float})
    assert pq.read_schema(tmp_path / "t.parquet").types == [pa.string(), pa.int64(), pa.float64()]


def test_the_last_row_can_widen_a_type(tmp_path):
    write_table(tmp_path / "t.parquet", ["a", "b"], [(1, None)] * 17_000 + [(1.5, [2])], None, {})
    assert read(tmp_path / "t.parquet").rows[-2:] == [(1.0, None), (1.5, [2])]


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        ([1, "a", None], ["1", "a", None]),
        ([1.5, True], ["1.5", "True"]),
        ([2**70], [str(2**70)]),
        ([{}], ["{}"]),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}']),
        (
            [date(2024, 3, 4), datetime(2024, 3, 4, 5, tzinfo=UTC)],
            ["2024-03-04", "2024-03-04 05:00:00+00:00"],
        ),
    ],
)
def test_cells_with_no_common_type_become_text_with_a_note(cells, texts, tmp_path):
    (note,) = write_table(tmp_path / "t.parquet", ["a"], [(cell,) for cell in cells], None, {})
    assert "`a`" in note
    assert pq.read_table(tmp_path / "t.parquet")["a"].to_pylist() == texts
