"""Files as people have them."""

import datetime
import gzip
import json
import tracemalloc
import zipfile
from decimal import Decimal

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from pipeline.data.config import DataSource
from pipeline.data.encodings import encoding_of
from pipeline.data.read import read_table
from pipeline.data.table import MAX_COLUMNS, MAX_DEPTH, MAX_ROW
from pipeline.data.workbook import cell_text
from tests.saved_files import HEADER, ROWS, save_every_way, write_workbook


def read(path, role="train", **options):
    source = DataSource(path=path if isinstance(path, list) else str(path), **options)
    return read_table(source, role, wanted=["question"]).by_place()


def answers(path, role="train", **options):
    return [row["answer"] for row in read(path, role, **options).values()]


def test_each_format_saved_each_way_gives_the_same_rows(tmp_path):
    for path in save_every_way(tmp_path):
        assert [{name: row[name] for name in HEADER} for row in read(path).values()] == ROWS, path.name


def test_what_is_skipped_or_guessed_is_said_and_rows_keep_their_lines(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(b'sep=;\nSums\nquestion;answer\n\n"caf\xe9\nx";1,5\nquestion;answer\n')
    assert list(read(tmp_path / "a.csv")) == ["a.csv line 5"]
    for message in (
        "line 2 is above the header",
        "line 5 is not UTF-8",
        "the header are skipped: 1, from a.csv line 7",
    ):
        assert message in caplog.text


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("question\na;b\nc;d\n", [{"question": "a;b"}, {"question": "c;d"}]),
        ("question;b\n1,2,3;4,5\n", [{"question": "1,2,3", "b": "4,5"}]),
        ("question, b\n 1,  2,,\n", [{"question": " 1", "b": " 2"}]),
        ('"question", "b"\n1, "2, 3"\n', [{"question": "1", "b": "2, 3"}]),
        ("Title\nx;y\n1;2\n", [{"x": "1", "y": "2"}]),
    ],
)
def test_the_header_decides_the_delimiter(tmp_path, text, rows):
    (tmp_path / "a.csv").write_text(text)
    assert list(read(tmp_path / "a.csv").values()) == rows


def test_an_encoding_can_be_named_and_an_option_that_does_not_apply_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,answer\nq,да\n".encode("cp1251"))
    assert answers(tmp_path / "a.csv", encoding="cp1251") == ["да"]
    with pytest.raises(InputError, match="Remove sheet"):
        read(tmp_path / "a.csv", sheet="x")
    with pytest.raises(InputError, match="Remove encoding"):
        read(ROWS, encoding="cp1251")


def test_rows_may_each_spell_a_name_their_own_way_and_two_columns_stay_two():
    assert answers([{"answer": "1"}, {"Answer": "2"}]) == ["1", "2"]
    assert list(read([{"answer": "1", "Answer": "2"}]).values()) == [{"answer": "1", "Answer": "2"}]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        ("007", "@", "007"),
        (1.1, "0.00", "1.10"),
        (0.1 + 0.2, "General", "0.3"),
        (4.0, "General", "4"),
        (1e20, "General", "100000000000000000000"),
        (-1234.5, "#,##0.00;[Red](#,##0.00)", "-1,234.50"),
        (0.125, "0.0%", "12.5%"),
        (12, '0"%"', "12%"),
        (5, '"$"#,##0.00_)', "$5.00"),
        (5, "0.0\\ [$€-407]", "5.0 €"),
        (1.5, "# ?/?", "1 1/2"),
        (1500, "0.00E+00", "1500"),
        (0.125, "0.00", "0.125"),
        (0.5, "0", "0.5"),
        (0.125, "0%", "12.5%"),
        (1234567, '0.0,,"M"', "1234567"),
        (0.125, "# ?/4", "0.125"),
        (0.5, "?/4", "2/4"),
        (1 / 3, "# ?/?", "1/3"),
        (0.33, "# ?/?", "0.33"),
        (5551234567, "000-000-0000", "555-123-4567"),
        (26 / 24, "[h]:mm", "26:00"),
        (datetime.timedelta(hours=26, seconds=10), "[h]:mm", "26:00:10"),
        (datetime.timedelta(minutes=90), "[mm]:ss", "90:00"),
        (datetime.time(0, 1, 30, 500000), "mm:ss.0", "01:30.5"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "mm-dd-yy", "2024-02-01"),
        (datetime.time(9, 30), "h:mm", "09:30"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(tmp_path, value, number_format, text):
    book = openpyxl.load_workbook(write_workbook(tmp_path / "a.xlsx", A=[["question", "answer"], ["q", value]]))
    book.active["B2"].number_format = book.active["C2"].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert answers(tmp_path / "a.xlsx") == [text]


@given(st.decimals(-(10**9), 10**9, places=3), st.sampled_from(["General", "0", "0.00", "#,##0.0##", "000.0000"]))
def test_no_format_changes_a_numbers_value(number, number_format):
    assert Decimal(cell_text(float(number), number_format).replace(",", "")) == number


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["=1+1"], "B2 holds a formula with no saved"), (["#DIV/0!"], "B2 holds the error"), ([1, 2], "has 3 cells")],
)
def test_a_cell_without_a_value_or_a_column_is_named(tmp_path, cells, message):
    with pytest.raises(InputError, match=rf"a\.xlsx \(A\) row 2.*{message}"):
        read(write_workbook(tmp_path / "a.xlsx", A=[["question", "answer"], ["q", *cells]]))


