"""Real and public files, read in place from the folder beside the repository."""

import csv
import json
from pathlib import Path

import pytest

from gpuplan.errors import BadInput
from gpuplan.job.table import write_table
from tests.job.table.reading import read

SHARED = Path(__file__).resolve().parents[4] / "shared"
CASES, SPECTRUM, MTS = SHARED / "cases", SHARED / "data/csv-spectrum", SHARED / "data/mts-dialog"
CLEAN = ["Café au lait, twice a day", 'She said "no"; then\nshe left', "Dose {high} at 3,5 mg"]

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="../shared is not beside this checkout")


@pytest.mark.parametrize("path", sorted(SPECTRUM.glob("csvs/*.csv")), ids=lambda path: path.name)
def test_csv_spectrum_reads_as_its_json_says(path):
    table = read(path, wanted=())
    expected = json.loads((SPECTRUM / "json" / f"{path.stem}.json").read_bytes())
    assert [dict(zip(table.columns, row, strict=True)) for row in table.rows] == expected


@pytest.mark.parametrize("path", sorted(MTS.glob("*.csv")), ids=lambda path: path.name)
def test_mts_dialog_reads_whole(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        expected = [tuple(row) for row in csv.reader(file)]
    table = read(path, wanted=["dialogue"])
    assert [table.columns, *table.rows] == expected


@pytest.mark.parametrize(
    "name",
    [
        "clean.csv",
        "semicolon-cp1252.csv",
        "sep-line.csv",
        "unicode-text.txt",
        "title-rows.csv",
        "header-case.csv",
        "index-column.csv",
    ],
)
def test_every_way_of_saving_gives_the_same_prompts(name):
    assert read(CASES / name).texts == CLEAN


@pytest.mark.parametrize("encoding", ["cp1250", "gbk", "big5"])
def test_legacy_encodings_read_as_they_were_typed(encoding):
    path = CASES / f"{encoding}.csv"
    table = read(path)
    assert table.rows == read(path, encoding=encoding).rows
    assert "Read the text as" in table.notes


def test_one_column_keeps_its_commas():
    table = read(CASES / "one-column.csv")
    assert table.texts == ["Fever, cough and chills", "No allergies", "Aspirin, 81 mg, daily"]
    assert "one column" in table.notes


@pytest.mark.parametrize(("name", "n_rows"), [("clean.csv", 3), ("looks-typed.csv", 9), ("special-token.csv", 2)])
def test_cells_reach_the_output_as_written(name, n_rows, tmp_path):
    table = read(CASES / name)
    write_table(tmp_path / name, table.columns, table.rows, table.style, {})
    assert len(table.rows) == n_rows
    assert (tmp_path / name).read_bytes() == (CASES / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("extra-cell.csv", "line 3: the row has 4 cells"),
        ("unclosed-quote.csv", "line 3: a quote .* never closed"),
        ("raw-quotes.tsv", r"lines \d to \d.*--quoting none"),
        ("duplicate-header.csv", "`text` more than once"),
    ],
)
def test_broken_cases_name_their_cause(name, message):
    with pytest.raises(BadInput, match=message):
        _ = read(CASES / name).texts
