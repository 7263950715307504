"""Tables in several files, in folders, and in Arrow."""

from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from gpuplan.errors import BadInput
from gpuplan.job.table import default_output
from tests.job.table.reading import read, save


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save(folder / name, content)
    return folder


def test_shards_are_joined_by_column_name_in_their_numbers_order(tmp_path):
    files = {"part-10.csv": "id,text\n3,c\n", "part-2.csv": "Text;ID\r\nb;2\r\n", "part-1.csv": "id,text\n1,a\n"}
    beside = {"README.md": "#", "_SUCCESS": "", ".part-1.csv.crc": "x", "o.csv.gpuplan/watch.json": "{}", "a.png": "x"}
    folder_of(tmp_path, files | beside)
    for source in (tmp_path, f"{tmp_path}/part-*.csv", [tmp_path / f"part-{n}.csv" for n in (1, 2, 10)]):
        assert read(source).rows == [("1", "a"), ("2", "b"), ("3", "c")]
    assert "Passed over 1 file" in read(tmp_path).notes
    assert read([tmp_path / "part-2.csv", tmp_path / "part-1.csv"]).texts == ["b", "a"]


def test_a_file_whose_name_looks_like_a_glob_is_that_file(tmp_path):
    folder_of(tmp_path, {"a[1].csv": "text\nmeant\n", "a1.csv": "text\nother\n"})
    assert read(tmp_path / "a[1].csv").texts == ["meant"]


def test_a_json_shard_may_lack_a_key(tmp_path):
    folder_of(tmp_path, {"a.jsonl": '{"text": "a"}\n', "b.jsonl": '{"n": 1, "text": "b"}\n'})
    assert read(tmp_path).rows == [("a", None), ("b", 1)]


def test_each_text_file_is_a_row(tmp_path):
    folder_of(tmp_path, {"b/two.txt": "Café\r\n\r\nend\r\n".encode("utf-16"), "a.md": "\ufeffid,text\n", "c.txt": ""})
    table = read(tmp_path, ["note"])
    assert table.columns == ("file", "note")
    assert table.rows == [("a.md", "id,text"), ("b/two.txt", "Café\n\nend"), ("c.txt", "")]


def test_partitions_come_back_as_columns_and_a_type_that_differs_is_not_forced(tmp_path):
    table = pa.table({"text": ["a", "b", "c"], "lang": ["de", "en/us", None], "n": [1, 2, 3]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["lang"])
    pq.write_table(pa.table({"text": ["d"], "n": [0.5]}), tmp_path / "z.parquet")
    whole = read(tmp_path, ["text", "lang"])
    assert sorted(whole.rows) == [("a", 1, "de"), ("b", 2, "en/us"), ("c", 3, None), ("d", 0.5, None)]
    assert whole.style.arrow_types == {"text": pa.string()}


def test_a_saved_dataset_is_its_listed_shards_and_not_its_caches(tmp_path):
    dataset = datasets.Dataset.from_dict({"text": list("abcde"), "tags": [[1], [], [2], [3], None]})
    dataset.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "changed"})
    assert read(tmp_path / "one").rows == [tuple(row.values()) for row in dataset]
    datasets.DatasetDict(train=dataset, test=dataset.select([4])).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "two/test").texts == ["e"]
    with pytest.raises(BadInput, match=r"one of its splits: .*test, .*train"):
        read(tmp_path / "two")


def test_feather_is_read_and_a_cut_one_is_refused(tmp_path):
    pyarrow.feather.write_feather(pa.table({"text": ["a", "b"]}), path := tmp_path / "t.feather")
    assert read(path).texts == ["a", "b"]
    with pytest.raises(BadInput, match="cannot be read as Arrow"):
        read(save(path, path.read_bytes()[:-20]))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.csv": "id,text\n1,a\n", "b.csv": "2,b\n3,c\n"}, "different columns"),  # as `split` leaves them
        ({"a.csv": "text\na\n", "b.jsonl": "{}"}, "several kinds"),
        ({"a.txt": "a", "labels.csv": "text\na\n"}, "several kinds"),
        ({"a.exe": "x"}, "no tables, texts, PDFs"),
        ({"a.parquet": "", "_delta_log/0.json": "{}"}, "Delta table"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(files, words, tmp_path):
    with pytest.raises(BadInput, match=words):
        read(folder_of(tmp_path, files))


def test_a_glob_with_no_match_and_a_file_given_twice_are_refused(tmp_path):
    with pytest.raises(BadInput, match="No file matches"):
        read(tmp_path / "*.csv")
    with pytest.raises(BadInput, match="given twice"):
        read([save(tmp_path / "a.csv", "text\na\n"), tmp_path])


def test_the_default_output_keeps_its_name_once_it_lies_among_the_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, {"train-01.jsonl.zst": "", "train-02.jsonl.zst": "", "notes/a.txt": ""}))
    assert default_output(["notes"]) == Path("notes.out.csv")
    assert default_output(["*.jsonl*"]) == Path("train.out.jsonl")
    save(tmp_path / "train.out.jsonl", "")
    assert default_output(["train-01.jsonl.zst", "train-02.jsonl.zst", "train.out.jsonl"]) == Path("train.out.jsonl")
    assert default_output(["train.out.jsonl"]) == Path("train.out.out.jsonl")
