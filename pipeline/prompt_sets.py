"""A run's training and held-out prompts."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig
from pipeline.config import Config
from pipeline.data import Rows, read_rows
from pipeline.data_config import DataConfig
from pipeline.prompts import Prompt, build_prompts

log = logging.getLogger("grpo")


class Prompts:
    def __init__(self, prompts: Sequence[Prompt] = ()) -> None:
        self._prompts = prompts
        self.lengths = [len(prompt.ids) for prompt in prompts]  # in tokens
        self.longest = max(self.lengths, default=0)
        self.has_chat = any(prompt.is_chat for prompt in prompts)

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> Prompt:
        return self._prompts[index]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    def digest(self) -> str:
        """Part of the run folder's format."""
        digest = hashlib.sha256()
        for prompt in self:
            digest.update(json.dumps([prompt.ids, prompt.columns], sort_keys=True, default=_by_value).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Tables:
    """Rows that are read, and not yet tokenised."""

    train: Rows
    held_out: Rows


def read_tables(data: DataConfig) -> Tables:
    train = read_rows(data.train, "train")
    held_out = dict(list(read_rows(data.eval, "eval").items())[: data.max_eval_prompts]) if data.eval else {}
    return Tables(train, held_out)


def tokenise(tables: Tables, config: Config, tokenizer: Any, context_length: int | None) -> tuple[Prompts, Prompts]:
    train, held_out = (
        Prompts(build_prompts(rows, config, tokenizer, context_length) if rows else ())
        for rows in (tables.train, tables.held_out)
    )
    if shared := len({prompt.ids for prompt in held_out} & {prompt.ids for prompt in train}):
        log.warning("%d of the %d held-out prompts are training prompts too.", shared, len(held_out))
    if config.data.chat is None and not train[0].is_chat and tokenizer.chat_template:
        log.warning("Prompts are plain text, as in TRL. Set data.chat=true to put them in the model's chat template.")
    return train, held_out


def check_rewards_on(
    train: Prompts, held_out: Prompts, rewards: Sequence[RewardConfig], search_path: Sequence[str]
) -> None:
    datasets = [{prompt.where: prompt.columns for prompt in prompts} for prompts in (train, held_out) if prompts]
    check_rewards([reward for reward in rewards if not reward.eval_only], search_path, datasets)
    check_rewards([reward for reward in rewards if reward.eval_only], search_path, datasets[1:])


def _by_value(value: object) -> str:
    """An object's default text holds its address, which differs between runs."""
    return type(value).__name__ if " at 0x" in str(value) else str(value)
