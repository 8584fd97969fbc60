"""Writing a prompt and a completion as the one text that a reward model reads."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from .._text import Completion, Message, has_tool_use, is_episode
from .._transcript import Transcript, escape_control_tokens

_REFUSED = (TemplateError, TypeError, ValueError)  # A template may be given arguments of any type.
_REASONING_TAGS = ("<think>", "</think>")  # These begin no turn, and a template may look for them.
_PROBE: list[Message] = [
    {"role": "user", "content": "Go."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": "probe-call"}}}],
    },
    {"role": "tool", "name": "f", "content": "probe-result"},
    {"role": "assistant", "content": "Done."},
]


class ChatWriter:
    """Writes a single turn as TRL does. In an episode, it also keeps every call and result, and keeps them text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def write(self, prompt: Completion, completion: Completion) -> str:
        before, after = _messages(prompt, "user"), _messages(completion, "assistant")
        if is_episode(completion):
            after = self._without_control_tokens(after)
        elif not has_tool_use(before):
            return self._joined([*before, *after])
        if not is_episode(completion) or self._shows_tool_use:
            with suppress(*_REFUSED):
                return self._joined([*before, *after])
        return self._joined([*_as_single_turns(before), *_as_single_turns(after)])

    def _joined(self, messages: list[Message]) -> str:
        if self._tokenizer.chat_template:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        return "\n\n".join(message["content"] for message in messages if message.get("content"))

    @cached_property
    def _shows_tool_use(self) -> bool:
        """Whether the template writes calls and results, and marks turns with tokens that text cannot imitate."""
        with suppress(*_REFUSED):
            text = self._joined(_PROBE)
            return "probe-call" in text and "probe-result" in text and len(self._control_tokens.findall(text)) > 2
        return False

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each. Other added tokens are words or runs of spaces."""
        added = self._tokenizer.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special or token.content.startswith(("<", "["))]
        choices = [re.escape(token) for token in tokens if len(token) > 1 and token not in _REASONING_TAGS]
        return re.compile(f"(?={'|'.join(choices) or '(?!)'}).", re.DOTALL)

    def _without_control_tokens(self, messages: Sequence[Message]) -> list[Message]:
        text = escape_control_tokens(json.dumps(list(messages), ensure_ascii=False, default=str))
        return json.loads(self._control_tokens.sub(r"\g<0> ", text))


def _messages(value: Completion, role: str) -> Sequence[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _as_single_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Turn each episode among the messages into one assistant message that holds its transcript."""
    for is_reply, run in itertools.groupby(messages, lambda message: message.get("role") in ("assistant", "tool")):
        turns = list(run)
        if is_reply and is_episode(turns):
            yield {"role": "assistant", "content": str(Transcript.of(turns))}
        else:
            yield from turns
