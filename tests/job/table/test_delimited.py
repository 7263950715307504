import pytest

from gpuplan.errors import BadInput
from gpuplan.job.table import ReadOptions, open_table
from gpuplan.job.table.table import MAX_CELL_CHARS, MAX_COLUMNS
from tests.job.table.reading import read, save

ROWS = [("1", "Crème, brûlée"), ("2", 'a "b"\nc')]
BODY = '1,"Crème, brûlée"\n2,"a ""b""\nc"\n'
CSV = "id,text\n" + BODY


def separated(mark):
    return f'id{mark}text\n1{mark}Crème, brûlée\n2{mark}"a ""b""\nc"\n'


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CSV, ""),
        (CSV.rstrip(), ""),
        (CSV.encode("utf-8-sig"), ""),
        (CSV.encode("utf-16"), "UTF-16"),
        (CSV.encode("utf-16-le"), "UTF-16"),
        (CSV.encode("utf-16-be"), "UTF-16"),
        (CSV.encode("utf-32"), "UTF-32"),
        (CSV.encode("cp1252"), "Windows-1252"),
        (separated(";"), "semicolon"),
        (separated("\t"), "tab"),
        (separated("|"), "pipe"),
        ("sep=^\n" + separated("^"), "'^'"),
        ('id,text\r1,"Crème, brûlée"\r\n2,"a ""b""\nc"\r', ""),
        ("\n\nid,text\n \n,\n" + BODY + ",\n\n", ""),
        ("Report, March\n\n" + CSV, "line 3"),
        ("Text\n" + CSV, "line 2"),
        ("# one, two, three\n" + CSV, "line 2"),
        ('id, text\n1, "Crème, brûlée"\n2, "a ""b""\nc"\n', "Spaces"),
        ('id,text\n1,"Crème, brûlée"  \n2,"a ""b""\nc" \n', ""),
        ('id,text\n1,"Crème, brûlée",\n2,"a ""b""\nc",,\n', ""),
    ],
)
def test_reads_the_same_rows_and_says_what_it_detected(content, note, tmp_path):
    table = read(save(tmp_path / "t.csv", content))
    assert (table.columns, table.rows) == (("id", "text"), ROWS)
    assert note in table.notes if note else not table.notes


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (separated("\t"), {"delimiter": "tab"}),
        (separated("\t"), {"delimiter": "\\t"}),
        (separated("~"), {"delimiter": "~"}),
        (CSV.encode("mac_roman"), {"encoding": "mac_roman"}),
        (CSV.encode("utf-16"), {"encoding": "UTF-16"}),
        (CSV.encode("utf-8-sig"), {"encoding": "utf-8"}),
        ("a,text\n" + CSV, {"header_row": 2}),
    ],
)
def test_flags_overrule_detection(content, options, tmp_path):
    table = read(save(tmp_path / "t.csv", content), **options)
    assert (table.columns, table.rows, table.notes) == (("id", "text"), ROWS, "")


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.csv", 'text\na, b\n"c\nd"\n""\n\n"e","f"\n', ["a, b", "c\nd", "", '"e","f"']),
        ("t.csv", "id,text\n1,\n2\n", ["", ""]),
        ("t.csv", "id,text\n", []),
        ("t.csv", "id,note (a;b;c),text\n1,x;y;z,w\n", ["w"]),
        ("t.tsv", 'id\ttext\n1\t"Stop" she said\n2\t5" nail\n', ['"Stop" she said', '5" nail']),
        ("t.txt", 'Hello, you\r\n\r\n"Bye, now\n', ["Hello, you", '"Bye, now']),
        ("t.txt", "Read this, text, please\nThanks\n", ["Read this, text, please", "Thanks"]),
        ("t.txt", "text\na, b\n", ["a, b"]),
        ("t.txt", "one\n\ntext\ntwo\n", ["one", "text", "two"]),
        ("t.csv", "text\nfoo, text\nbar\n", ["foo, text", "bar"]),
        ("t.csv", "text\n0;TEXT\n", ["0;TEXT"]),
        ("t.csv", "text,\nTEXT;,;\n", ["TEXT;"]),
        ("t.txt", "id,text\n1,a\n", ["a"]),
    ],
)
def test_cells_are_taken_as_typed(name, content, texts, tmp_path):
    assert read(save(tmp_path / name, content)).texts == texts


