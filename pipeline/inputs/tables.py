"""Reads all the sources of a run, and keeps the held-out rows apart from those that are trained on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import InputError, errors_under
from pipeline.config.stages import StageConfig
from pipeline.data.config import FROM_ENVIRONMENT, DataConfig, DataSource, Sources, is_stream
from pipeline.data.held_out import HeldOutRows, PromptTable, split, without_copies
from pipeline.data.messages import read_messages
from pipeline.data.read import read_table
from pipeline.data.table import Table
from pipeline.inputs.prompts import is_text, template_input

log = logging.getLogger("grpo")

Tables = tuple[PromptTable, ...]  # one for each named set, or a single one without a name

_BLANK_ROWS = 1024  # that stand for the data of a run that has none


@dataclass(frozen=True)
class RunTables:
    """A run's rows, read but not yet tokenised."""

    train: Tables  # empty for a stream, which is read as the run goes
    held_out: list[HeldOutRows]
    stages: dict[int, Tables]  # for stages with other data. Stages that name the same data share one object.


def read_tables(data: DataConfig, stages: Sequence[StageConfig] = ()) -> RunTables:
    """Read each source once."""
    if is_stream(data.train) and (stages or data.eval_fraction):
        raise InputError("data.train is a stream, which can have neither stages nor data.eval_fraction. Give a list.")
    train = () if is_stream(data.train) else read_sets(data.train, "train", data)
    held_out = read_sets(data.eval, "eval", data) if data.eval else ()
    split_from = {}
    if data.eval_fraction:
        count = sum(len(rows.table) for rows in train)
        train, held_out = zip(*(split(rows, data.eval_fraction) for rows in train), strict=True)
        split_from = dict(zip(held_out, train, strict=True))
        log.info("Holding out %d of %d rows (data.eval_fraction).", sum(len(rows.table) for rows in held_out), count)

    by_source = {_source_id(data.train, data): train}
    by_stage = []
    for index, stage in enumerate(stages):
        source = stage.data.train if stage.data else data.train
        own = data.with_prompt_column(stage.data.prompt_column if stage.data else None)
        source_id = _source_id(source, own)
        if source_id not in by_source:
            with errors_under(f"stages.{index}.data"):
                by_source[source_id] = read_sets(source, "train", own)
        by_stage.append(by_source[source_id])

    trained_on = dict.fromkeys(rows for sets in by_stage or [train] for rows in sets)
    kept = []
    for rows in held_out:
        others = [each for each in trained_on if each is not split_from.get(rows)]  # A split has no copies.
        kept.append(without_copies(rows, others, data.max_eval_prompts))
    return RunTables(train, kept, {index: sets for index, sets in enumerate(by_stage) if sets is not train})


def read_sets(sources: Sources, role: str, data: DataConfig) -> Tables:
    if isinstance(sources, DataSource):
        table = _read(sources, role, f"data.{role}", data)
        return (PromptTable(table, data.prompt_column, has_environment=data.has_environment),)
    sets = []
    for index, source in enumerate(sources):
        own = data.with_prompt_column(source.prompt_column)
        table = _read(source, role, f"data.{role}.{index}", own)
        table = replace(table, places=tuple(f"{source.name}: {place}" for place in table.places))
        sets.append(PromptTable(table, own.prompt_column, source.name, source.weight, data.has_environment))
    return tuple(sets)


def training_table(data: DataConfig) -> Table:
    """Return the rows of all training sets, each with its prompt in `data.prompt_column`."""
    sets = read_sets(data.train, "train", data)
    if isinstance(data.train, DataSource):
        return sets[0].table
    columns = [rows.table.columns | {data.prompt_column: rows.prompts} for rows in sets]
    return Table.joined(
        [replace(rows.table, written=own, columns=own) for rows, own in zip(sets, columns, strict=True)]
    )


def with_prompts(table: Table, data: DataConfig) -> Table:
    """As in TRL, rows without a prompt get an empty message, which an environment's `reset` then fills."""
    if not data.has_environment or data.prompt_column in table.columns or data.prompt_column != "prompt":
        return table
    return replace(table, columns=table.columns | {"prompt": [[{"role": "user", "content": ""}]] * len(table)})


def _read(source: DataSource, role: str, label: str, data: DataConfig) -> Table:
    """Read a source, and parse the prompts that are messages written out as text."""
    if source.names == [FROM_ENVIRONMENT]:
        return with_prompts(Table.of("environment task", ((n + 1, {}) for n in range(_BLANK_ROWS))), data)
    table = with_prompts(read_table(source, role, label, wanted=[data.prompt_column]), data)
    values = table.prompts(data.prompt_column)
    written_out = [row for row, value in enumerate(values) if isinstance(value, str) and not is_text(value, data)]
    if not written_out:
        return table
    parsed = list(values)
    for row in written_out:
        template_input(values[row], table.where(row), data)  # This names the row if it is broken.
        parsed[row] = read_messages(values[row])
    columns = {name: parsed if column is values else column for name, column in table.columns.items()}
    return replace(table, columns=columns).corrected("messages that are written out as text are messages")


def _source_id(sources: Sources, data: DataConfig) -> tuple[Any, ...]:
    if isinstance(sources, list):
        return tuple(_source_id(source, data) for source in sources)
    options = (value for key, value in sources if key != "path")
    return tuple(sources.names) or id(sources.path), *options, data.prompt_column
