"""PDFs, and folders of images and sound."""

import io

import pytest
from PIL import Image

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.prompt.images import ImageSource
from gpuplan.job.table import ReadOptions, TableFiles, open_files
from gpuplan.job.table.formats import pdf
from tests.support.inline import run_inline


def document(*texts, box="200 100", rotate=0, matrix="1 0 0 1 10 80", trailer=""):
    """A PDF with a page for each text. PDFium finds its objects without an index."""
    kids = " ".join(f"{3 + 2 * page} 0 R" for page in range(len(texts)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(texts)}>>"]
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"
    for page, text in enumerate(texts):
        content = f"BT /F 12 Tf 14 TL {matrix} Tm " + " ".join(f"({line}) '" for line in text.splitlines()) + " ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {box}]/Rotate {rotate}"
            f"/Resources{font}/Contents {4 + 2 * page} 0 R>>",
            f"<</Length {len(content)}>>stream\n{content}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{one}\nendobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Size 99/Root 1 0 R{trailer}>>\nstartxref\n0\n%%EOF".encode("cp1252")


LOCKED = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"


def read(source):
    with open_files(TableFiles.find(str(source)), ReadOptions(), ["text"]) as table:
        return table.columns, list(table.rows), table.warnings


def test_each_page_is_a_row_and_its_image_is_drawn_upright_when_it_is_wanted(tmp_path):
    (tmp_path / "a b.PDF").write_bytes(document("Café one\nwell-\nknown", "", rotate=90))
    columns, rows, warnings = read(tmp_path / "a b.PDF")
    assert columns == ("file", "page", "text", "image")
    assert [row[:2] for row in rows] == [("a b.PDF", 1), ("a b.PDF", 2)]
    assert (rows[0][2].replace("-\n", "-").split(), rows[1][2]) == (["Café", "one", "well-known"], "")
    assert "No text was found on 1 page" in warnings[0]
    first, second = (ImageSource(row[3], (tmp_path,)) for row in rows)
    written, blank = (Image.open(io.BytesIO(source.read())).convert("L") for source in (first, second))
    assert (written.size, written.getextrema()[0] < 100, blank.getextrema()) == ((200, 400), True, (255, 255))
    assert first.identity() != second.identity()
    with pytest.raises(BadPrompt, match="no page 3"):
        ImageSource("a b.PDF#page=3", (tmp_path,)).read()


def test_a_huge_page_is_drawn_within_the_limit(tmp_path):
    (tmp_path / "a.pdf").write_bytes(document("x", box="14000 14000"))
    width, height = Image.open(io.BytesIO(pdf.page_image(tmp_path / "a.pdf", 1))).size
    assert width * height == pytest.approx(pdf.MAX_PAGE_PIXELS, rel=0.01)


def test_a_damaged_encrypted_or_oversized_file_fails_its_own_row(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pdf, "MAX_PAGES", 2)
    files = [document("Fine"), b"", document("Cut")[:40], document("Secret", trailer=LOCKED), document(*"abc")]
    for number, content in enumerate(files):
        (tmp_path / f"{number}.pdf").write_bytes(content)
    ran = run_inline({"model": tiny("llama"), "prompt": "{text}", "max_new_tokens": 1}, tmp_path)
    causes = [error and error.partition(":")[0].partition(",")[0] for error in ran["error"]]
    assert causes == [None, *["the PDF is damaged"] * 2, "the PDF is encrypted", "the PDF has over 2 pages"]
    assert (ran.report["rows_failed"], ran["page"]) == (4, [1, None, None, None, None])


def test_a_folder_of_images_or_of_sound_has_a_row_for_each_file_unless_it_has_a_table(tmp_path):
    for name in ("b/10.JPG", "b/2.png", "b/._2.png", "a.webp", "Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert read(tmp_path)[:2] == (("file", "image"), [(name, name) for name in ("a.webp", "b/2.png", "b/10.JPG")])
    (tmp_path / "c.flac").touch()
    assert read(tmp_path / "*.flac")[:2] == read(tmp_path / "c.flac")[:2] == (("file", "audio"), [("c.flac", "c.flac")])
    with pytest.raises(BadInput, match="several kinds"):
        read(tmp_path)
    with pytest.raises(BadInput, match="no file"):
        read(tmp_path / "d.flac")
    (tmp_path / "labels.csv").write_text("text\nhello\n")
    assert read(tmp_path)[1] == [("hello",)]


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("turn", ["1 0 0 1", "0 1 -1 0", "-1 0 0 -1", "0 -1 1 0"])
def test_lines_keep_their_order_however_the_page_and_its_text_are_turned(turn, rotate, tmp_path):
    lines = "first line\nsecond line\nthird line"
    (tmp_path / "a.pdf").write_bytes(document(lines, box="400 400", rotate=rotate, matrix=f"{turn} 200 200"))
    assert read(tmp_path / "a.pdf")[1][0][2] == lines
