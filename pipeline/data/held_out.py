"""Keeping training and held-out prompts apart."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from pipeline.data.messages import read_messages, with_text
from pipeline.data.nested import without_none
from pipeline.data.table import Columns, Table, folded

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class PromptTable:
    """A table, and which of its columns holds the prompts."""

    table: Table
    column: str

    @property
    def prompts(self) -> list[Any]:
        return self.table.columns[self.column]

    def other_columns(self) -> Columns:
        """By their folded names. A column without a name is a row index."""
        names = set(map(folded, self.table.written)) - {"", folded(self.column)}
        return {name: self.table.columns[name] for name in names if name in self.table.columns}


@dataclass(frozen=True)
class HeldOut:
    table: Table
    left_out: int = 0  # as copies of training rows
    is_trained_on: bool = False  # every row is such a copy, so none was left out


def split(table: Table, prompts: list[Any], fraction: float) -> tuple[Table, Table]:
    """The prompts with the lowest hashes are held out. So no seed or order matters, and copies stay together."""
    keys = list(map(_key, prompts))
    counts, chosen, room = Counter(keys), set(), max(1, round(fraction * len(keys)))
    if len(counts) < 2:
        raise InputError("data.eval_fraction needs two different prompts or more. Add rows, or remove it.")
    for key in sorted(counts)[:-1]:
        if room <= 0:
            break
        chosen.add(key)
        room -= counts[key]
    train = [index for index, key in enumerate(keys) if key not in chosen]
    return table.take(train), table.take([index for index, key in enumerate(keys) if key in chosen])


def without_copies(held_out: PromptTable, trained_on: Sequence[PromptTable], most: int | None) -> HeldOut:
    """Up to `most` of the rows that are not wholly the same as a training row."""
    table, keys = held_out.table, list(map(_key, held_out.prompts))
    copies, alike = set[int](), set[int]()
    for train in trained_on:
        wanted = set(keys)
        suspects = {index: key for index, key in enumerate(map(_key, train.prompts)) if key in wanted}
        shared = set(suspects.values())
        ours = [index for index, key in enumerate(keys) if key in shared]
        names = sorted(train.other_columns().keys() & held_out.other_columns().keys())
        known = set(_whole_rows(train, names, list(suspects)))
        copies.update(
            index for index, row in zip(ours, _whole_rows(held_out, names, ours), strict=True) if row in known
        )
        alike.update(ours)

    if len(copies) == len(table):
        log.warning("Every held-out row is a training row too, so the figures will be on training prompts.")
        return HeldOut(table.take(range(len(table))[:most]), is_trained_on=True)
    if copies:
        message = "Left out %d of the %d held-out rows, as they are training rows too. The first is %s."
        log.warning(message, len(copies), len(table), table.where(min(copies)))
        table = table.corrected("copies of training rows are left out of the held-out rows")
    kept = [index for index in range(len(table)) if index not in copies][:most]
    if near := [index for index in kept if index in alike]:
        message = (
            "%d of the %d held-out prompts are training prompts too, but for letter case, spacing or another column. "
            "They are kept. The first is %s."
        )
        log.warning(message, len(near), len(kept), table.where(near[0]))
    return HeldOut(table.take(kept), len(copies))


def _whole_rows(rows: PromptTable, names: list[str], indices: list[int]) -> list[tuple[str, ...]]:
    """As text, so that it does not matter which format each file has."""
    columns = rows.other_columns()
    return [
        (_as_text(_messages(rows.prompts[index])), *(_as_text(columns[name][index]) for name in names))
        for index in indices
    ]


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        with suppress(TypeError):  # keys that cannot be sorted
            return json.dumps(without_none(value), sort_keys=True, default=str)
    return "" if value is None else str(value).strip()


def _messages(prompt: Any) -> list[dict[str, Any]]:
    if not isinstance(prompt, str):
        with suppress(ValueError):  # which is reported when it is tokenised
            return with_text(read_messages(prompt))
    return [{"role": "user", "content": str(prompt).strip()}]


def _key(prompt: Any) -> bytes:
    """The same for a prompt in another letter case, with other spacing, or as a message. Runs depend on its values."""
    if not isinstance(prompt, str):
        prompt = " ".join(message["content"] for message in _messages(prompt) if message["role"] != "system")
    return hashlib.blake2b(folded(prompt).encode(errors="replace"), digest_size=8).digest()
