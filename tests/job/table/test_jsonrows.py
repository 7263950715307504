import json

import pytest

from gpuplan.errors import BadInput
from tests.job.table.reading import read, save

RECORDS = [{"id": 1, "text": "é"}, {"id": 2, "text": None}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", LINES),
        ("t.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("t.jsonl", LINES.encode("utf-16")),
        ("t.jsonl", json.dumps(RECORDS)),
        ("t.json", LINES),
        ("t.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),  # as jq prints them
        ("t.json", "[" + LINES.replace("\n", ",\n") + "]"),
        ("t.json", json.dumps(RECORDS, indent=2)),
        ("t.json", json.dumps({"version": 1, "data": RECORDS})),
        ("t.json", json.dumps({"id": [1, 2], "text": ["é", None]})),
        ("t.json", json.dumps({"id": {"0": 1, "1": 2}, "text": {"0": "é", "1": None}})),
    ],
)
def test_every_shape_gives_the_same_rows(name, content, tmp_path):
    table = read(save(tmp_path / name, content))
    assert (table.columns, table.rows) == (("id", "text"), [(1, "é"), (2, None)])


def test_a_list_of_strings_is_one_column(tmp_path):
    assert read(save(tmp_path / "t.json", '["a", "b"]')).texts == ["a", "b"]


def test_a_key_that_first_comes_late_is_a_column(tmp_path):
    table = read(save(tmp_path / "t.jsonl", '{"text": "a"}\n' * 6000 + '{"late": [1], "text": "b"}'))
    assert (table.columns, table.rows[0], table.rows[-1]) == (("text", "late"), ("a", None), ("b", [1]))


def test_values_may_straddle_the_read_buffer(tmp_path):
    records = [{"text": "😀" * (i % 97), "n": -1.5e-7, "ok": False} for i in range(2000)]
    records.append({"text": "a" * 300_000, "n": None, "ok": True})
    table = read(save(tmp_path / "t.json", json.dumps(records)))
    assert table.rows == [tuple(record.values()) for record in records]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (LINES + '{"id": 3, "text": "cut', "line 3: it is not valid JSON"),
        (LINES + "{'id': 3}\n" + LINES, "line 3: it is not valid JSON"),
        (LINES + "7\n", "line 3: a row is not a JSON object"),
        (LINES + '{"text": 1, "text": 2}', "line 3: the key `text` is given twice"),
        ("[" + LINES, "before its list is closed"),
        ("[]\n[]", "text follows"),
        ('{"text": ' + "[" * 101 + "]" * 101 + "}", "deeper than 100"),
        ("[" * 20_000, "deeper than 100"),
    ],
    ids=lambda value: value[-30:],
)
def test_refuses_with_the_line_and_the_cause(content, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(save(tmp_path / "t.jsonl", content))
