"""Files as people have them."""

import datetime
import json
from decimal import Decimal

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from pipeline.data import read_rows
from pipeline.data.cells import shown
from pipeline.data.limits import MAX_COLUMNS, MAX_DEPTH, MAX_ROW
from pipeline.data_config import DataSource
from tests.saved_files import HEADER, ROWS, save_every_way, write_workbook


def read(path, role="train", **options):
    source = DataSource(path=path if isinstance(path, list) else str(path), **options)
    return read_rows(source, role, wanted=["question"])


def answers(path, role="train", **options):
    return [row["answer"] for row in read(path, role, **options).values()]


def test_each_format_saved_each_way_gives_the_same_rows(tmp_path):
    for path in save_every_way(tmp_path):
        assert [{name: row[name] for name in HEADER} for row in read(path).values()] == ROWS, path.name


def test_what_is_skipped_or_guessed_is_said_and_rows_keep_their_lines(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(b'sep=;\nSums\nquestion;answer\n\n"caf\xe9\nx";1,5\nquestion;answer\n')
    assert list(read(tmp_path / "a.csv")) == ["a.csv line 5", "a.csv line 7"]
    for message in ("line 2 is above the header", "line 5 is not UTF-8", "line 7 repeats the header"):
        assert message in caplog.text


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("question\na;b\nc;d\n", [{"question": "a;b"}, {"question": "c;d"}]),
        ("question;b\n1,2,3;4,5\n", [{"question": "1,2,3", "b": "4,5"}]),
        ("question, b\n 1,  2,,\n", [{"question": " 1", "b": " 2"}]),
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


@given(st.decimals(-(10**9), 10**9, places=3), st.sampled_from(["General", "0.000", "#,##0.0##", "00000.0000"]))
def test_a_format_with_room_for_a_number_keeps_its_value(number, number_format):
    assert Decimal(shown(float(number), number_format).replace(",", "")) == number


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