def test_a_sheet_is_chosen_by_its_name_or_not_at_all(tmp_path):
    one, two = ([["question", "answer"], ["q", answer]] for answer in (1, 2))
    path = write_workbook(tmp_path / "a.xlsx", Test=two, Train=one)
    assert (answers(path), answers(path, "eval"), answers(path, sheet="test")) == (["1"], ["2"], ["2"])
    with pytest.raises(InputError, match="Did you mean 'Train'"):
        read(path, sheet="Trains")
    with pytest.raises(InputError, match=r"several sheets.*'A', 'B'"):
        read(write_workbook(path, A=one, B=two))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", lambda: '{}\n{"a": "' + "x" * MAX_ROW + '"}', "line 2 is over the limit"),
        ("a.json", lambda: json.dumps([{}, {"a": ["x" * MAX_ROW]}]), "row 2 is over the limit"),
        ("a.csv", lambda: 'question\n"' + ("x" * 9999 + "\n") * (MAX_ROW // 9990), "line 2.*over the limit"),
        ("a.csv", lambda: "question" + "," * MAX_COLUMNS, "line 1 passes the limit"),
        ("a.jsonl", lambda: '{"a":' * (MAX_DEPTH + 1) + "1" + "}" * (MAX_DEPTH + 1), "line 1 is nested past"),
        ("a.jsonl", lambda: '{}\n{"a":' + "[" * 10**6, "line 2 is nested past"),
    ],
)
def test_a_row_past_a_limit_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text())
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_nesting_up_to_the_limit_is_read_and_a_row_that_holds_itself_is_not(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"b": [], "a":' + "[" * (MAX_DEPTH - 1) + "1" + "]" * (MAX_DEPTH - 1) + "}")
    assert len(read(tmp_path / "a.jsonl")) == 1
    row = {}
    row["a"] = row
    with pytest.raises(InputError, match="row 1 is nested past"):
        read([row])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('Inches?\t"\n2+2?\t4\nSix feet?\t72"\nLast?\t1\n', ['"', "4", '72"', "1"]),
        ('"To be" is from?\t"Hamlet"\nWho?\tme\n', ['"Hamlet"', "me"]),
        ('Which play?\t"Hamlet"\nWho?\tme\n', ['"Hamlet"', "me"]),
        ('Say it\t"a ""b"""\nWho?\tme\n', ['a "b"', "me"]),
        ('Two lines\t"a\nb"\n', ["a\nb"]),
        ('Code\t"if a:\n\tb()"\n', ["if a:\n\tb()"]),
    ],
)
def test_a_tsv_file_is_read_with_or_without_quoting_as_it_was_written(tmp_path, body, expected):
    (tmp_path / "a.tsv").write_text(f"question\tanswer\n{body}")
    assert answers(tmp_path / "a.tsv") == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сколько будет два плюс два?,четыре", "cp1251"),
        ("Is it?,да", "cp1251"),
        ("Ile wynosi pięć plus sześć?,jedenaście", "cp1250"),
        ("Kolik je čtyři plus pět?,devět", "cp1250"),
        ("Mennyi kettő meg kettő?,négy", "cp1250"),
        ("Πόσο κάνει δύο και δύο;,τέσσερα", "cp1253"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(("question,answer\n" + "What is 2 plus 2?,4\n" * 500 + text).encode(encoding))
    with pytest.raises(InputError, match=r"line 502 is not UTF-8.*set encoding"):
        read(tmp_path / "a.csv")
    assert answers(tmp_path / "a.csv", encoding=encoding)[-1] == text.partition(",")[2]


@pytest.mark.parametrize(
    "text",
    [
        "Où est la 2ème bibliothèque, sœur Cécile ?",
        "¿Cuántos años tiene el 1º niño?",
        "Não são três maçãs nem limões?",
        "„Fuß“: Größe in m², 3 × 4 ÷ 2 = ½ für 5 €",
        "Hvor mange æbler på øen?",
        "Perché è così?",
        "Janet’s café costs £5 – “how” much…",
        "90°",
    ],
)
def test_western_text_saved_by_windows_is_read(tmp_path, text):
    (tmp_path / "a.tsv").write_bytes(f"question\tanswer\nq\t{text}".encode("cp1252"))
    assert answers(tmp_path / "a.tsv") == [text]


@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    data = f"question\n{text}".encode(encoding)
    assert data.decode(encoding_of(data, "a.csv")) == f"question\n{text}"


def test_the_headers_of_joined_files_are_no_rows(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,answer\nq,1\n".encode("utf-8-sig") * 3)
    assert answers(tmp_path / "a.csv") == ["1"] * 3


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_json_is_read_as_pandas_writes_it(tmp_path, orient):
    pandas.DataFrame(ROWS).to_json(tmp_path / "a.json", orient=orient)
    assert answers(tmp_path / "a.json") == ["007", "1.10", "2"]


def test_a_packed_file_is_read_and_a_torn_one_is_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(packed := gzip.compress(b"question,answer\nq,007\n"))
    assert answers(tmp_path / "a.csv.gz") == ["007"]
    (tmp_path / "a.csv.gz").write_bytes(packed[:-9])
    with pytest.raises(InputError, match="cannot read"):
        read(tmp_path / "a.csv.gz")


def test_merged_cells_are_filled_and_hidden_rows_are_left_out(tmp_path, caplog):
    grid = [
        ["Sums"],
        ["question", "answer"],
        ["Easy"],
        ["a", 1],
        ["b"],
        ["c"],
        ["d", "#N/A"],
        ["tall", 2],
        [],
        ["e", 3],
    ]
    book = openpyxl.load_workbook(write_workbook(tmp_path / "a.xlsx", A=grid))
    for area in ("A1:B1", "A3:B3", "B4:B6", "A8:A9", "B8:B9"):
        book.active.merge_cells(area)
    book.active.row_dimensions[4].hidden = book.active.row_dimensions[7].hidden = True
    book.save(tmp_path / "a.xlsx")
    rows = [tuple(row.values()) for row in read(tmp_path / "a.xlsx").values()]
    assert rows == [("b", "1"), ("c", "1"), ("tall", "2"), ("e", "3")]
    assert "Hidden rows are left out: 2, from a.xlsx (A) row 4 on" in caplog.text


def test_a_styled_cell_far_to_the_right_makes_no_cells_before_it(tmp_path, monkeypatch):
    book = openpyxl.load_workbook(write_workbook(tmp_path / "a.xlsx", A=[["question", "answer"], ["q", "a"]]))
    for row in range(1, 20):
        book.active[f"XFD{row}"].number_format = "0.0"
    book.save(tmp_path / "a.xlsx")
    seen = []
    monkeypatch.setattr("pipeline.data.workbook.cell_text", lambda *cell: seen.append(cell) or cell_text(*cell))
    assert answers(tmp_path / "a.xlsx") == ["a"]
    assert len(seen) < 100


def test_a_huge_cell_is_refused_before_it_is_in_memory(tmp_path):
    with (
        zipfile.ZipFile(write_workbook(tmp_path / "small.xlsx", A=[["question"], ["MARK"]])) as small,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as large,
    ):
        for name in small.namelist():
            large.writestr(name, small.read(name).replace(b"MARK", b"x" * 2 * MAX_ROW))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            read(tmp_path / "a.xlsx")
        assert tracemalloc.get_traced_memory()[1] < MAX_ROW
    finally:
        tracemalloc.stop()
