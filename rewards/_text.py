"""Reading the text of a completion."""

from collections.abc import Mapping, Sequence
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]
FinishReasons = Sequence[str | None] | None


def text_of(completion: Completion) -> str:
    """Return what the model wrote, whether TRL passes it as a string or as chat messages."""
    if isinstance(completion, str):
        return completion
    contents = (message.get("content") or "" for message in completion if message.get("role") in (None, "assistant"))
    return "".join(item if isinstance(item, str) else "".join(p.get("text") or "" for p in item) for item in contents)


def cut_off(finish_reasons: FinishReasons, count: int) -> list[bool]:
    """Return for each completion whether the length limit ended it. Without a reason, it counts as finished."""
    return [reason == "length" for reason in finish_reasons or [None] * count]


def tagged(text: str, tag: str) -> list[str]:
    """Return the contents of every closed `<tag>`, starting at its nearest opening. This takes linear time."""
    *closed, _ = text.split(f"</{tag}>")
    return [part.rpartition(f"<{tag}>")[2] for part in closed if f"<{tag}>" in part]


def validate_tags(**tags: str) -> None:
    """Raise ValueError unless the options are tag names that differ from each other."""
    if len(set(tags.values())) < len(tags) or not all(name and not set(name) & set("<>/") for name in tags.values()):
        names = "two different names" if len(tags) > 1 else "a name"
        raise ValueError(f"{' and '.join(tags)} must be {names}, without angle brackets")
