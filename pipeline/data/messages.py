"""Reads chat messages in the forms that files and libraries store them in."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.data.table import parse_nested, without_arrays, without_none

Messages = list[dict[str, Any]]

_OPENS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'“]+(role|content|from|value|name)["'”]+\s*:""")
_KEY = re.compile(r"""["'“](role|content|from|value)["'”]+\s*:""")
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}


def looks_like_messages(text: str) -> bool:
    """Whether text is messages written out, even broken ones, rather than a question that starts by quoting some."""
    if not _OPENS_MESSAGES.match(text):
        return False
    keys = set(_KEY.findall(text))
    if not (keys >= {"role", "content"} or keys >= {"from", "value"}):
        return False
    try:
        value = parse_nested(text)
    except ValueError:
        return "role" in keys and not _has_more_after_json(text)
    return not isinstance(value, str) and all(map(_is_meant_as_message, _listed(value)))


def read_messages(value: Any) -> Messages:
    """Return messages whose content is text or a list of text parts. An error's text continues "The value ..."."""
    if isinstance(value, str):
        try:
            value = parse_nested(value)
        except ValueError:
            problem = "starts like messages, but is not valid JSON. Correct it, or set data.chat=false"
            raise ValueError(problem) from None
    messages = list(map(_message, _listed(value)))
    if not messages:
        raise ValueError("is empty. Give text or a list of messages")
    return messages


def with_text(messages: Messages) -> Messages:
    """Join the text parts of each message."""
    return [message | {"content": _joined(message["content"])} for message in messages]


def _joined(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _has_more_after_json(text: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _is_meant_as_message(item: Any) -> bool:
    return isinstance(item, Mapping) and ("role" in item or item.get("from") in ("system", "user", "human", "gpt"))


def _listed(value: Any) -> list[Any]:
    if hasattr(value, "tolist"):
        value = without_arrays(value)
    if isinstance(value, Mapping) and value and all(isinstance(item, list) for item in value.values()):
        # Older versions of datasets turn a list of objects into an object of lists.
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    return list(value) if isinstance(value, list | tuple) else [value]


def _message(item: Any) -> dict[str, Any]:
    if type(item) is dict and len(item) == 2 and type(item.get("role")) is type(item.get("content")) is str:
        return item  # Most messages need no work.
    if isinstance(item, str) and looks_like_messages(item):
        item = parse_nested(item)
    message = without_none(without_arrays(item)) if isinstance(item, Mapping) else {}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message |= {"role": _SHARE_GPT_ROLES.get(speaker, speaker), "content": message.pop("value", None)}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if not isinstance(message.get("role"), str) or type(content) not in (str, list, int, float):
        raise ValueError("should be text, or a list of messages that each have a role and text as content")
    return message | {"content": list(map(_text_part, content)) if isinstance(content, list) else str(content)}


def _text_part(part: Any) -> dict[str, str]:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str) or (isinstance(part, dict) and part.get("type", "text") not in ("text", "input_text")):
        raise ValueError(f"has a part that is not text, {part!r:.60}. Only text is trained on, so remove it")
    return {"type": "text", "text": text}
