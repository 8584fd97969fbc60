import csv
import json
import re
from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict, load_dataset
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from actors.errors import InputError
from pipeline.data.config import DataSource
from pipeline.data.read import read_table
from tests.projects import read_lines, write_lines

ROWS = [{"prompt": 'a, "b"\nc\u2028é', "answer": "007"}, {"prompt": "2020-01-01", "answer": "1.10"}]


def read(path, role="train", **options):
    source = DataSource(path=str(path) if isinstance(path, Path) else path, **options)
    return list(read_table(source, role).by_place().values())


def write_table(path, rows, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)


def test_every_source_gives_the_same_rows(tmp_path):
    write_lines(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1, ensure_ascii=False), encoding="utf-8")
    write_table(tmp_path / "a.CSV", ROWS, "utf-8-sig")
    write_table(tmp_path / "a.tsv", ROWS, "utf-16")
    dataset = Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in [*tmp_path.iterdir(), dataset, dataset.to_pandas(), ROWS]:
        assert read(source) == ROWS, source


def test_a_dataset_laid_out_as_on_the_hub_has_subsets_and_splits(tmp_path):
    for split, rows in {"train": ROWS[:1], "test": ROWS[1:]}.items():
        Dataset.from_list(rows).to_parquet(tmp_path / f"main/{split}.parquet")
    files = "[{split: train, path: main/train*}, {split: test, path: main/test*}]"
    card = f"configs:\n- config_name: main\n  data_files: {files}"
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n")
    assert read(tmp_path, subset="main") == ROWS[:1]
    assert read(tmp_path, "eval", subset="main") == read(tmp_path, subset="main", split="test") == ROWS[1:]
    with pytest.raises(InputError, match="Did you mean 'test'"):
        read(tmp_path, subset="main", split="tests")


def test_a_folder_of_text_files_is_read_as_each_file_is(tmp_path):
    rows = [{"prompt": "q", "answer": answer} for answer in ("NA", "None", "007")]
    write_table(tmp_path / "train.csv", rows)
    write_table(tmp_path / "test.csv", ROWS)
    load_dataset(str(tmp_path))  # which leaves its guesses in the cache
    assert (read(tmp_path), read(tmp_path, "eval"), read(tmp_path, split="train[1:]")) == (rows, ROWS, rows[1:])


def test_several_files_are_joined_and_each_row_keeps_its_place(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        write_lines(tmp_path / folder / "rows.jsonl", [{"prompt": folder, folder: 1}])
    write_table(tmp_path / "more.csv", [{"Prompt": "c"}])
    table = read_table(DataSource(path=[str(tmp_path / "*/rows.jsonl"), str(tmp_path / "more.csv")]), "train")
    assert {where: (row["prompt"], row["b"]) for where, row in table.by_place().items()} == {
        "rows.jsonl line 1": ("a", None),
        "(part 2) rows.jsonl line 1": ("b", 1),
        "more.csv line 2": ("c", None),
    }


@pytest.mark.parametrize("split", ["train[:5]", "train[-3:]", "train[10%:55%]", "train[-20%:]", "train[:2]+train[7:]"])
def test_a_slice_of_a_split_is_the_one_that_datasets_gives(tmp_path, split):
    dataset = Dataset.from_list([{"prompt": str(number)} for number in range(23)])
    dataset.to_parquet(tmp_path / "train.parquet")
    expected = load_dataset(str(tmp_path), split=split).to_list()
    for source in (tmp_path, tmp_path / "train.parquet", dataset, DatasetDict(train=dataset), dataset.to_list()):
        assert read(source, split=split) == expected


def test_a_revision_goes_to_the_hub_and_is_refused_elsewhere(tmp_path, monkeypatch):
    write_table(tmp_path / "v2.csv", [{"prompt": "q", "answer": "NA"}])

    def from_the_hub(load):
        return lambda name, subset, revision, **more: load("csv", data_files=str(tmp_path / f"{revision}.csv"), **more)

    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, from_the_hub(getattr(datasets, name)))
    assert read("someone/sums", revision="v2") == [{"prompt": "q", "answer": "NA"}]
    with pytest.raises(InputError, match="Remove revision"):
        read(tmp_path / "v2.csv", revision="v2")


