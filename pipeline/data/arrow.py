"""Parquet files, and datasets in a folder, on the Hub or in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest, summary
from pipeline.data.limits import numbered
from pipeline.data.table import Table
from pipeline.data_config import USUAL_SPLITS, DataSource

_BATCH = 4096


def read_parquet(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
            return Table.of(numbered(rows, path.name))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path.name} is not a readable Parquet file ({summary(error)}).") from None


def read_dataset(source: DataSource, role: str) -> Table:
    if isinstance(source.path, str):
        dataset, name = _load(source), f"{Path(source.path).name} ({role})"
    else:
        dataset, name = source.path, f"data.{role}"
    return Table.of(numbered(_rows(_split(dataset, source, role)), name))


def _load(source: DataSource) -> Any:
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
        return dataset
    usual = USUAL_SPLITS[role]
    name = source.split or next((name for name in usual if name in dataset), usual[-1])
    if name not in dataset:
        raise InputError(f"there is no split {name!r}; set data.{role}.split. {suggest(name, dataset)}")
    return dataset[name]


def _rows(dataset: Any) -> Iterable[Any]:
    if hasattr(dataset, "iterrows"):
        return dataset.to_dict("records")
    if isinstance(form := getattr(dataset, "format", None), dict) and form.get("type") is None:
        # Many times faster than a row at a time.
        batches = dataset.iter(_BATCH)
        return (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
    return dataset
