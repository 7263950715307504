import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuplan.errors import BadInput
from gpuplan.job.table import cell_text, write_table
from tests.job.table.reading import read, save

WRITABLE = ["csv", "tsv", "jsonl", "parquet", "xlsx"]

quick = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
AWKWARD = [*",;|\t\r\n\"' =\\{}[]:#\x00\x1b\x85\ufeff1é", "_x000D_", "text", "sep="]
texts = st.text(max_size=8) | st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def tables(draw, cells):
    others = draw(st.lists(texts.filter(lambda name: name != "text"), max_size=3, unique=True))
    columns = ("text", *others)
    rows = st.tuples(*[cells] * len(columns)).filter(lambda row: any(cell_text(c).strip() for c in row))
    return columns, draw(st.lists(rows, min_size=1, max_size=4))


def written_and_read(path, columns, rows):
    write_table(path, columns, rows, None, {})
    # One column `text` that starts with the cell `id;text` is also a title above a header.
    return read(path, header_row=1 if len(columns) == 1 else None)


def is_read_or_refused(path):
    try:
        table = read(path)
    except BadInput as error:
        return path.name in str(error)
    return all(len(row) == len(table.columns) for row in table.rows)


@pytest.mark.parametrize("extension", WRITABLE)
@quick
@given(table=tables(texts))
def test_any_text_table_round_trips(extension, tmp_path, table):
    columns, rows = table
    back = written_and_read(tmp_path / f"t.{extension}", columns, rows)
    lines = [tuple(map(cell_text, row)) for row in [back.columns, *back.rows]]
    # A sheet has no trace of a last column that is all empty.
    padding = ("",) * (len(columns) - len(back.columns)) if extension == "xlsx" else ()
    assert [line + padding for line in lines] == [columns, *rows]


@quick
@given(table=tables(json_values))
def test_json_lines_keep_every_type(tmp_path, table):
    assert repr(written_and_read(tmp_path / "t.jsonl", *table).rows) == repr(table[1])


@pytest.mark.parametrize("extension", ["parquet", "xlsx"])
@quick
@given(table=tables(json_values))
def test_a_typed_cell_comes_back_as_itself_or_as_its_text(extension, tmp_path, table):
    back = written_and_read(tmp_path / f"t.{extension}", *table)
    for row, row_back in zip(table[1], back.rows, strict=True):
        for cell, cell_back in zip(row, row_back, strict=False):
            assert cell_back == cell or cell_text(cell_back) == cell_text(cell)


@pytest.mark.parametrize("extension", [*WRITABLE, "json", "txt", "csv.gz", "dat"])
@quick
@given(
    start=st.sampled_from([b"", b"", b"text,a\n", b'{"text":', b"\xff\xfe", b"\x1f\x8b", b"PK\x03\x04"]),
    rest=st.binary(max_size=80) | st.lists(texts, max_size=8).map(lambda parts: "".join(parts).encode()),
)
def test_any_bytes_are_read_or_refused(extension, tmp_path, start, rest):
    assert is_read_or_refused(save(tmp_path / f"t.{extension}", start + rest))


@pytest.mark.parametrize("extension", WRITABLE)
@quick
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_file_is_read_or_refused(extension, tmp_path, random):
    path = tmp_path / f"t.{extension}"
    write_table(path, ["id", "text"], [(1, "é"), (2, "b\nc")], None, {})
    content = bytearray(path.read_bytes())
    content[random.randrange(len(content))] = random.randrange(256)
    assert is_read_or_refused(save(path, bytes(content)))
