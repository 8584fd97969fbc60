"""Chat messages, in the forms that files and libraries give them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.data.nested import decoded, without_arrays, without_none

Messages = list[dict[str, Any]]

_OPENS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'“]+(role|content|from|value|name)["'”]+\s*:""")
_KEY = re.compile(r"""["'“](role|content|from|value)["'”]+\s*:""")
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}


def spells_messages(text: str) -> bool:
    """Whether text is messages written out, even broken ones, and not a question that starts by quoting some."""
    if not _OPENS_MESSAGES.match(text):
        return False
    keys = set(_KEY.findall(text))
    if not (keys >= {"role", "content"} or keys >= {"from", "value"}):
        return False
    try:
        value = decoded(text)
    except ValueError:
        return "role" in keys and not _has_more_after_json(text)
    return not isinstance(value, str) and all(map(_is_meant_as_message, _listed(value)))


def read_messages(value: Any) -> Messages:
    """Content stays text or a list of text parts. The ValueError completes the sentence "The value ..."."""
    if isinstance(value, str):
        try:
            value = decoded(value)
        except ValueError:
            raise ValueError(
                "starts like messages, and is not valid JSON. Correct it, or set data.chat=false"
            ) from None
    messages = list(map(_message, _listed(value)))
    if not messages:
        raise ValueError("is empty. Give text or a list of messages")
    return messages


def with_text(messages: Messages) -> Messages:
    """Each message's text parts are joined."""
    return [
        message | {"content": "".join(part["text"] for part in message["content"])}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]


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
        return item
    if isinstance(item, str) and spells_messages(item):
        item = decoded(item)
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
