import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import zipfile

import pyarrow as pa
import pytest

from gpuplan.errors import BadInput
from gpuplan.job.table import write_table
from tests.job.table.reading import read, save

EXTENSIONS = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


def table_bytes(tmp_path, extension):
    path = tmp_path / f"made.{extension}"
    write_table(path, ["id", "text"], [("1", "a"), ("2", "b")], None, {})
    return path.read_bytes()


def pipe_in(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_reads_through_compression(extension, packing, tmp_path):
    path = save(tmp_path / f"t.{extension}.{packing}".upper(), PACKERS[packing](table_bytes(tmp_path, extension)))
    assert read(path).texts == ["a", "b"]


@pytest.mark.parametrize("packing", PACKERS)
def test_joined_archives_are_read_whole_and_a_cut_one_is_refused(packing, tmp_path):
    first, second = (PACKERS[packing](part) for part in (b"id,text\n1,a\n", b"2,b\n"))
    assert read(save(tmp_path / f"t.csv.{packing}", first + second)).texts == ["a", "b"]
    with pytest.raises(BadInput, match="damaged or unfinished"):
        read(save(tmp_path / f"t.csv.{packing}", first[:-6]))


def test_a_zip_may_hold_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("data/t.tsv", "id\ttext\n1\ta,b\n")
        archive.writestr("__MACOSX/._t.tsv", "")
    assert read(tmp_path / "t.zip").texts == ["a,b"]
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("other.csv", "text\nc\n")
    with pytest.raises(BadInput, match="holds 2 files"):
        read(tmp_path / "t.zip")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_stdin_is_known_by_its_content(extension, tmp_path, monkeypatch):
    pipe_in(monkeypatch, table_bytes(tmp_path, extension))
    assert read("-").texts == ["a", "b"]


def test_stdin_may_be_a_prompt_a_line(monkeypatch):
    pipe_in(monkeypatch, b"Hello, you\nBye\n")
    assert read("-").texts == ["Hello, you", "Bye"]


def test_reads_a_pipe_given_by_path():
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "wb") as pipe:
            pipe.write(b"id,text\n1,a\n")
        assert read(f"/dev/fd/{read_end}").texts == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv.gz", gzip.compress(b"id,text\n1,a\n", mtime=0)[:-9], "unfinished gzip"),
        ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "old .xls"),
        ("t.xlsx", b"", "is empty"),
        ("t.xlsx", b"id,text\n", "not an xlsx"),
        ("t.xlsx", b"PK\x03\x04", "cannot be read as an xlsx"),
        ("t.parquet", b"PAR1", "cannot be read as Parquet"),
        ("t.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_says_what_an_unreadable_file_is(name, content, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(save(tmp_path / name, content))


def test_a_mistyped_path_is_offered_its_neighbour(tmp_path):
    save(tmp_path / "notes.csv", "text\n")
    with pytest.raises(BadInput, match=r"Did you mean `notes\.csv`"):
        read(tmp_path / "note.csv")


def test_importing_loads_no_heavy_library():
    code = "import sys, gpuplan.job.table; print({'pyarrow', 'openpyxl', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
