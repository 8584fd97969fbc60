"""Reading the episodes in `completions/` as turns, for the report, the terminal and the trackers to show."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from actors.masking import masked
from pipeline.run_folder.readers import CompletionRecord, text_of
from pipeline.text import printable, shortened

_MAX_TURNS = 40
_MAX_NAME_CHARACTERS = 60
_ENDINGS = {
    "length": "cut off",
    "tool_budget": "a result did not fit",
    "tool_limit": "too many rounds of calls",
    "failed": "the episode failed",
}


@dataclass(frozen=True)
class Turn:
    """A message's reasoning, its text, one of its calls, or a tool's result. Secrets are masked."""

    kind: str  # a role, "reasoning", "call", or "gap" for turns that are left out
    label: str  # one printable line
    text: str


def uses_tools(value: Any) -> bool:
    """Whether a prompt or a completion holds a call or a result."""
    messages = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return any(message.get("tool_calls") or message.get("role") == "tool" for message in messages)


def ending_of(record: CompletionRecord) -> str | None:
    """Say how a completion ended, unless it is a single turn that simply finished."""
    return _ENDINGS.get(record.get("finish_reason", ""), "finished" if uses_tools(record["completion"]) else None)


def turns_of(messages: list[Any]) -> list[Turn]:
    """Return the turns to show. A very long episode loses those in its middle."""
    turns, half = [turn for message in messages for turn in _turns(message)], _MAX_TURNS // 2
    if len(turns) <= _MAX_TURNS + 1:
        return turns
    return [*turns[:half], Turn("gap", "left out", f"{len(turns) - _MAX_TURNS} turns"), *turns[-half:]]


def transcript_of(value: Any, roles: bool = False) -> str:
    """Write a prompt or a completion as one masked text. Lines within a turn are indented, so none passes for one."""
    if not uses_tools(value):
        return masked(text_of(value, roles))
    return "\n".join(f"{turn.label}: " + "\n    ".join(turn.text.splitlines()) for turn in turns_of(value))


def written_by_model(completion: Any) -> str:
    """Return a completion's text and calls, without what tools wrote."""
    if not uses_tools(completion):
        return text_of(completion)
    turns = (turn for message in completion for turn in _turns(message) if turn.kind != "tool")
    return "\n".join(f"{turn.label}: {turn.text}" if turn.kind == "call" else turn.text for turn in turns)


def _turns(message: Any) -> Iterator[Turn]:
    def turn(kind: str, label: str, text: Any) -> Turn:
        return Turn(kind, printable(shortened(masked(label), _MAX_NAME_CHARACTERS), keep=""), masked(str(text)))

    message = message if isinstance(message, dict) else {"content": message}
    role, content, calls = str(message.get("role")), message.get("content") or "", message.get("tool_calls") or []
    if reasoning := message.get("reasoning_content") or message.get("thinking"):
        yield turn("reasoning", f"{role} thinks", reasoning)
    if role == "tool":
        yield turn(role, f"tool {message.get('name') or ''}".rstrip(), content)
    elif content or not calls:
        yield turn(role, role, content)
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else call
        function = function if isinstance(function, dict) else {"arguments": function}
        yield turn("call", f"{role} calls {function.get('name')}", _arguments_text(function.get("arguments")))


def _arguments_text(arguments: Any) -> str:
    """Write an argument a line. Code and other long texts keep their line breaks, which JSON would spell out."""

    def value_text(value: Any) -> str:
        return f"\n{value}" if isinstance(value, str) and "\n" in value else f" {json.dumps(value, ensure_ascii=False)}"

    if not (isinstance(arguments, dict) and arguments):
        return json.dumps(arguments, ensure_ascii=False)
    return "\n".join(f"{name} ={value_text(value)}" for name, value in arguments.items())