def test_a_file_or_a_folder_in_an_object_store_is_read(tmp_path, monkeypatch):
    store = SubTreeFileSystem(str(tmp_path), LocalFileSystem())
    monkeypatch.setattr("actors.runtime.storage._file_system", lambda uri: (store, uri.rpartition("@")[2]))
    Dataset.from_list(ROWS).to_parquet(tmp_path / "bucket/sums/train.parquet")
    assert read("s3://key:secret@bucket/sums/train.parquet") == read("gs://a:b@bucket/sums") == ROWS
    with pytest.raises(InputError, match=r"s3://bucket/other\.csv does not exist"):
        read("s3://key:secret@bucket/other.csv")


def test_evaluation_never_falls_back_to_the_training_split():
    with pytest.raises(InputError, match=r"no split 'test'; set data\.eval\.split"):
        read(DatasetDict(train=Dataset.from_list(ROWS)), "eval")


def test_a_missing_value_is_none():
    assert read([{"a": 1}, {"b": "x"}]) == [{"a": 1, "b": None}, {"a": None, "b": "x"}]


@given(st.lists(st.fixed_dictionaries({"a": st.text().map("x{}".format), "b": st.text()}), min_size=1, max_size=4))
def test_any_text_survives_each_text_format(tmp_path_factory, rows):
    folder = tmp_path_factory.getbasetemp()
    write_table(folder / "rows.csv", rows)
    write_table(folder / "rows.tsv", rows)
    (folder / "rows.jsonl").write_text("\r\n".join(json.dumps(r, ensure_ascii=False) for r in rows), encoding="utf-8")
    assert read(folder / "rows.jsonl") == rows
    with_unix_ends = [{name: re.sub("\r\n?", "\n", text) for name, text in row.items()} for row in rows]
    assert read(folder / "rows.csv") == read(folder / "rows.tsv") == with_unix_ends


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "a.jsonl line 3 is not JSON"),
        ("a.jsonl", b'{"a": 1}\n[1]\n', "a.jsonl line 2 is not a row"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b'{"a": 1}\n{"a": 1, "a": 2}', "line 2 gives the key 'a' twice"),
        ("a.json", b'[\n{"a": {"b": 1, "b": 2}}]', "gives the key 'b' twice"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "a.csv line 3 has 3 cells"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "a.csv line 2.*quotes"),
        ("a.csv", b"a,a\n1,2\n", "'a' twice"),
        ("a.csv", b"a\rcaf\xc3\xa9\rcaf\xe9\r", "line 3 is not UTF-8"),
        ("a.csv", b"a\n\x81\n", "line 2 is not UTF-8"),
        ("a.csv", b"Title\nprompt;b\n1;2\n1,2\n", "line 4 has 1 cells under a header of 2.*';'"),
        ("a.csv", b"PK\x03\x04", "is a workbook"),
        ("a.json", b'[\n{"a": 1},\n{"a": }]', "a.json line 3 is not JSON"),
        ("a.jsonl", b'{\n"a": 1\n}\n{\n"a": 2\n}', "line 4 is not JSON.*each row on one line"),
        ("a.xlsx", b"text", "not a readable workbook"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.txt", b"text", "cannot tell the format"),
    ],
)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_the_quickstarts_answers_are_right_and_no_calculation_is_in_both_files():
    def calculations(name):
        for row in read_lines(Path(__file__).parents[3] / f"examples/arithmetic/{name}.jsonl"):
            a, b = map(int, re.findall(r"\d+", row["question"]))
            adds = "more" in row["question"]
            assert int(row["answer"]) == (a + b if adds else a - b)
            yield adds, *sorted((a, b))

    held_out = set(calculations("eval"))
    assert len(held_out) == 64
    assert not held_out & set(calculations("train"))
