"""Files that parse without error, and yet not as their owner means them."""

import openpyxl
import pytest
import xlsxwriter

from gpuplan.errors import BadInput
from gpuplan.job.table import ReadOptions, open_table

RAW_QUOTES = 'id\ttext\n1\t"Goodbye.\n2\tAt noon.\n3\tNever."\n4\tFine\n'


def read(path, content=None, **options):
    if content is not None:
        path.write_text(content)
    with open_table(str(path), ReadOptions(**options), ["text"]) as table:
        return [row[table.columns.index("text")] for row in table.rows], " ".join(table.warnings)


def test_quotes_that_swallow_rows_are_refused_and_can_be_plain_text(tmp_path):
    with pytest.raises(BadInput, match=r"lines 2 to 4.*--quoting none"):
        read(tmp_path / "t.tsv", RAW_QUOTES)
    assert read(tmp_path / "t.tsv", quoting="none") == (['"Goodbye.', "At noon.", 'Never."', "Fine"], "")
    assert read(tmp_path / "t.tsv", 'id\ttext\n1\t"two\nlines"\n') == (["two\nlines"], "")


@pytest.mark.parametrize("name", ["t.xls", "t.csv", "t"])
@pytest.mark.parametrize("start", ["<html><body>", "\ufeff\n<!DOCTYPE html>", '<?xml version="1.0"?>', ""])
def test_markup_is_no_table(name, start, tmp_path):
    with pytest.raises(BadInput, match="is HTML or XML"):
        read(tmp_path / name, f"{start}<table>\n<tr><td>text</td></tr>\n</table>")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("id,text\n1,a\n\ufeffid,text\n2,b\n", "ab"),
        ("id,text\n1,a\nid,text\n2,b\n", "ab"),
        ("text\na\ntext\n", ["a", "text"]),
    ],
)
def test_the_header_of_a_file_that_was_joined_on_is_no_prompt(content, texts, tmp_path):
    found, warning = read(tmp_path / "t.csv", content)
    assert (found, warning[:25]) == (list(texts), "Row 2 repeats the header.")


def test_formulas_with_no_saved_value_are_named(tmp_path):
    def saved(*rows):
        book = openpyxl.Workbook()
        for row in [("text", "sum"), *rows]:
            book.active.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    with pytest.raises(BadInput, match="no saved value, in A2, A4"):
        read(saved(["== Title =="], ["plain"], ["= History ="]))
    assert "empty: B2" in read(saved(["plain", "=1+1"]))[1]
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "text")
        sheet.write_formula("A2", '="a"', value="a")
    assert read(tmp_path / "t.xlsx") == (["a"], "")
