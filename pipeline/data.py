"""Reading rows from files, folders, the Hub or memory."""

import codecs
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest, summary
from pipeline.data_config import DataSource

Rows = dict[str, dict[str, Any]]  # each row, by where it stands
Located = Iterator[tuple[str, Any]]

_MAX_CELL = 2**31 - 1


def read_rows(source: DataSource, role: str, label: str = "") -> Rows:
    """`role` is "train" or "eval". Every row gets every column, with None where it had no value."""
    label = label or f"data.{role}"
    try:
        rows = dict(_read(source, role))
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except OSError as error:
        raise InputError(f"{label}: cannot read {source.path}: {error.strerror or error}.") from None
    if not rows:
        raise InputError(f"{label}: {source.path!s:.200} has no rows.")
    for where, row in rows.items():
        if not isinstance(row, Mapping):
            raise InputError(f'{label}: {where} is not a row of named columns, such as {{"prompt": "…"}}.')
    columns = dict.fromkeys(column for row in rows.values() for column in row)
    return {where: columns | dict(row) for where, row in rows.items()}


def _read(source: DataSource, role: str) -> Located:
    if not isinstance(source.path, str):
        return _numbered(_split(source.path, source, role), f"data.{role}")
    path = Path(source.path)
    if "://" in source.path:
        raise InputError(f"{source.path} is a URI, which is not supported. Give a file, a folder or a Hub id.")
    if path.is_absolute() and not path.exists():
        raise InputError(f"{path} does not exist. A path in a config is relative to that config.")
    if not path.is_absolute() or path.is_dir():
        dataset = _load_dataset(source)
        return _numbered(_split(dataset, source, role), f"{path.name} ({role})")
    if source.subset or source.split:
        raise InputError(f"{path.name} is one file, with no subsets or splits. Remove subset and split.")
    if path.suffix.lower() not in READERS:
        raise InputError(f"cannot tell the format of {path.name}. Use one of: {', '.join(READERS)}.")
    return READERS[path.suffix.lower()](path)


def _load_dataset(source: DataSource) -> Any:
    import datasets

    saved = any(Path(source.path, name).exists() for name in ("state.json", "dataset_dict.json"))
    if saved and source.subset:
        raise InputError(f"{source.path} is a saved dataset, with no subsets. Remove subset.")
    try:
        return datasets.load_from_disk(source.path) if saved else datasets.load_dataset(source.path, source.subset)
    except Exception as error:
        raise InputError(
            f"{source.path} is not a file, and does not load as a dataset ({summary(error)}). Check the path, or for "
            "a Hub id the connection, HF_TOKEN and subset."
        ) from None


def _split(dataset: Any, source: DataSource, role: str) -> Any:
    if not isinstance(dataset, Mapping):
        if source.split:
            raise InputError("this dataset has no splits. Remove split.")
        return dataset.to_dict("records") if hasattr(dataset, "iterrows") else dataset
    usual = ["train"] if role == "train" else ["validation", "test"]
    name = source.split or next((name for name in usual if name in dataset), usual[-1])
    if name not in dataset:
        raise InputError(f"there is no split {name!r}; set data.{role}.split. {suggest(name, dataset)}")
    return dataset[name]


def _numbered(rows: Iterable[Any], name: str) -> Located:
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path.name} line {line} is not UTF-8. Save the file as UTF-8.") from None


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(f"{path.name} line {line} is not JSON: {getattr(error, 'msg', error)}. Correct it.") from None


def _json_lines(path: Path) -> Located:
    # Not through Arrow, which turns text that looks like a date into one and refuses columns of mixed types.
    for number, line in enumerate(io.StringIO(_text(path), newline=None), 1):
        if line.strip():
            yield f"{path.name} line {number}", _parse_json(line.rstrip(), path, number)


def _json(path: Path) -> Located:
    text = _text(path)
    return _numbered(_parse_json(text, path, 1), path.name) if text.lstrip().startswith("[") else _json_lines(path)


def _delimited(path: Path) -> Located:
    """Every cell stays text, so `007` is not 7."""
    csv.field_size_limit(_MAX_CELL)
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    reader = csv.reader(io.StringIO(_text(path), newline=""), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{path.name} line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells) and not (cells and header == ["completion"]):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{where} names the column {repeated[0]!r} twice. Rename one.")
            elif len(cells) != len(header):
                raise InputError(
                    f"{where} has {len(cells)} cells under a header of {len(header)}. Put the header first, "
                    f"separate cells with {delimiter!r}, and quote text that holds one."
                )
            else:
                yield where, dict(zip(header, cells, strict=True))
    except csv.Error as error:
        raise InputError(f"{path.name} line {line}: {error}. Check its quotes.") from None


def _parquet(path: Path) -> Located:
    import pyarrow.parquet

    try:
        return _numbered(pyarrow.parquet.read_table(path).to_pylist(), path.name)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path.name} is not a readable Parquet file ({summary(error)}).") from None


READERS: dict[str, Callable[[Path], Located]] = {
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
}
