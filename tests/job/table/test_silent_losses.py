"""Files that lost, gained or garbled rows with no word."""

import gzip
import io
import json
import lzma
import tarfile

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuplan.api.options import Options
from gpuplan.api.tables import as_records, to_data
from gpuplan.errors import BadInput
from gpuplan.job.prompt.inputs import TaskInputs
from gpuplan.job.spec.job import read_job
from gpuplan.job.table import write_table
from gpuplan.job.table.cells import is_media
from gpuplan.job.table.formats import parquet
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.units import MIB
from tests.job.table.reading import read, save


def test_every_stream_of_an_xz_file_is_read_or_it_is_refused(tmp_path):
    first, second = lzma.compress(b"text\na\nb\n"), lzma.compress(b"c\nd\n")
    assert read(save(tmp_path / "t.csv.xz", first + bytes(8) + second + bytes(4))).texts == ["a", "b", "c", "d"]
    for damaged in (b"X" + second[1:], second[:-9]):
        with pytest.raises(BadInput, match="damaged or unfinished xz"):
            read(save(tmp_path / "t.csv.xz", first + damaged))


def test_a_file_that_unpacks_without_end_and_a_tar_archive_are_named(tmp_path):
    with pytest.raises(BadInput, match="1,000 times its size"):
        read(save(tmp_path / "t.csv.zst", pa.compress(b"a" * 16 * MIB, "zstd", asbytes=True) * 128))
    with tarfile.open(tmp_path / "t.tar.gz", "w:gz") as archive:
        archive.add(save(tmp_path / "t.csv", "text\na\n"))
    with pytest.raises(BadInput, match="is a tar archive"):
        read(tmp_path / "t.tar.gz")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("b.jsonl", None, r"b.jsonl is a link to gone"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0), r"a.jsonl and \S*a.jsonl.gz are one file"),
        ("metadata.json", b'{"rows": 1}', r"metadata.json has none of the job's columns, which \S*a.jsonl has"),
    ],
)
def test_a_file_that_would_drop_or_add_rows_among_shards_is_named(name, content, words, tmp_path):
    save(tmp_path / "a.jsonl", '{"text": "a"}')
    (tmp_path / name).symlink_to("gone") if content is None else save(tmp_path / name, content)
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(BadInput, match=words):
            read(source)


@pytest.mark.parametrize(("extension", "content"), [("jsonl", '{"text": "a"}'), ("csv", "text\na\n")])
def test_an_empty_shard_is_passed_over(extension, content, tmp_path):
    for number, text in enumerate(["", content, "\n"]):
        save(tmp_path / f"{number}.{extension}", text)
    assert read(tmp_path).texts == ["a"]


def test_raw_quotes_that_could_merge_rows_are_refused_until_a_flag_says(tmp_path):
    path = save(tmp_path / "t.tsv", 'text\tlabel\n"Stop\t1\nGo\t2\nshe said"\t3\n')
    with pytest.raises(BadInput, match=r"lines 2 to 4.*--quoting none or --quoting minimal"):
        read(path)
    assert [len(read(path, quoting=quoting).rows) for quoting in ("none", "minimal")] == [3, 1]


@pytest.mark.parametrize(("name", "table"), [("t.csv", "id,text\n1,a\n"), ("t.csv", "text\na\n"), ("t.txt", "a\n")])
def test_a_markdown_fence_is_no_row(name, table, tmp_path):
    assert read(save(tmp_path / name, f"```csv\n{table}```\n\n")).texts == ["a"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Ból głowy", "cp1250"), ("Головная боль", "cp1251"), ("頭が痛いです", "shift_jis"), ("Fièvre élevée", "cp1252")],
)
def test_a_short_legacy_text_is_read_as_it_was_typed_even_on_the_last_line(text, encoding, tmp_path):
    path = save(tmp_path / "t.csv", ("text\n" + "plain words\n" * 30_000 + f"{text}\n").encode(encoding))
    assert read(path).texts[-1] == text


def test_a_nested_cell_reads_the_same_from_every_container(tmp_path):
    rows = [{"cell": {"a": [{"x": "1"}, {"y": "é"}]}}, {"cell": {"b": True, "sampling_rate": "8k"}}]
    save(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows)))
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "t.parquet")
    job = read_job({"model": "m", "prompt": "{cell} {cell.a.1}"})

    def cells_from(data, job=job):
        store = RowStore(job, to_data(job, as_records(job, data), Options.of({})))
        return [TaskInputs(job, store.columns, [], tmp_path).of(row).cells for row in store.rows()]

    expected = cells_from(tmp_path / "t.jsonl")
    assert expected[0] == {"cell": '{"a": [{"x": "1"}, {"y": "é"}]}', "cell.a.1": '{"y": "é"}'}
    for data in (tmp_path / "t.parquet", table, pd.read_parquet(tmp_path / "t.parquet"), pl.from_arrow(table)):
        assert cells_from(data) == expected
    assert not is_media(rows[1]["cell"])

    maps = pa.table({"cell": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64()))})
    pq.write_table(maps, tmp_path / "maps.parquet")
    for data in (tmp_path / "maps.parquet", maps, maps.to_pandas()):
        assert cells_from(data, read_job({"model": "m", "prompt": "{cell}"})) == [{"cell": '{"k": 1}'}]
    whole = read(tmp_path / "maps.parquet", ["cell"])
    write_table(tmp_path / "out.parquet", whole.columns, whole.rows, whole.style, {})
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == maps.to_pylist()


def test_an_image_column_is_carried_a_few_mib_at_a_time(tmp_path):
    images = [{"bytes": bytes([number]) * MIB, "path": None} for number in range(48)]
    pq.write_table(pa.table({"image": images}), file := io.BytesIO())
    assert max(batch.nbytes for batch in parquet._batches(pq.ParquetFile(file))) < 17 * MIB
    whole = read(save(tmp_path / "t.parquet", file.getvalue()), ["image"])
    write_table(tmp_path / "out.parquet", whole.columns, whole.rows, whole.style, {})
    assert pq.ParquetFile(tmp_path / "out.parquet").num_row_groups == 3
    assert pq.read_table(tmp_path / "out.parquet")["image"].to_pylist() == images


def test_a_wide_parquet_file_reads_whole(tmp_path):
    pq.write_table(pa.table({f"c{n}": [n] for n in range(4000)} | {"text": ["a"]}), tmp_path / "wide.parquet")
    assert [tuple(row) for row in read(tmp_path / "wide.parquet").rows] == [(*range(4000), "a")]
