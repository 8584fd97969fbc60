"""`grpo score CONFIG FILE`."""

import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest
from pipeline.bench import Bench, Entry
from pipeline.config import Config
from pipeline.data import read_table
from pipeline.data_config import DataSource
from pipeline.prompts import is_messages, named_columns

log = logging.getLogger("grpo")

_COLUMN = "completion"


def score_file(config: Config, file: Path, write: Callable[[str], None]) -> None:
    if not file.expanduser().exists():
        raise InputError(f"{file} does not exist. Give a data file with a column {_COLUMN!r}.")
    wanted = [_COLUMN, config.data.prompt_column, *named_columns(config.rewards)]
    table = read_table(DataSource(path=str(file.expanduser().resolve())), "train", "FILE", wanted)
    rows = dict(table.by_place())
    first, columns = next(iter(rows.items()))
    if _COLUMN not in columns:
        raise InputError(f"{first} has no column {_COLUMN!r} with the text to score. {suggest(_COLUMN, columns)}")
    if (column := config.data.prompt_column) not in columns:
        if "prompt" in columns:  # as in a run's completions/
            rows = {where: row | {column: row["prompt"]} for where, row in rows.items()}
        else:
            log.warning("%s has no column %r, so each row stands alone, with an empty prompt.", file.name, column)
    entries = [Entry(where, row, _completion(row.pop(_COLUMN), where)) for where, row in rows.items()]

    def prompt(entry: Entry) -> Any:
        return entry.row.get(config.data.prompt_column) or object()  # a row without one stands alone

    groups = [list(group) for _, group in itertools.groupby(entries, prompt)]
    Bench(config, rows).score(groups, lambda scores: write(json.dumps(asdict(scores))))


def _completion(value: Any, where: str) -> Any:
    if isinstance(value, str) or is_messages(value):
        return value
    if type(value) in (int, float):
        return str(value)
    raise InputError(f"{where}: the column {_COLUMN!r} holds {value!r:.80}. It should be text or a list of messages.")
