"""Reading rows from files, folders, object stores, the Hub or memory."""

import glob
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import RemotePath, copy_files, locate
from pipeline.data.arrow import read_dataset, read_parquet, text_files
from pipeline.data.config import DataSource
from pipeline.data.delimited import read_delimited
from pipeline.data.json_files import read_json
from pipeline.data.splits import read_splits
from pipeline.data.table import Table
from pipeline.data.workbook import read_workbook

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


def names_a_file(name: str) -> bool:
    return Path(name.lower().removesuffix(".gz")).suffix in READERS


def read_table(source: DataSource, role: str, label: str = "", wanted: Sequence[str] = ("prompt",)) -> Table:
    """`role` is "train" or "eval". `wanted` are columns to expect, by which a header is told from a title."""
    label = label or f"data.{role}"
    try:
        table = _Reading(source, role, [*wanted, *(name.partition(".")[0] for name in wanted if "." in name)]).table()
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{label}: cannot read {source}: {getattr(error, 'strerror', None) or error}.") from None
    if not table:
        raise InputError(f"{label}: {source} has no rows{f' in {source.split}' if source.split else ''}.")
    return table.also_named(wanted)


def read_rows(source: DataSource, role: str, label: str = "", wanted: Sequence[str] = ("prompt",)) -> Rows:
    return dict(read_table(source, role, label, wanted).by_place())


class _Reading:
    def __init__(self, source: DataSource, role: str, wanted: Sequence[str]) -> None:
        self._source, self._role, self._wanted = source, role, wanted

    def table(self) -> Table:
        source = self._source
        if not source.names:
            self._refuse_options_but("split")
            return read_dataset(source.path, source, self._role)
        with tempfile.TemporaryDirectory() as downloads:
            names = [found for name in source.names for found in _on_this_machine(name, downloads)]
            if not all(os.path.isabs(name) and os.path.isfile(name) for name in names):
                return Table.joined(list(map(self._anything, names)))
            table = self._files(names)
        # Files make up one split, which datasets calls train.
        return read_splits(source.split or "train", ["train"], self._role, lambda part: part.of(table))

    def _anything(self, name: str) -> Table:
        source = self._source
        if os.path.isabs(name) and os.path.isfile(name):
            return self._files([name])
        if files := text_files(name, source):
            table = read_splits(source.split, files, self._role, lambda part: part.of(self._folder(files[part.split])))
            return table.corrected(*["a folder's files are read like single files"] * _arrow_would_retype(table, files))
        self._refuse_options_but("subset", "split", *["revision"] * (not os.path.isabs(name)))
        return read_dataset(name, source, self._role)

    def _folder(self, names: list[str]) -> Table:
        self._refuse_options_but("subset", "split", "encoding")
        return Table.joined([self._file(Path(name)) for name in names])

    def _files(self, names: list[str]) -> Table:
        if unknown := [name for name in names if not names_a_file(name)]:
            raise InputError(
                f"cannot tell the format of {Path(unknown[0]).name}. Save it as one of: {', '.join(READERS)}."
            )
        readers = {READERS[Path(name.lower().removesuffix(".gz")).suffix] for name in names}
        is_text = bool(readers & {read_json, read_delimited})
        self._refuse_options_but("split", *["sheet"] * (read_workbook in readers), *["encoding"] * is_text)
        return Table.joined([self._file(Path(name)) for name in names])

    def _file(self, path: Path) -> Table:
        if path.suffix.lower() == ".gz":
            with tempfile.TemporaryDirectory() as folder:
                with gzip.open(path) as packed, Path(folder, path.stem).open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                return self._file(Path(folder, path.stem))
        table = READERS[path.suffix.lower()](path, self._source, self._role, self._wanted)
        return table.corrected("its encoding is named, and no longer guessed") if self._source.encoding else table

    def _refuse_options_but(self, *allowed: str) -> None:
        owners = {
            "sheet": "an .xlsx file has sheets",
            "encoding": "a JSON, CSV or TSV file has an encoding to choose",
            "subset": "a folder or a Hub id has subsets",
            "revision": "a Hub id has revisions",
        }
        for option, owner in owners.items():
            if getattr(self._source, option) and option not in allowed:
                raise InputError(f"only {owner}. Remove {option}.")


def _on_this_machine(name: str, downloads: str) -> list[str]:
    """The files or the folder that a name stands for. A Hub id stays as it is."""
    if name.startswith("<") and name.endswith(">"):  # as a run's config.yaml describes them
        raise InputError("the run got its rows as a Python object, which its folder cannot hold. Give a file.")
    if "://" in name:
        try:
            place = locate(name)
        except ValueError:
            raise InputError("of URIs, only s3:// and gs:// are read. Download the file, or give a Hub id.") from None
        name = _download(place, Path(tempfile.mkdtemp(dir=downloads))) if isinstance(place, RemotePath) else str(place)
    if not os.path.isabs(name) or os.path.exists(name):
        return [name]
    if matches := sorted(glob.glob(name, recursive=True)):
        return matches
    raise InputError(f"{name} does not exist. A path in a config is relative to that config.")


def _download(place: RemotePath, folder: Path) -> str:
    if place.is_file():
        copy_files(place.parent, folder, [place.name])
    else:
        copy_files(place, folder / place.name)
    if not (folder / place.name).exists():
        raise InputError(f"{place} does not exist. Name a file or a folder there.")
    return str(folder / place.name)


def _arrow_would_retype(table: Table, files: Mapping[str, list[str]]) -> bool:
    """It makes numbers of a CSV's text, and in JSON it makes dates, evens out types and fills in keys."""
    if not all(".json" in Path(name).name.lower() for names in files.values() for name in names):
        return True
    for values in table.written.values():
        kinds = set(map(type, values)) - {type(None)}
        has_dates = any(isinstance(value, str) and value[:4].isdecimal() and value[4:5] == "-" for value in values)
        if len(kinds) > 1 or kinds & {dict, list} or has_dates:
            return True
    return False
