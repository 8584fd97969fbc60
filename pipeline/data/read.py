"""Finds the files or the dataset that a source names, and hands each to the reader for its format."""

import glob
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from actors.errors import InputError, errors_under
from actors.runtime.storage import RemotePath, copy_files, locate
from pipeline.data.arrow import read_dataset, read_parquet, text_files
from pipeline.data.config import DataSource
from pipeline.data.delimited import read_delimited
from pipeline.data.json_files import read_json
from pipeline.data.splits import read_splits
from pipeline.data.table import Table


def _read_workbook(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    from pipeline.data.workbook import read_workbook  # openpyxl is slow to import.

    return read_workbook(path, source.sheet, role, wanted)


READERS: dict[str, Callable[[Path, DataSource, str, Sequence[str]], Table]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    ".parquet": read_parquet,
    ".xlsx": _read_workbook,
}
_WHERE_OPTIONS_APPLY = {
    "sheet": "an .xlsx file has sheets",
    "encoding": "a JSON, CSV or TSV file has an encoding to choose",
    "subset": "a folder or a Hub id has subsets",
    "revision": "a Hub id has revisions",
}


def names_a_file(name: str) -> bool:
    return _suffix(name) in READERS


def read_table(source: DataSource, role: str, label: str = "", wanted: Sequence[str] = ("prompt",)) -> Table:
    """Read a source for the role "train" or "eval". The `wanted` columns help to tell a header from a title."""
    label = label or f"data.{role}"
    try:
        with errors_under(label):
            table = _read_source(source, role, [*wanted, *(name.partition(".")[0] for name in wanted if "." in name)])
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{label}: cannot read {source}: {getattr(error, 'strerror', None) or error}.") from None
    if not table:
        raise InputError(f"{label}: {source} has no rows{f' in {source.split}' if source.split else ''}.")
    return table.also_named(wanted)


def _read_source(source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    if not source.names:
        _validate_options(source, allowed={})
        return read_dataset(source.path, source, role)
    with tempfile.TemporaryDirectory() as downloads:
        names = [found for name in source.names for found in _local_names(name, downloads)]
        if not all(map(_is_file, names)):
            return Table.joined([_read_any(name, source, role, wanted) for name in names])
        table = _read_files(names, source, role, wanted)
    # Single files make up one split, which datasets calls train.
    return read_splits(source.split or "train", ["train"], role, lambda part: part.of(table))


def _read_any(name: str, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    """Read a file, a folder or a Hub id."""
    if _is_file(name):
        return _read_files([name], source, role, wanted)
    files = text_files(name, source)
    if not files:
        _validate_options(source, allowed={"subset": True, "revision": not os.path.isabs(name)})
        return read_dataset(name, source, role)

    def read_split(split: str) -> Table:
        _validate_options(source, allowed={"subset": True, "encoding": True})
        return Table.joined([_read_file(Path(file), source, role, wanted) for file in files[split]])

    table = read_splits(source.split, files, role, lambda part: part.of(read_split(part.split)))
    return table.corrected("a folder's files are read like single files") if _arrow_retypes(table, files) else table


def _read_files(names: list[str], source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    for name in names:
        if not names_a_file(name):
            raise InputError(f"cannot tell the format of {Path(name).name}. Save it as one of: {', '.join(READERS)}.")
    readers = {READERS[_suffix(name)] for name in names}
    is_text = read_json in readers or read_delimited in readers
    _validate_options(source, allowed={"sheet": _read_workbook in readers, "encoding": is_text})
    return Table.joined([_read_file(Path(name), source, role, wanted) for name in names])


def _read_file(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    if path.suffix.lower() == ".gz":
        with tempfile.TemporaryDirectory() as folder:
            with gzip.open(path) as packed, Path(folder, path.stem).open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
            return _read_file(Path(folder, path.stem), source, role, wanted)
    table = READERS[path.suffix.lower()](path, source, role, wanted)
    return table.corrected("its encoding is named, and no longer guessed") if source.encoding else table


def _validate_options(source: DataSource, allowed: Mapping[str, bool]) -> None:
    for option, where_it_applies in _WHERE_OPTIONS_APPLY.items():
        if getattr(source, option) and not allowed.get(option):
            raise InputError(f"only {where_it_applies}. Remove {option}.")


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _is_file(name: str) -> bool:
    return os.path.isabs(name) and os.path.isfile(name)  # A relative name is a Hub id.


def _local_names(name: str, downloads: str) -> list[str]:
    """Return the local files or folder for a path, a glob or a URI, which is downloaded. A Hub id stays as it is."""
    if name.startswith("<") and name.endswith(">"):  # A run's config.yaml describes rows in memory like this.
        raise InputError("the run got its rows as a Python object, which its folder cannot hold. Give a file.")
    if "://" in name:
        try:
            path = locate(name)
        except ValueError:
            raise InputError("of URIs, only s3:// and gs:// are read. Download the file, or give a Hub id.") from None
        name = _download(path, Path(tempfile.mkdtemp(dir=downloads))) if isinstance(path, RemotePath) else str(path)
    if not os.path.isabs(name) or os.path.exists(name):
        return [name]
    matches = sorted(glob.glob(name, recursive=True))
    if not matches:
        raise InputError(f"{name} does not exist. A path in a config is relative to that config.")
    return matches


def _download(path: RemotePath, folder: Path) -> str:
    if path.is_file():
        copy_files(path.parent, folder, [path.name])
    else:
        copy_files(path, folder / path.name)
    if not (folder / path.name).exists():
        raise InputError(f"{path} does not exist. Name a file or a folder there.")
    return str(folder / path.name)


def _arrow_retypes(table: Table, files: Mapping[str, list[str]]) -> bool:
    """Whether Arrow, which read folders for digests of version 1, would guess types or fill in missing keys."""
    if not all(".json" in Path(name).name.lower() for names in files.values() for name in names):
        return True
    for values in table.written.values():
        kinds = set(map(type, values)) - {type(None)}
        has_dates = any(isinstance(value, str) and value[:4].isdecimal() and value[4:5] == "-" for value in values)
        if len(kinds) > 1 or kinds & {dict, list} or has_dates:
            return True
    return False
