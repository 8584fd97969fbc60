"""Reading the text of a completion."""

from collections.abc import Mapping, Sequence
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]


def text_of(completion: Completion) -> str:
    """What the model wrote, whether TRL hands it over as a string or as chat messages."""
    if isinstance(completion, str):
        return completion
    return "".join(message.get("content") or "" for message in completion if message.get("role") in (None, "assistant"))


def tagged(text: str, tag: str) -> list[str]:
    """The contents of every closed `<tag>`, each from the opening nearest to its end. Linear in the text."""
    *closed, _ = text.split(f"</{tag}>")
    return [part.rpartition(f"<{tag}>")[2] for part in closed if f"<{tag}>" in part]
