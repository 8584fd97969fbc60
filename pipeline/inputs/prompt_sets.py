"""Tokenises a run's training and held-out prompts."""

import bisect
import datetime
import hashlib
import itertools
import json
import logging
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from actors.errors import InputError, PromptLimitError
from actors.scoring.calls import KEYWORDS
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig
from pipeline.config.schema import Config
from pipeline.data.config import DataConfig, DataSource
from pipeline.data.held_out import HeldOutRows, PromptTable, without_copies
from pipeline.data.messages import read_messages
from pipeline.data.table import Rows, Table
from pipeline.inputs.encoding import (
    CLOCK,
    RowOptions,
    TokenIds,
    encode,
    options_by_row,
    template_uses,
    validate_template_options,
)
from pipeline.inputs.prompts import PromptRow, named_columns, prompt_content, reward_columns
from pipeline.inputs.tables import RunTables, Tables, read_sets, read_tables
from pipeline.inputs.toolset import Toolset

log = logging.getLogger("grpo")

DIGEST_VERSION = 2  # It is stored beside each digest. A digest without a version is of version 1.

_LEAST_ROOM = 2048  # tokens for a prompt that is not known yet, if the config sets no limit

# If the template writes the date, this day decides the digest and which prompts fit. No date is longer in words.
_FIXED_DAY = datetime.datetime(2026, 9, 30, 23, 59, 59)


class Prompts:
    """The rows that fit the model, with their token ids. Indexing makes a `PromptRow`, and `Prompts()` is empty."""

    def __init__(self) -> None:
        self.lengths: list[int] = []  # in tokens
        self.longest = 0  # for prompts that are not known yet, the length above which they are refused
        self.has_environment = False  # whose `reset` adds to each prompt
        self.has_chat = False
        self.left_out = 0  # held-out rows that were dropped as copies of training rows
        self.is_trained_on = False  # whether every held-out row is a training row too
        self.sets: dict[str, Prompts] = {}  # by name, if the data is a list of sets
        self.shares: tuple[tuple[int, Fraction], ...] = ()  # each set's size and share, if they are mixed by weight
        self._table = Table((), (), {}, {})
        self._ids = TokenIds()
        self._kept: Sequence[int] = ()  # the indices of the rows that fit
        self._data = DataConfig.model_construct(train=DataSource(path=[]))
        self._max_tokens = math.inf
        self._has_date = False
        self._digest: str | None = None

    @classmethod
    def of(
        cls, rows: PromptTable, config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None
    ) -> "Prompts":
        """Tokenise a table, and drop the prompts that leave no room for a whole completion. None is ever cut."""
        table, data = rows.table, config.data.with_prompt_column(rows.column)
        config = config.model_copy(update={"data": data})
        options = config.trl.chat_template_kwargs or {}
        values = table.prompts(data.prompt_column)
        table = table.also_named(named_columns(config.all_rewards))
        for name in set(table.written) & set(KEYWORDS) - {data.prompt_column}:
            log.warning("The column %r does not reach the rewards: they get an argument of that name. Rename it.", name)
        by_row = options_by_row(table, values, data.makes_text_a_chat, tokenizer, options)

        self = cls()
        self._table = table.corrected("the template gets each row's tools and options") if by_row else table
        by_row = _with_tools(by_row, table, toolset) if toolset else by_row
        self.has_environment = data.has_environment
        self._data = data.model_copy(update={"train": self._data.train, "eval": None})  # without rows given in memory
        self._ids = encode(datetime.datetime.now(), table, by_row, config, tokenizer)
        self._has_date = _has_chat(values, data) and template_uses(CLOCK, tokenizer, options)
        stable_ids = encode(_FIXED_DAY, table, by_row, config, tokenizer) if self._has_date else self._ids
        cause, self._max_tokens = length_limit(config, context_length)
        self._kept = _rows_that_fit(stable_ids.lengths, table, cause, self._max_tokens)
        self.lengths = [self._ids.lengths[row] for row in self._kept]
        self.longest = max(self.lengths)
        if self.has_environment:
            _, self.longest = limit_for_unseen(config, context_length, self.longest)
        self.has_chat = _has_chat([values[row] for row in self._kept], data)
        if self._has_date:
            self._digest = self._hash(stable_ids)
        warn_unlikely_forms(table, values, data, tokenizer)
        return self

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> PromptRow:
        table_index = self._kept[index]
        where = self._table.where(table_index)
        row = self._table.row(table_index)
        content = prompt_content(row[self._data.prompt_column], where, self._data)
        return PromptRow(where, content, self._ids[table_index], reward_columns(row))

    def __iter__(self) -> Iterator[PromptRow]:
        return map(self.__getitem__, range(len(self)))

    def reward_rows(self) -> Rows:
        return self._reward_table().by_place()

    def _reward_table(self) -> Table:
        table = self._table if len(self) == len(self._table) else self._table.take(self._kept)
        columns = reward_columns(table.columns)
        return replace(table, written=columns, columns=columns)

    def digest(self) -> str:
        """Return the hash by which a resumed run tells whether its data has changed. Run folders store it."""
        self._digest = self._digest or self._hash(self._ids)
        return self._digest

    def explain(
        self, digest: str, version: int, config: Config, tokenizer: Any, written: datetime.datetime | None = None
    ) -> str | None:
        """Say why a digest that was stored at the time `written` differs, or return None if the data has changed."""
        if version >= DIGEST_VERSION:
            return None
        if self._table.corrections:
            return (
                f"The data's hash has changed, because it is now read correctly: {'; '.join(self._table.corrections)}. "
                "The old hash cannot show whether the data was edited as well."
            )
        config = config.model_copy(update={"data": self._data})
        times = [time for time in (written, datetime.datetime.now()) if time and self._has_date]
        # The days before and after are tried too, because the run may have been in another time zone.
        for day in dict.fromkeys(time.date() + datetime.timedelta(shift) for shift in (0, -1, 1) for time in times):
            midnight = datetime.datetime.combine(day, datetime.time())
            if self._hash(encode(midnight, self._table, {}, config, tokenizer)) == digest:
                return f"The data is the same. Its old hash covered the date that the chat template wrote, {day}."
        return None

    def _hash(self, ids: TokenIds) -> str:
        """Hash `[ids, columns]` as JSON for each prompt that fits. This is part of the run folder's format."""
        digest = hashlib.sha256()
        columns = reward_columns(self._table.written)
        as_json = json.JSONEncoder(sort_keys=True, default=_stable_text).encode
        for row, length in enumerate(ids.lengths):
            if length <= self._max_tokens:
                digest.update(as_json([ids[row], {name: values[row] for name, values in columns.items()}]).encode())
        return digest.hexdigest()