@pytest.mark.parametrize(("name", "mark"), [("t.csv", ","), ("t.txt", "\t")])
def test_a_missing_column_leaves_the_real_header_in_place(name, mark, tmp_path):
    content = "id,body,kind\n1,Hello,text\n2,Bye,image\n".replace(",", mark)
    assert read(save(tmp_path / name, content)).columns == ("id", "body", "kind")


def test_a_short_row_is_padded_with_a_note(tmp_path):
    table = read(save(tmp_path / "t.csv", "id,text\n1,hello\nworld\n2,b\n"))
    assert table.rows[1] == ("world", "")
    assert "Line 3 has fewer cells" in table.notes


def test_one_accent_at_the_end_decides_the_encoding(tmp_path):
    content = b"id,text\n" + (b"1," + b"a" * 1000 + b"\n") * 600 + b"2,caf\xe9\n"
    assert read(save(tmp_path / "t.csv", content)).texts[-1] == "café"


@pytest.mark.parametrize("num_ascii_rows", [0, 600])
@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("Привет мир", "cp1251", "Windows-1251"),
        ("Od wczoraj boli mnie głowa i mam gorączkę", "cp1250", "Windows-1250"),
        ("こんにちは", "shift_jis", "CP932"),
        ("患者主诉头痛和发烧三天", "gbk", "GB18030"),
        ("患者主訴頭痛和發燒三天", "big5", "BIG5"),
        *[(text, "cp1252", "Windows-1252") for text in ("café", "£5", "5 µg", "déjà vu", "città", "José", "Zoë")],
    ],
)
def test_a_legacy_encoding_is_detected_and_announced(text, encoding, label, num_ascii_rows, tmp_path):
    content = "id,text\n" + f"1,{'a' * 1000}\n" * num_ascii_rows + f"2,{text}\n"
    table = read(save(tmp_path / "t.csv", content.encode(encoding)))
    assert table.texts[-1] == text
    assert label in table.notes and "--encoding" in table.notes


@pytest.mark.parametrize("text", ["<meta charset=koi8-r>", "\x1b$B$3$s\x1b(B", "\x1b[31mred\x1b[0m", "a\0b", "+AOk-"])
def test_valid_utf8_is_never_taken_for_another_encoding(text, tmp_path):
    table = read(save(tmp_path / "t.csv", f"id,text\n1,{text}\n"))
    assert (table.texts, table.notes) == ([text], "")


def test_reads_a_cell_of_two_megabytes(tmp_path):
    cell = "word, word\n" * 200_000
    assert read(save(tmp_path / "t.csv", f'id,text\n1,"{cell}"\n2,b\n')).texts == [cell, "b"]


def test_rows_before_a_broken_line_are_given_first(tmp_path):
    path = save(tmp_path / "t.csv", 'id,text\n1,"a\nb"\n2,c,d\n')
    with open_table(str(path), ReadOptions(), ["text"]) as table:
        assert next(table.rows) == ("1", "a\nb")
        with pytest.raises(BadInput, match=r"t\.csv, line 4: .* 3 cells.*--delimiter"):
            next(table.rows)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ('id,text\n1,"a\n2,"b"\n', {}, "line 2: a quote"),
        ("id,text\n1,é\n".encode() + b"2,\xff\n", {}, "line 3: .*UTF-8.*--encoding"),
        ("id,text\n1,Привет мир\n".encode("cp1251"), {"encoding": "utf-8"}, "line 2: .*--encoding"),
        (b"\xef\xbb\xbfid,text\n1,caf\xe9\n", {}, "line 2: .*UTF-8.*--encoding"),
        (CSV.encode("utf-16")[:-1], {}, "UTF-16"),
        (bytes(range(256)), {}, "does not look like text"),
        (CSV, {"encoding": "klingon"}, "not a known encoding"),
        (CSV, {"encoding": "base64"}, "not a known encoding"),
        (CSV, {"delimiter": "::"}, "one character"),
        (CSV, {"header_row": 0}, "--header-row must be"),
        (CSV, {"header_row": 9}, "no header on line 9"),
    ],
)
def test_refuses_with_the_cause_and_the_fix(content, options, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(save(tmp_path / "t.csv", content), **options)


def test_refuses_a_cell_past_the_limit(tmp_path):
    with pytest.raises(BadInput, match="line 2: a cell is longer than the limit"):
        read(save(tmp_path / "t.csv", "id,text\n1," + "a" * (MAX_CELL_CHARS + 1)))


def test_refuses_columns_past_the_limit(tmp_path):
    with pytest.raises(BadInput, match="more than 16,384 columns"):
        read(save(tmp_path / "t.csv", "text" + ",a" * MAX_COLUMNS))
