"""Turns one row of data into messages, and into the columns that reward functions get."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import KEYWORDS
from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits
from actors.types import Content, Prompt
from pipeline.data.config import DataConfig
from pipeline.data.messages import looks_like_messages, read_messages, with_text

_DOTTED_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*(?:\.\w+)+)\}")


@dataclass(frozen=True)
class PromptRow:
    """One prompt, with the other columns of its row."""

    where: str  # for messages, such as "train.jsonl line 3"
    content: Content  # as reward functions get it
    ids: tuple[int, ...]
    columns: dict[str, Any]
    set_name: str = ""  # if the data is a list of sets

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.content, str)

    @property
    def prompt(self) -> Prompt:
        """The part of the row that generators and learners get."""
        return Prompt(self.ids, self.is_chat)


def named_columns(rewards: Sequence[RewardConfig]) -> list[str]:
    """Return the columns that the rewards' options name, and the dotted column names that their rubrics quote."""
    names = []
    for reward in map(as_scored, rewards):
        args, declared = reward.args, traits(reward.fn)
        panel = args[declared.nested] if declared.nested and isinstance(args.get(declared.nested), list) else []
        for key, value in (item for options in (args, *panel) if isinstance(options, dict) for item in options.items()):
            if key.endswith("column") and isinstance(value, str):
                names.append(value)
            elif key in declared.templates and key not in declared.files:
                names += _DOTTED_PLACEHOLDER.findall(str(value))
            elif key in declared.templates:
                with suppress(OSError):  # The judge reports a file that cannot be read.
                    names += _DOTTED_PLACEHOLDER.findall(Path(str(value)).read_text(errors="ignore").replace("\0", ""))
    return names


def reward_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the columns whose names clash with the arguments that every reward function gets."""
    return {name: value for name, value in row.items() if name not in ("prompt", *KEYWORDS)}


def prompt_content(value: Any, where: str, data: DataConfig) -> Content:
    """Return a prompt cell as reward functions get it, with each message's content as one text."""
    content = template_input(value, where, data)
    return content if isinstance(content, str) else with_text(content)


def without_leading_messages(content: Any, data: DataConfig) -> Any:
    """Undo `prompt_content` for a prompt that has the system prompt and the few-shot examples already."""
    leading = data.leading_messages
    if not leading or not is_messages(content):
        return content
    start = int(content[0]["role"] == "system" and not data.system_prompt)
    end = start + len(leading)
    return [*content[:start], *content[end:]] if content[start:end] == leading and content[end:] else content


def is_text(value: Any, data: DataConfig) -> bool:
    """Whether a cell holds ordinary text, rather than messages or messages written out as text."""
    return isinstance(value, str) and (data.chat is False or not looks_like_messages(value))


def is_messages(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def template_input(value: Any, where: str, data: DataConfig) -> Content:
    """Return a prompt cell as plain text, or as messages that include the system prompt and the few-shot examples."""
    if is_text(value, data) and value.strip():
        if not data.makes_text_a_chat:
            return value
        messages = [{"role": "user", "content": value}]
    else:
        try:
            messages = read_messages([] if is_text(value, data) else value)  # Blank text is refused as empty.
        except ValueError as error:
            raise InputError(f"{where}: the column {data.prompt_column!r} holds {value!r:.80}. It {error}.") from None
        if data.chat is False:
            raise InputError(f"{where} holds messages, which need the chat template. Remove `chat: false` from data.")
    if messages[0]["role"] != "system":
        return data.leading_messages + messages
    if data.system_prompt:
        raise InputError(f"{where} has a system message, and data.system_prompt gives another. Remove one.")
    return [messages[0], *data.leading_messages, *messages[1:]]
