"""Reads Parquet files, and datasets that are in a folder, on the Hub or in memory."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actors.errors import InputError, summary
from pipeline.data.config import DataSource
from pipeline.data.splits import Slice, read_splits
from pipeline.data.table import Table, without_arrays

_BATCH = 4096
_FEATURES = re.compile(rb"^[ -]+features:", re.MULTILINE)
_TEXT_FILE = re.compile(r".*\.(csv|tsv|json|jsonl|ndjson)(\.gz)?", re.IGNORECASE)


def read_parquet(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
            return Table.of_unchecked(path.name, rows, has_filled_keys=True)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path.name} is not a readable Parquet file ({summary(error)}).") from None


def text_files(name: str, source: DataSource) -> dict[str, list[str]]:
    """Return a folder's files by split, if they are CSV or JSON of no declared types, which datasets would guess."""
    if not os.path.isabs(name) or _is_saved(name):
        return {}
    import datasets

    with _loading(name):
        builder = datasets.load_dataset_builder(name, source.subset)
    files = {str(split): list(paths) for split, paths in (builder.config.data_files or {}).items()}
    card = Path(name, "README.md")  # The builder's own features may be guesses that an earlier load left in the cache.
    is_declared = getattr(builder.config, "field", None) or (card.is_file() and _FEATURES.search(card.read_bytes()))
    are_text = all(_TEXT_FILE.fullmatch(path) for paths in files.values() for path in paths)
    return files if are_text and not is_declared else {}


def read_dataset(dataset: Any, source: DataSource, role: str) -> Table:
    """Read a folder, a Hub id, or rows in memory."""
    name = f"data.{role}"
    corrections: list[str] = []
    if isinstance(dataset, str):
        name = f"{Path(dataset).name} ({role})"
        with _loading(dataset):
            dataset, corrections = _load(dataset, source)
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    chosen = source.split or (None if isinstance(dataset, Mapping) else "train")
    table = read_splits(chosen, splits, role, lambda part: _table(splits[part.split], part, name))
    return table.corrected(*corrections)


def _is_saved(name: str) -> bool:
    return any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json"))


def _load(name: str, source: DataSource) -> tuple[Any, list[str]]:
    import datasets

    if _is_saved(name):
        if source.subset:
            raise InputError(f"{name} is a saved dataset, with no subsets. Remove subset.")
        return datasets.load_from_disk(name), []
    if datasets.load_dataset_builder(name, source.subset, revision=source.revision).name != "csv":
        return datasets.load_dataset(name, source.subset, revision=source.revision), []
    only_empty_is_null = {"keep_default_na": False, "na_values": [""]}
    dataset = datasets.load_dataset(name, source.subset, revision=source.revision, **only_empty_is_null)
    return dataset, ["cells such as NA and None stay text"]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} is not a file, and does not load as a dataset ({summary(error)}). Check the path, or for "
            "a Hub id the connection, HF_TOKEN, subset and revision."
        ) from None


def _table(dataset: Any, part: Slice, name: str) -> Table:
    if hasattr(dataset, "iterrows"):
        return part.of(_data_frame(dataset, name))
    if not isinstance(dataset, Sized):
        raise InputError("a stream can only be the whole of data.train. Read this one into a list.")
    if not (hasattr(dataset, "features") and hasattr(dataset, "select")):
        return part.of(Table.of_unchecked(name, _to_its_length(dataset)))
    rows = part.rows(len(dataset))
    if len(rows) < len(dataset):
        dataset = dataset.select(rows) if rows else []
    return Table.of_unchecked(name, _rows(dataset), rows.start + 1, has_filled_keys=True)


def _to_its_length(dataset: Any) -> Iterable[Any]:
    """A torch `Dataset` need not raise IndexError past its end, so iterating over it might never stop."""
    if isinstance(dataset, Iterable):
        return itertools.islice(dataset, len(dataset))  # type: ignore[arg-type]
    return map(dataset.__getitem__, range(len(dataset)))


def _data_frame(frame: Any, name: str) -> Table:
    """Read a pandas frame, which has arrays in place of lists and NaN in place of None."""
    cells = frame.astype(object).where(frame.notna(), None).to_dict("records")
    table = Table.of_unchecked(name, map(without_arrays, cells), has_filled_keys=True)
    is_changed = frame.isna().any(axis=None) or any("array(" in repr(row) for row in cells)
    return table.corrected("a data frame's arrays are lists, and its missing values None") if is_changed else table


def _rows(dataset: Any) -> Iterable[Any]:
    output_format = getattr(dataset, "format", None)
    if isinstance(output_format, dict) and output_format.get("type") is None:
        batches = dataset.iter(_BATCH)  # This is many times faster than reading a row at a time.
        return (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
    return dataset
