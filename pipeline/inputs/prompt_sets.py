"""A run's training and held-out prompts."""

import datetime
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actors.errors import InputError
from actors.scoring.calls import KEYWORDS
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig
from pipeline.config.schema import Config
from pipeline.config.stages import StageConfig
from pipeline.data.config import DataConfig, DataSource
from pipeline.data.held_out import HeldOut, PromptTable, split, without_copies
from pipeline.data.messages import read_messages
from pipeline.data.read import read_table
from pipeline.data.table import Table
from pipeline.inputs.encoding import BLOCK, Block, as_json, encode
from pipeline.inputs.prompts import (
    PromptRow,
    content_for,
    for_rewards,
    is_text,
    length_limit,
    named_columns,
    reward_columns,
    that_fit,
)
from pipeline.inputs.templating import CLOCK, check_options, options_by_row, template_uses

log = logging.getLogger("grpo")

DIGEST_VERSION = 2  # it is stored beside each digest. One that has none is of version 1.

_KEY = "data.prompt_column"
# With a template that writes the date, the digest and the choice of prompts that fit are those of this day, on which
# the date is as long as it gets.
_FIXED_DAY = datetime.datetime(2026, 9, 30, 23, 59, 59)


class Prompts:
    """Rows and their token ids, stored compactly. A `PromptRow` is made when it is asked for."""

    def __init__(self) -> None:
        self._table, self._blocks = Table((), (), {}, {}), list[Block]()
        self._kept: NDArray[np.int64] = np.arange(0)  # the rows that fit
        self._data = DataConfig.model_construct(train=DataSource(path=[]))
        self._digest: str | None = None
        self._limit, self._is_dated = 0.0, False
        self.lengths: list[int] = []  # in tokens
        self.longest = 0
        self.has_chat = False
        self.left_out = 0  # held-out rows, as copies of training rows
        self.is_trained_on = False  # they are held-out prompts in name only: every one is a training row

    @classmethod
    def of(cls, table: Table, config: Config, tokenizer: Any, context_length: int | None) -> "Prompts":
        data, options, self = config.data, config.trl.chat_template_kwargs or {}, cls()
        values, table = table.column(data.prompt_column, _KEY), table.also_named(named_columns(config.all_rewards))
        for name in set(table.written) & set(KEYWORDS) - {data.prompt_column}:
            log.warning("The column %r does not reach the rewards: they get an argument of that name. Rename it.", name)
        by_row = options_by_row(table, values, data.makes_text_a_chat, tokenizer, options)
        self._table = table.corrected("the template gets each row's tools and options") if by_row else table
        self._data = data.model_copy(update={"train": self._data.train, "eval": None})  # without their rows
        self._blocks = encode(table, by_row, datetime.datetime.now(), config, tokenizer)
        self._is_dated = _has_chat(values, data) and template_uses(CLOCK, tokenizer, options)
        undated = encode(table, by_row, _FIXED_DAY, config, tokenizer) if self._is_dated else self._blocks
        cause, self._limit = length_limit(config, context_length)
        self._kept = that_fit(_lengths(undated), table, cause, self._limit)
        self.lengths = _lengths(self._blocks)[self._kept].tolist()
        self.longest = max(self.lengths)
        self.has_chat = _has_chat([values[row] for row in self._kept], data)
        if self._is_dated:
            self._digest = self._hash(undated)
        _point_out_forms(table, values, data, tokenizer)
        return self

    @classmethod
    def held_out(cls, rows: HeldOut, config: Config, tokenizer: Any, context_length: int | None) -> "Prompts":
        self = cls.of(rows.table, config, tokenizer, context_length)
        self.left_out, self.is_trained_on = rows.left_out, rows.is_trained_on
        return self

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> PromptRow:
        at = int(self._kept[index])
        where, row = self._table.where(at), self._table.row(at)
        content = for_rewards(content_for(row[self._data.prompt_column], where, self._data))
        return PromptRow(where, content, self._blocks[at // BLOCK].ids(at % BLOCK), reward_columns(row))

    def __iter__(self) -> Iterator[PromptRow]:
        return map(self.__getitem__, range(len(self)))

    def reward_rows(self) -> Mapping[str, dict[str, Any]]:
        table = self._table if len(self) == len(self._table) else self._table.take(self._kept.tolist())
        return replace(table, columns=reward_columns(table.columns)).by_place()

    def digest(self) -> str:
        """Part of the run folder's format."""
        self._digest = self._digest or self._hash(self._blocks)
        return self._digest

    def explain(
        self, digest: str, version: int, config: Config, tokenizer: Any, written: datetime.datetime | None = None
    ) -> str | None:
        """Why a stored digest differs though the data need not, as a sentence. None if the data has changed.

        `written` is when the digest was stored, if that is known.
        """
        if version >= DIGEST_VERSION:
            return None
        if corrections := self._table.corrections:
            return (
                f"The data's hash has changed, because it is now read correctly: {'; '.join(corrections)}. The old "
                "hash cannot show whether the data was edited as well."
            )
        config = config.model_copy(update={"data": self._data})
        times = [time for time in (written, datetime.datetime.now()) if time and self._is_dated]
        # The run may have been in another time zone.
        days = dict.fromkeys(time.date() + datetime.timedelta(shift) for shift in (0, -1, 1) for time in times)
        for day in days:
            if (
                self._hash(encode(self._table, {}, datetime.datetime.combine(day, datetime.time()), config, tokenizer))
                == digest
            ):
                return f"The data is the same. Its old hash covered the date that the chat template wrote, {day}."
        return None

    def _hash(self, blocks: list[Block]) -> str:
        """Of `[ids, columns]` as JSON, for each prompt that fits."""
        digest, columns = hashlib.sha256(), reward_columns(self._table.written)
        as_text = json.JSONEncoder(sort_keys=True, default=_by_value).encode
        for at, (ids, fits) in enumerate(zip(as_json(blocks), _lengths(blocks) <= self._limit, strict=True)):
            if fits:
                digest.update(f"[{ids}, {as_text({name: values[at] for name, values in columns.items()})}]".encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Tables:
    """Rows that are read, and not yet tokenised."""

    train: Table
    held_out: HeldOut | None
    stages: dict[int, PromptTable] = field(default_factory=dict)  # those with other data. The same data is shared.


def read_tables(data: DataConfig, stages: Sequence[StageConfig] = ()) -> Tables:
    train, held_out = _read(data.train, "train", data), None
    if data.eval_fraction:
        count, parts = len(train.table), split(train.table, train.prompts, data.eval_fraction)
        train, held_out = (PromptTable(part, data.prompt_column) for part in parts)
        log.info("Holding out %d of %d rows (data.eval_fraction).", len(held_out.table), count)
    elif data.eval:
        held_out = _read(data.eval, "eval", data)

    read, of_stages = {_identity(data.train, data): train}, []
    for index, stage in enumerate(stages):
        source = stage.data.train if stage.data else data.train
        own = data.model_copy(update={"prompt_column": (stage.data and stage.data.prompt_column) or data.prompt_column})
        if (key := _identity(source, own)) not in read:
            try:
                read[key] = _read(source, "train", own)
            except InputError as error:
                raise InputError(f"stages.{index}.data: {error}") from None
        of_stages.append(read[key])
    trained_on = [rows for rows in read.values() if not stages or any(rows is each for each in of_stages)]
    if data.eval_fraction:  # which has kept them apart
        trained_on = [rows for rows in trained_on if rows is not train]
    return Tables(
        train.table,
        without_copies(held_out, trained_on, data.max_eval_prompts) if held_out else None,
        {index: rows for index, rows in enumerate(of_stages) if rows is not train},
    )


def tokenise(tables: Tables, config: Config, tokenizer: Any, context_length: int | None) -> tuple[Prompts, Prompts]:
    data, held_out = config.data, tables.held_out
    sets = [tables.train, *([held_out.table] if held_out else [])]
    has_chat = any(_has_chat(table.column(data.prompt_column, _KEY), data) for table in sets)
    check_options(config.trl.chat_template_kwargs or {}, tokenizer, has_chat)
    train = Prompts.of(tables.train, config, tokenizer, context_length)
    return train, Prompts.held_out(held_out, config, tokenizer, context_length) if held_out else Prompts()


def held_out_prompts(config: Config, tokenizer: Any, context_length: int | None) -> Prompts:
    """Those that a run of this config evaluates on. With `data.eval`, the training data may be gone."""
    data = config.data
    if not (data.eval or data.eval_fraction):
        raise InputError("there are no held-out prompts to evaluate on. Give some with data.eval=FILE.")
    try:
        rows = read_tables(data, config.stages).held_out
    except InputError as error:
        if not data.eval:
            raise
        rows = without_copies(_read(data.eval, "eval", data), [], data.max_eval_prompts)
        log.warning("Copies of training rows cannot be looked for among the held-out rows: %s", error)
    assert rows
    has_chat = _has_chat(rows.table.column(data.prompt_column, _KEY), data)
    check_options(config.trl.chat_template_kwargs or {}, tokenizer, has_chat)
    return Prompts.held_out(rows, config, tokenizer, context_length)


def _read(source: DataSource, role: str, data: DataConfig) -> PromptTable:
    """Messages that are written out as text are read here, once."""
    name = data.prompt_column
    table = read_table(source, role, wanted=[name])
    values = table.column(name, _KEY)
    if spelt := [row for row, value in enumerate(values) if isinstance(value, str) and not is_text(value, data)]:
        messages = list(values)
        for row in spelt:
            content_for(values[row], table.where(row), data)  # to name the row, if it is broken
            messages[row] = read_messages(values[row])
        columns = {key: messages if column is values else column for key, column in table.columns.items()}
        table = replace(table, columns=columns).corrected("messages that are written out as text are messages")
    return PromptTable(table, name)


def _identity(source: DataSource, data: DataConfig) -> tuple[Any, ...]:
    options = (value for key, value in source if key != "path")
    return tuple(source.names) or id(source.path), *options, data.prompt_column


def _lengths(blocks: list[Block]) -> NDArray[np.int64]:
    return np.concatenate([block.lengths() for block in blocks])


def _has_chat(values: list[Any], data: DataConfig) -> bool:
    return data.makes_text_a_chat or not all(isinstance(value, str) for value in values)


def _point_out_forms(table: Table, values: list[Any], data: DataConfig, tokenizer: Any) -> None:
    if data.chat is None and not data.makes_text_a_chat and tokenizer.chat_template:
        markers = "|".join(re.escape(token) for token in tokenizer.get_added_vocab() if token.strip())
        is_templated = re.compile(markers or "(?!)").search
        if plain := [row for row, value in enumerate(values) if isinstance(value, str) and not is_templated(value)]:
            message = (
                "Prompts are plain text, as in TRL: %d of %d, from %s on. Set data.chat=true to put them in the chat "
                "template."
            )
            log.warning(message, len(plain), len(values), table.where(plain[0]))
    chats = ((row, read_messages(value)) for row, value in enumerate(values) if not isinstance(value, str))
    if answered := [row for row, messages in chats if messages[-1]["role"] == "assistant"]:  # older TRL continued it
        log.warning(
            "%s ends with the assistant's message (%d of %d rows do), and the model starts another. To have it "
            "continue that one, give text from tokenizer.apply_chat_template(..., tokenize=False, "
            "continue_final_message=True).",
            table.where(answered[0]),
            len(answered),
            len(values),
        )


def check_rewards_on(
    train: Prompts, held_out: Prompts, rewards: Sequence[RewardConfig], search_path: Sequence[str]
) -> None:
    datasets = [prompts.reward_rows() for prompts in (train, held_out) if prompts]
    check_rewards([reward for reward in rewards if not reward.eval_only], search_path, datasets)
    check_rewards([reward for reward in rewards if reward.eval_only], search_path, datasets[1:])


def _by_value(value: object) -> str:
    """An object's default text holds its address, which differs between runs."""
    return type(value).__name__ if " at 0x" in str(value) else str(value)
