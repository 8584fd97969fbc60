"""Reading rows from files, folders, the Hub or memory."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from actors.errors import InputError
from pipeline.data.arrow import read_dataset, read_parquet
from pipeline.data.delimited import read_delimited
from pipeline.data.json_files import read_json
from pipeline.data.table import Table
from pipeline.data.workbook import read_workbook
from pipeline.data_config import DataSource

Rows = Mapping[str, dict[str, Any]]  # each row, by where it stands

READERS: dict[str, Callable[[Path, DataSource, str, Sequence[str]], Table]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


def read_table(source: DataSource, role: str, label: str = "", wanted: Sequence[str] = ("prompt",)) -> Table:
    """`role` is "train" or "eval". `wanted` are columns to expect, by which a header is told from a title."""
    label = label or f"data.{role}"
    try:
        table = _read(source, role, wanted)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except OSError as error:
        raise InputError(f"{label}: cannot read {source.path}: {error.strerror or error}.") from None
    if not table:
        raise InputError(f"{label}: {source.path!s:.200} has no rows.")
    return table.also_named(wanted)


def read_rows(source: DataSource, role: str, label: str = "", wanted: Sequence[str] = ("prompt",)) -> Rows:
    return dict(read_table(source, role, label, wanted).by_place())


def _read(source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    path = Path(source.path if isinstance(source.path, str) else "")
    if isinstance(source.path, str) and "://" in source.path:
        raise InputError(f"{source.path} is a URI, which is not supported. Give a file, a folder or a Hub id.")
    if path.is_absolute() and not path.exists():
        raise InputError(f"{path} does not exist. A path in a config is relative to that config.")
    is_file = path.is_absolute() and not path.is_dir()
    reader = READERS.get(path.suffix.lower()) if is_file else None
    if is_file and not reader:
        raise InputError(f"cannot tell the format of {path.name}. Save it as one of: {', '.join(READERS)}.")
    if source.sheet and reader is not read_workbook:
        raise InputError("only an .xlsx file has sheets. Remove sheet.")
    if source.encoding and reader not in (read_json, read_delimited):
        raise InputError("only a JSON, CSV or TSV file has an encoding to choose. Remove encoding.")
    if not reader:
        return read_dataset(source, role)
    if source.subset or source.split:
        raise InputError(f"{path.name} is one file, with no subsets or splits. Remove subset and split.")
    return reader(path, source, role, wanted)
