"""A run's training and held-out prompts."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actors.scoring.calls import KEYWORDS
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig
from pipeline.config import Config
from pipeline.data import read_table
from pipeline.data.held_out import overlap, split
from pipeline.data.table import Table
from pipeline.data_config import DataConfig, DataSource
from pipeline.prompts import Prompt, content_for, named_columns, reward_columns, that_fit
from pipeline.templating import check_options
from pipeline.token_blocks import BLOCK, Block, as_json, encode

log = logging.getLogger("grpo")

_KEY = "data.prompt_column"


class Prompts:
    """Rows and their token ids, stored compactly. A `Prompt` is made when it is asked for."""

    def __init__(self) -> None:
        self._table, self._blocks = Table("", (), {}, {}), list[Block]()
        self._kept: NDArray[np.int64] = np.arange(0)  # the rows that fit
        self._data = DataConfig.model_construct(train=DataSource(path=[]))
        self._digest: str | None = None
        self.lengths: list[int] = []  # in tokens
        self.longest = 0
        self.has_chat = False

    @classmethod
    def of(cls, table: Table, config: Config, tokenizer: Any, context_length: int | None) -> "Prompts":
        column, self = config.data.prompt_column, cls()
        values, table = table.column(column, _KEY), table.also_named(named_columns(config.all_rewards))
        for name in set(table.written) & set(KEYWORDS) - {column}:
            log.warning("The column %r does not reach the rewards: they get an argument of that name. Rename it.", name)
        self._table, self._blocks = table, encode(table, values, config, tokenizer)
        self._data = config.data.model_copy(update={"train": self._data.train, "eval": None})  # without their rows
        lengths = np.concatenate([block.lengths() for block in self._blocks])
        self._kept = that_fit(lengths, table, config, context_length)
        self.lengths = lengths[self._kept].tolist()
        self.longest = max(self.lengths)
        self.has_chat = config.data.makes_text_a_chat or any(isinstance(values[row], list) for row in self._kept)
        if (written := table.written.get(column, values)) != values and all(written):  # reading tidied them
            self._digest = self._hash(encode(table, written, config, tokenizer))
        return self

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Prompt:
        at = int(self._kept[index])
        where, row = self._table.where(at), self._table.row(at)
        content = content_for(row[self._data.prompt_column], where, self._data)
        return Prompt(where, content, self._blocks[at // BLOCK].ids(at % BLOCK), reward_columns(row))

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def reward_rows(self) -> Mapping[str, dict[str, Any]]:
        table = self._table if len(self) == len(self._table) else self._table.take(self._kept.tolist())
        return replace(table, columns=reward_columns(table.columns)).by_place()

    def digest(self) -> str:
        """Part of the run folder's format."""
        self._digest = self._digest or self._hash(self._blocks)
        return self._digest

    def _hash(self, blocks: list[Block]) -> str:
        """Of `[ids, columns]` as JSON, for each prompt."""
        digest, columns = hashlib.sha256(), reward_columns(self._table.written)
        as_text, kept = json.JSONEncoder(sort_keys=True, default=_by_value).encode, set(self._kept.tolist())
        for at, ids in enumerate(as_json(blocks)):
            if at in kept:
                digest.update(f"[{ids}, {as_text({name: values[at] for name, values in columns.items()})}]".encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Tables:
    """Rows that are read, and not yet tokenised."""

    train: Table
    held_out: Table | None


def read_tables(data: DataConfig) -> Tables:
    column = data.prompt_column
    train, held_out = read_table(data.train, "train", wanted=[column]), None
    prompts = train.column(column, _KEY)
    if data.eval_fraction:
        train, held_out = split(train, prompts, data.eval_fraction)
        log.info("Holding out %d of %d rows (data.eval_fraction).", len(held_out), len(prompts))
    elif data.eval:
        held_out = read_table(data.eval, "eval", wanted=[column])
    if held_out and data.max_eval_prompts:
        held_out = held_out.take(range(len(held_out))[: data.max_eval_prompts])
    if held_out and data.eval and (shared := overlap(prompts, held_out.column(column, _KEY))):
        message = "%d of the %d held-out prompts are training prompts too, which flatters the scores. The first is %s."
        log.warning(message, len(shared), len(held_out), held_out.where(shared[0]))
    return Tables(train, held_out)


def tokenise(tables: Tables, config: Config, tokenizer: Any, context_length: int | None) -> tuple[Prompts, Prompts]:
    data = config.data
    has_chat = data.makes_text_a_chat or list in map(type, tables.train.column(data.prompt_column, _KEY))
    check_options(config.trl.chat_template_kwargs or {}, tokenizer, has_chat)
    train, held_out = (
        Prompts.of(table, config, tokenizer, context_length) if table else Prompts()
        for table in (tables.train, tables.held_out)
    )
    _point_out_form(train[0], data, tokenizer)
    return train, held_out


def _point_out_form(first: Prompt, data: DataConfig, tokenizer: Any) -> None:
    if isinstance(first.content, str):
        is_templated = any(token in first.content for token in tokenizer.get_added_vocab() if token.strip())
        if data.chat is None and tokenizer.chat_template and not is_templated:
            log.warning("Prompts are plain text, as in TRL. Set data.chat=true to put them in the chat template.")
    elif first.content[-1]["role"] == "assistant":  # older TRL continued it
        log.warning(
            "%s ends with the assistant's message, and the model starts another. To have it continue that one, give "
            "text from tokenizer.apply_chat_template(..., tokenize=False, continue_final_message=True).",
            first.where,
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
