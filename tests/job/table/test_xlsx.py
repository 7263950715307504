from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pytest

from gpuplan.errors import BadInput
from gpuplan.job.table import write_table
from gpuplan.job.table.formats import xlsx_writer
from tests.job.table.reading import read


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.fixture
def report(tmp_path):
    data = [
        ["March"],
        [],
        ["id", "Text", 2024],
        [1, "007", datetime(2024, 3, 4)],
        [],
        [2.5, None, True, "aside"],
    ]
    return workbook(tmp_path / "t.xlsx", Cover=[["Ward", "report"]], Data=data)


def test_finds_the_sheet_and_the_header_and_keeps_types(report):
    table = read(report)
    assert table.columns == ("id", "Text", "2024", "")
    assert table.rows == [(1, "007", datetime(2024, 3, 4), None), (2.5, None, True, "aside")]
    assert "`Data`" in table.notes and "row 3" in table.notes


@pytest.mark.parametrize("sheet", ["cover", "1"])
def test_a_sheet_is_picked_by_name_or_number(report, sheet):
    assert read(report, sheet=sheet).columns == ("Ward", "report")


def test_the_header_row_can_be_given(report):
    assert read(report, header_row=4).columns[:2] == ("1", "007")


def test_a_mistyped_sheet_is_offered_the_nearest(report):
    with pytest.raises(BadInput, match="Did you mean `Data`"):
        read(report, sheet="Date")


def test_a_late_cell_past_the_header_names_its_row(tmp_path):
    with pytest.raises(BadInput, match="row 151: column 2 has a value"):
        read(workbook(tmp_path / "t.xlsx", Data=[["text"]] * 150 + [["a", "b"]]))


def test_text_is_never_a_formula_or_an_error(tmp_path):
    write_table(tmp_path / "t.xlsx", ["a", "b", "c"], [("=1+1", "#N/A", "@x")], None, {2: str})
    cells = openpyxl.load_workbook(tmp_path / "t.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells] == [("=1+1", "s"), ("#N/A", "s"), ("@x", "s")]


@pytest.mark.parametrize("text", ["{=1+1}", "https://example.com", "007", "<r><t>a</t></r>", " a\r\n", "_x0041_"])
def test_text_is_never_taken_for_markup_a_link_or_a_number(text, tmp_path):
    write_table(tmp_path / "t.xlsx", ["text"], [(text,)], None, {})
    assert read(tmp_path / "t.xlsx").rows == [(text,)]


def test_numbers_and_times_keep_their_types(tmp_path):
    row = (True, 7, 2.0, datetime(2024, 3, 4, 5, 6, 7, 8000), time(5, 6), timedelta(hours=30))
    write_table(tmp_path / "t.xlsx", list("abcdefgh"), [(*row, date(2024, 3, 4), Decimal("1.10"))], None, {})
    assert repr(read(tmp_path / "t.xlsx").rows) == repr([(*row, datetime(2024, 3, 4), 1.1)])


def test_what_excel_would_round_or_refuse_is_written_as_text(tmp_path):
    row = (12345678901234567, datetime(2024, 3, 4, tzinfo=UTC), [1], 0.1 + 0.2)
    write_table(tmp_path / "t.xlsx", ["a", "b", "c", "d"], [row], None, {})
    assert read(tmp_path / "t.xlsx").rows == [("12345678901234567", "2024-03-04 00:00:00+00:00", "[1]", 0.1 + 0.2)]


@pytest.mark.parametrize(("character", "n_kept"), [("a", 32_767), ("😀", 16_383), ("\x1b", 32_767)])
def test_a_cell_that_is_too_long_is_cut_to_what_excel_opens(character, n_kept, tmp_path):
    write_table(tmp_path / "t.xlsx", ["text"], [(character * 40_000,)], None, {})
    assert read(tmp_path / "t.xlsx").texts == [character * n_kept]


def test_a_full_sheet_runs_on_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_writer, "MAX_SHEET_ROWS", 3)
    (note,) = write_table(tmp_path / "t.xlsx", ["text"], [("a",), ("b",), ("c",)], None, {})
    assert "2 sheets" in note
    assert [read(tmp_path / "t.xlsx", sheet=sheet).texts for sheet in "12"] == [["a", "b"], ["c"]]
