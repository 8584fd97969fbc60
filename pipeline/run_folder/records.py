"""Reading the lines of `completions/`."""

import itertools
from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]


def groups_of(records: Iterable[Record]) -> list[list[Record]]:
    return [list(group) for _, group in itertools.groupby(records, lambda record: record["position"])]


def text_of(value: Any, roles: bool = False) -> str:
    """A prompt or a completion, which is text or a list of messages."""
    if not isinstance(value, list):
        return str(value)
    return "\n".join(
        (f"{message.get('role')}: " if roles else "") + _said(message) if isinstance(message, dict) else str(message)
        for message in value
    )


def _said(message: dict[str, Any]) -> str:
    return "\n".join(str(part) for key, part in message.items() if key != "role" and part)


def scores_of(record: Record) -> dict[str, Any]:
    """Each reward's score. None means that it does not apply."""
    return record["rewards"] | dict.fromkeys(record.get("failures") or (), "failed")
