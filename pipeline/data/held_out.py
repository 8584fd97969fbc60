"""Keeping training and held-out prompts apart."""

import hashlib
from collections import Counter
from typing import Any

from actors.errors import InputError
from pipeline.data.table import Table, folded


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


def overlap(train: list[Any], held_out: list[Any]) -> list[int]:
    """The indices of the held-out prompts that are trained on."""
    keys = list(map(_key, held_out))
    shared = set(keys).intersection(map(_key, train))
    return [index for index, key in enumerate(keys) if key in shared]


def _key(prompt: Any) -> bytes:
    """The same for a prompt in another letter case, with other spacing, or as a message. Runs depend on its values."""
    if isinstance(prompt, list):
        messages = [message for message in prompt if isinstance(message, dict) and message.get("role") != "system"]
        prompt = " ".join(str(message.get("content")) for message in messages)
    return hashlib.blake2b(folded(prompt).encode(errors="replace"), digest_size=8).digest()
