"""Reading the text of a completion."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

Message = Mapping[str, Any]
Completion = str | Sequence[Message]
FinishReasons = Sequence[str | None] | None

_ENDED_WITHOUT_ANSWER = ("tool_budget", "tool_limit", "failed")


def text_of(completion: Completion) -> str:
    """Return what the model wrote, whether TRL passes it as a string or as chat messages."""
    if isinstance(completion, str):
        return completion
    return "".join(map(content_of, own_turns(completion)))


def own_turns(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.get("role") in (None, "assistant")]


def content_of(message: Message) -> str:
    """Return a message's text. TRL passes on any list that a tool returns, whether or not it holds text parts."""
    content = message.get("content") or ""
    if not isinstance(content, list | tuple):
        return str(content)
    if message.get("role") != "tool" or all(isinstance(part, Mapping) and "type" in part for part in content):
        return "".join(part.get("text") or "" for part in content)
    return str(content)


def calls_of(message: Message) -> list[tuple[str, Any]]:
    """Return the name and the arguments of each tool call. The arguments are whatever the model wrote."""
    functions = (call.get("function") or call for call in message.get("tool_calls") or ())
    return [(str(function.get("name")), function.get("arguments")) for function in functions]


def has_tool_use(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") or message.get("role") == "tool" for message in messages)


def is_episode(completion: Completion) -> TypeGuard[Sequence[Message]]:
    """Whether it is more than a single turn of text."""
    return not isinstance(completion, str) and (len(completion) > 1 or has_tool_use(completion))


def final_turns(completions: Sequence[Completion], finish_reasons: FinishReasons) -> list[Completion]:
    """Return the turn that gives each completion's answer. It is empty if the episode ended on a call or a result."""

    def final_turn(completion: Completion, reason: str | None) -> Completion:
        if reason in _ENDED_WITHOUT_ANSWER:
            return ""
        if isinstance(completion, str):
            return completion
        return "" if has_tool_use(completion[-1:]) else completion[-1:]

    return list(map(final_turn, completions, finish_reasons or [None] * len(completions)))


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
