import gc
import os
import resource
import tracemalloc
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from random import Random

import pytest

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.spec.job import read_job
from gpuplan.job.table import ReadOptions, check_output, default_output, open_table, write_table
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.privacy import EVERYONE
from tests.job.table.reading import read, save
from tests.support.commands import read_csv

EXTENSIONS = ["csv", "tsv", "jsonl", "parquet", "xlsx"]
BOM = b"\xef\xbb\xbf"


@contextmanager
def files_limited_to(n_bytes):
    """Makes real writes fail, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("data/a.b.csv", "a.b.out.csv"),
        ("a.TSV.gz", "a.out.tsv"),
        ("a.json", "a.out.jsonl"),
        ("a.xlsm", "a.out.xlsx"),
        ("a.txt", "a.out.csv"),
        ("-", "stdin.out.csv"),
    ],
)
def test_the_default_output_is_in_the_closest_format(source, output):
    assert default_output(source) == Path(output)


@pytest.mark.parametrize(
    ("name", "message"), [("a.docx", "must end in"), ("no/a.csv", "no folder"), (".", "is a folder")]
)
def test_a_bad_output_is_refused_before_any_work(name, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        check_output(tmp_path / name)


def test_checking_really_writes_and_leaves_nothing(tmp_path):
    check_output(tmp_path / "a.csv")
    with pytest.raises(BadInput, match="Cannot write"), files_limited_to(0):
        check_output(tmp_path / "a.csv")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "written"),
    [
        ("t.csv", "id,text\n1,é\n".encode(), "id,text\n1,é\n".encode()),
        ("t.csv", "id;text\r\n1;é\r\n".encode("cp1252"), BOM + "id;text\r\n1;é\r\n".encode()),
        ("t.csv", BOM + b"text\na, b\n", BOM + b'text\n"a, b"\n'),
        ("t.tsv", b"id\ttext\n1\ta\n", b"id,text\n1,a\n"),
    ],
)
def test_csv_comes_out_as_it_went_in_but_in_utf8(name, content, written, tmp_path):
    table = read(save(tmp_path / name, content))
    write_table(tmp_path / "out.csv", table.columns, table.rows, table.style, {})
    assert (tmp_path / "out.csv").read_bytes() == written


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("text", ["=1+1", "+1+1", "- item", "@x", "\t=1"])
def test_only_generated_text_in_csv_and_tsv_is_guarded(extension, text, tmp_path):
    path, guarded = tmp_path / f"t.{extension}", extension in ("csv", "tsv")
    notes = write_table(path, ["text", "result", "score"], [(text, text, -1)], None, {1: str, 2: int}, [1])
    assert read(path).rows == [(text, "'" + text, "-1") if guarded else (text, text, -1)]
    assert len(notes) == guarded


def test_json_lines_are_standard_json(tmp_path):
    row = (float("nan"), date(2024, 3, 4), "é\ud800")
    write_table(tmp_path / "t.jsonl", ["a", "b", "c"], [row], None, {})
    assert (tmp_path / "t.jsonl").read_bytes() == '{"a": null, "b": "2024-03-04", "c": "é\\ud800"}\n'.encode()


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_repeated_names_lose_no_cells(extension, tmp_path):
    (note,) = write_table(tmp_path / f"t.{extension}", ["a", "a"], [(1, 2)], None, {})
    table = read(tmp_path / f"t.{extension}")
    assert (table.columns, table.rows) == (("a", "a_2"), [(1, 2)])
    assert "`a_2`" in note


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("n_rows", [1, 300])
def test_a_failed_write_leaves_the_old_file(extension, n_rows, tmp_path):
    path = save(tmp_path / f"t.{extension}", "old")
    rows = [(Random(i).randbytes(600).hex(),) for i in range(n_rows)]
    write_table(tmp_path / f"warm.{extension}", ["text"], [], None, {})  # imports may write bytecode
    with pytest.raises(GpuplanError, match=r"Cannot write .* -o"), files_limited_to(1000):
        write_table(path, ["text"], rows, None, {})
    gc.collect(1)
    assert path.read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == [path.name, f"warm.{extension}"]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_an_interrupt_leaves_no_file(extension, tmp_path):
    def rows():
        yield ("a",)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_table(tmp_path / f"t.{extension}", ["text"], rows(), None, {})
    assert not os.listdir(tmp_path)


def test_replacing_keeps_the_link_and_the_mode(tmp_path):
    target, link = save(tmp_path / "target.csv", "old"), tmp_path / "link.csv"
    target.chmod(0o640)
    link.symlink_to(target)
    write_table(link, ["text"], [("a",)], None, {}, readers=EVERYONE)
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (
        True,
        "text\na\n",
        0o640,
    )


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_copying_a_table_holds_little_of_it(extension, tmp_path):
    source, copy = tmp_path / f"in.{extension}", tmp_path / f"out.{extension}"
    write_table(source, ["id", "text"], ((str(i), "a" * 2000) for i in range(4000)), None, {})
    tracemalloc.start()
    try:
        with open_table(str(source), ReadOptions(), ["text"]) as table:
            write_table(copy, table.columns, table.rows, table.style, {})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert copy.read_bytes() == source.read_bytes()
    assert peak_bytes < source.stat().st_size / 4


def test_numbers_and_a_jobs_own_choices_get_no_apostrophe(tmp_path):
    job = read_job({"model": "m", "prompt": "{text}", "fields": {"Sign": ["-", "+"], "Why": "text"}, "keep": "none"})
    outputs = Outputs(job, ["text"])
    rows = [("+", 0.5, why, None, None) for why in ("-1", "+1.5e3", "-1,000.5%", "-1+1", "- a")]
    write_table(tmp_path / "t.csv", outputs.names, rows, None, outputs.generated, outputs.free_text)
    written = read_csv(tmp_path / "t.csv")
    assert {row["Sign"] for row in written} == {"+"}
    assert [row["Why"] for row in written] == ["-1", "+1.5e3", "-1,000.5%", "'-1+1", "'- a"]
