"""Writing an episode out for another model to read, so that no text in it can pass for a turn or a control token."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Self

from ._text import Message, calls_of, content_of

# A server reads these as the control tokens of its chat template, wherever they stand.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\N{FULLWIDTH VERTICAL LINE}]|/?s>|[be]os>|(?:start|end)_of_\w+>|</?SYS>>|\w+\|>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|gMASK)\])"
)


class Transcript(str):
    """The text of an episode, with each turn, call and result between tags. Parsed reasoning is left out.

    The tags have the hash of what they quote. No text can hold its own hash, so none can close or open a turn.
    """

    _parts: list[tuple[str, str]]  # each part's attributes and text

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        parts = [part for message in messages for part in _parts_of(message)]
        transcript = cls(_between_tags(parts, f"turn-{short_hash(json.dumps(parts))}"))
        transcript._parts = parts
        return transcript

    def with_tag(self, tag: str) -> str:
        """Write it with another tag, for a request that also quotes other texts, which this one's hash leaves free."""
        return _between_tags(self._parts, tag)


def _parts_of(message: Message) -> Iterator[tuple[str, str]]:
    text, calls = content_of(message), calls_of(message)
    if message.get("role") == "tool":  # The model chooses the name, so it is quoted too.
        yield f'kind="result" tool={json.dumps(str(message.get("name", "")))}', text
    elif text or not calls:
        yield f"kind={json.dumps(message.get('role') or 'assistant')}", text
    for name, arguments in calls:
        yield f'kind="call" tool={json.dumps(name)}', json.dumps(arguments, ensure_ascii=False, default=str)


def _between_tags(parts: Sequence[tuple[str, str]], tag: str) -> str:
    return escape_control_tokens("\n".join(f"<{tag} {attributes}>\n{text}\n</{tag}>" for attributes, text in parts))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def escape_control_tokens(text: str) -> str:
    return _CONTROL_TOKEN.sub(r"\g<0> ", text.encode(errors="replace").decode())
