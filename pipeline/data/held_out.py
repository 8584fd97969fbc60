"""Keeps the held-out rows apart from the training rows."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import InputError
from pipeline.data.messages import Messages, read_messages, with_text
from pipeline.data.table import Columns, Table, folded, without_none

log = logging.getLogger("grpo")


@dataclass(frozen=True, eq=False)
class PromptTable:
    """A table, and which of its columns holds the prompts."""

    table: Table
    column: str
    name: str = ""  # only one of several sets has a name
    weight: float | None = None
    has_environment: bool = False  # then all columns make up the task, and the prompts may be alike

    @property
    def prompts(self) -> list[Any]:
        return self.table.columns[self.column]

    def hashes(self) -> list[bytes]:
        """Each row's task as a hash."""
        if not self.has_environment:
            return list(map(prompt_hash, self.prompts))
        rows = _whole_rows(self, sorted(self.other_columns()), list(range(len(self.table))))
        return [hashlib.blake2b(ascii(row).encode(), digest_size=8).digest() for row in rows.values()]

    def other_columns(self) -> Columns:
        """Return the other columns by their folded names. A column without a name is a row index, so it is skipped."""
        names = set(map(folded, self.table.written)) - {"", folded(self.column)}
        return {name: self.table.columns[name] for name in names if name in self.table.columns}


@dataclass(frozen=True)
class HeldOutRows:
    rows: PromptTable
    left_out: int = 0  # the rows that were dropped as copies of training rows
    is_trained_on: bool = False  # Every row is such a copy, so none was dropped.


def split(rows: PromptTable, fraction: float) -> tuple[PromptTable, PromptTable]:
    """Hold out the prompts with the lowest hashes, so that neither seed nor order matters and copies stay together."""
    hashes = rows.hashes()
    counts = Counter(hashes)
    if len(counts) < 2:
        where = f" in {rows.name}" if rows.name else ""
        raise InputError(f"data.eval_fraction needs two different prompts or more{where}. Add rows, or remove it.")
    chosen = set()
    room = max(1, round(fraction * len(hashes)))
    for digest in sorted(counts)[:-1]:
        if room <= 0:
            break
        chosen.add(digest)
        room -= counts[digest]
    train = rows.table.take([index for index, digest in enumerate(hashes) if digest not in chosen])
    held_out = rows.table.take([index for index, digest in enumerate(hashes) if digest in chosen])
    return replace(rows, table=train), replace(rows, table=held_out, weight=None)


def without_copies(held_out: PromptTable, trained_on: Sequence[PromptTable], most: int | None) -> HeldOutRows:
    """Return up to `most` of the held-out rows that are not exact copies of a training row."""
    table = held_out.table
    hashes = held_out.hashes()
    held_out_hashes = set(hashes)
    copies: set[int] = set()
    alike: set[int] = set()  # the rows whose prompt is trained on, though the rest of the row may differ
    for train in trained_on:
        suspects = {n: digest for n, digest in enumerate(train.hashes()) if digest in held_out_hashes}
        shared = set(suspects.values())
        matches = [index for index, digest in enumerate(hashes) if digest in shared]
        names = sorted(train.other_columns().keys() & held_out.other_columns().keys())
        known = set(_whole_rows(train, names, list(suspects)).values())
        copies.update(index for index, row in _whole_rows(held_out, names, matches).items() if row in known)
        alike.update(matches)

    if len(copies) == len(table):
        of_set = f" of {held_out.name}" if held_out.name else ""
        log.warning("Every held-out row%s is a training row too, so the figures will be on training prompts.", of_set)
        return HeldOutRows(replace(held_out, table=table.take(range(len(table))[:most])), is_trained_on=True)
    if copies:
        message = "Left out %d of the %d held-out rows, as they are training rows too. The first is %s."
        log.warning(message, len(copies), len(table), table.where(min(copies)))
        table = table.corrected("copies of training rows are left out of the held-out rows")
    kept = [index for index in range(len(table)) if index not in copies][:most]
    near = [index for index in kept if index in alike]
    if near:
        message = (
            "%d of the %d held-out prompts are training prompts too, apart from case, spacing or another column. "
            "They are kept. The first is %s."
        )
        log.warning(message, len(near), len(kept), table.where(near[0]))
    return HeldOutRows(replace(held_out, table=table.take(kept)), len(copies))


def _whole_rows(rows: PromptTable, names: list[str], indices: list[int]) -> dict[int, tuple[str, ...]]:
    """Return the rows as text, so that files of different formats can be compared."""
    columns = rows.other_columns()
    return {
        index: (_as_text(_messages(rows.prompts[index])), *(_as_text(columns[name][index]) for name in names))
        for index in indices
    }


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        with suppress(TypeError):  # The keys may be of types that cannot be sorted.
            return json.dumps(without_none(value), sort_keys=True, default=str)
    return "" if value is None else str(value).strip()


def _messages(prompt: Any) -> Messages:
    if not isinstance(prompt, str):
        with suppress(ValueError):  # Broken messages are reported when they are tokenised.
            return with_text(read_messages(prompt))
    return [{"role": "user", "content": str(prompt).strip()}]


def prompt_hash(prompt: Any) -> bytes:
    """Hash a prompt, ignoring case, spacing and whether it is a message. Stored runs depend on these values."""
    if not isinstance(prompt, str):
        prompt = " ".join(message["content"] for message in _messages(prompt) if message["role"] != "system")
    return hashlib.blake2b(folded(prompt).encode(errors="replace"), digest_size=8).digest()