class JoinedPrompts(Prompts):
    """Several named sets, end to end. A row gets None in the columns that only other sets have."""

    def __init__(self, sets: dict[str, Prompts], weights: Sequence[float | None] = ()) -> None:
        super().__init__()
        self.sets = sets
        self.lengths = [length for each in sets.values() for length in each.lengths]
        self.longest = max(each.longest for each in sets.values())
        self.has_environment = any(each.has_environment for each in sets.values())
        self.has_chat = any(each.has_chat for each in sets.values())
        self.left_out = sum(each.left_out for each in sets.values())
        self.is_trained_on = all(each.is_trained_on for each in sets.values())
        if any(weight is not None for weight in weights):
            exact = [Fraction(str(1 if weight is None else weight)) for weight in weights]
            self.shares = tuple((len(each), n / sum(exact)) for each, n in zip(sets.values(), exact, strict=True))
        self._starts = [0, *itertools.accumulate(map(len, sets.values()))]
        self._blank = {name: None for each in sets.values() for name in reward_columns(each._table.columns)}

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> PromptRow:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        name = list(self.sets)[number]
        row = self.sets[name][index - self._starts[number]]
        return replace(row, columns=self._blank | row.columns, set_name=name)

    def _reward_table(self) -> Table:
        return Table.joined([each._reward_table() for each in self.sets.values()])

    def digest(self) -> str:
        """It covers the shares, since they decide which prompt stands at a position."""
        parts = [[each.digest() for each in self.sets.values()], [str(share) for _, share in self.shares]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def tokenise(
    tables: RunTables, config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None = None
) -> tuple[Prompts, Prompts]:
    """Return the training prompts and the held-out prompts."""
    validate_template([*tables.train, *(each.rows for each in tables.held_out)], config, tokenizer)
    train = tokenise_sets(tables.train, config, tokenizer, context_length, toolset)
    return train, _tokenise_held_out(tables.held_out, config, tokenizer, context_length, toolset)


def tokenise_sets(
    tables: Tables, config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None
) -> Prompts:
    sets = {rows.name: Prompts.of(rows, config, tokenizer, context_length, toolset) for rows in tables}
    prompts = _joined(sets, [rows.weight for rows in tables])
    if prompts.shares:
        shares = zip(sets, prompts.shares, strict=True)
        log.info(
            "Mixing %s.", ", ".join(f"{float(share):.0%} from {name} ({n} prompts)" for name, (n, share) in shares)
        )
    return prompts


def held_out_prompts(
    config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None = None
) -> Prompts:
    """Return the prompts that a run of this config evaluates on. With `data.eval`, the training data may be gone."""
    data = config.data
    if not (data.eval or data.eval_fraction):
        raise InputError("there are no held-out prompts to evaluate on. Give some with data.eval=FILE.")
    try:
        held_out = read_tables(data, config.stages).held_out
    except InputError as error:
        if not data.eval:
            raise
        held_out = [without_copies(rows, [], data.max_eval_prompts) for rows in read_sets(data.eval, "eval", data)]
        log.warning("Copies of training rows cannot be looked for among the held-out rows: %s", error)
    validate_template([each.rows for each in held_out], config, tokenizer)
    return _tokenise_held_out(held_out, config, tokenizer, context_length, toolset)


def check_rewards_on(train: Prompts, held_out: Prompts, rewards: list[RewardConfig], search_path: list[str]) -> None:
    """Check each reward against the rows that it will score."""
    datasets = [prompts.reward_rows() for prompts in (train, held_out) if prompts]
    check_rewards([reward for reward in rewards if not reward.eval_only], search_path, datasets, train.has_environment)
    check_rewards([reward for reward in rewards if reward.eval_only], search_path, datasets[1:], train.has_environment)


def validate_template(tables: Sequence[PromptTable], config: Config, tokenizer: Any) -> None:
    if tables:
        has_chat = any(_has_chat(rows.prompts, config.data) for rows in tables)
        validate_template_options(config.trl.chat_template_kwargs or {}, tokenizer, has_chat)


def _tokenise_held_out(
    tables: list[HeldOutRows], config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None
) -> Prompts:
    sets = {}
    for each in tables:
        sets[each.rows.name] = prompts = Prompts.of(each.rows, config, tokenizer, context_length, toolset)
        prompts.left_out, prompts.is_trained_on = each.left_out, each.is_trained_on
    return _joined(sets)


def _joined(sets: dict[str, Prompts], weights: Sequence[float | None] = ()) -> Prompts:
    return JoinedPrompts(sets, weights) if any(sets) else sets.get("", Prompts())


def length_limit(config: Config, context_length: int | None) -> tuple[str, float]:
    """Return the setting that limits a prompt's length most, and that limit in tokens."""
    contexts = {"the model's context": context_length, "generators.max_model_len": config.generators.max_model_len}
    completion = config.trl.max_completion_length
    limits = {f"{name} of {n} less trl.max_completion_length": n - completion for name, n in contexts.items() if n}
    if config.data.max_prompt_tokens:
        limits["data.max_prompt_tokens"] = config.data.max_prompt_tokens
    return min(limits.items(), key=lambda item: item[1], default=("", math.inf))


def limit_for_unseen(config: Config, context_length: int | None, longest_seen: int) -> tuple[str, int]:
    """As `length_limit`, for prompts that are made during the run. The engines are sized for this length."""
    cause, limit = length_limit(config, context_length)
    room = max(_LEAST_ROOM, 2 * longest_seen)
    if room < limit and not (config.data.max_prompt_tokens or config.generators.max_model_len):
        return "a default limit, which data.max_prompt_tokens raises", room
    return cause, int(limit)


def _with_tools(by_row: RowOptions, table: Table, toolset: Toolset) -> RowOptions:
    if any("tools" in options for options in by_row.values()):
        log.warning("The model does not see the column 'tools'. It sees the tools that it can call in this run.")
    rows = ((index, table.row(index)) for index in range(len(table)))
    return {index: by_row.get(index, {}) | toolset.template_options(row, table.where(index)) for index, row in rows}


def _rows_that_fit(lengths: list[int], table: Table, cause: str, limit: float) -> Sequence[int]:
    if min(lengths) > limit:
        kind = PromptLimitError if cause == "data.max_prompt_tokens" else InputError
        shortest = f"the shortest has {min(lengths)} tokens and {cause} is {limit}"
        raise kind(f"no prompt fits: {shortest}. It is {table.where(lengths.index(min(lengths)))}. Make more room.")
    too_long = [row for row, length in enumerate(lengths) if length > limit]
    if too_long:
        message = "Dropped %d of %d prompts as longer than %d tokens (%s). The first is %s."
        log.warning(message, len(too_long), len(lengths), limit, cause, table.where(too_long[0]))
    return array("q", (row for row, length in enumerate(lengths) if length <= limit))


def _has_chat(values: list[Any], data: DataConfig) -> bool:
    return data.makes_text_a_chat or not all(isinstance(value, str) for value in values)


def warn_unlikely_forms(table: Table, values: list[Any], data: DataConfig, tokenizer: Any) -> None:
    """Warn of plain text for a chat model, and of chats that end with the assistant, which older TRL continued."""
    if data.chat is None and not data.makes_text_a_chat and tokenizer.chat_template:
        markers = "|".join(re.escape(token) for token in tokenizer.get_added_vocab() if token.strip())
        is_templated = re.compile(markers or "(?!)").search
        plain = [row for row, value in enumerate(values) if isinstance(value, str) and not is_templated(value)]
        if plain:
            message = (
                "Prompts are plain text, as in TRL: %d of %d, from %s on. Set data.chat=true to put them in the chat "
                "template."
            )
            log.warning(message, len(plain), len(values), table.where(plain[0]))
    chats = ((row, read_messages(value)) for row, value in enumerate(values) if not isinstance(value, str))
    answered = [row for row, messages in chats if messages[-1]["role"] == "assistant"]
    if answered:
        message = (
            "%s ends with the assistant's message (%d of %d rows do), and the model starts another. To continue that "
            "message instead, give the text of tokenizer.apply_chat_template(..., tokenize=False, "
            "continue_final_message=True)."
        )
        log.warning(message, table.where(answered[0]), len(answered), len(values))


def _stable_text(value: object) -> str:
    """Describe a value that JSON cannot hold. An object's default text has its address, which differs between runs."""
    return type(value).__name__ if " at 0x" in str(value) else str(value)
